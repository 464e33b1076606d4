"""Quantized experts in a model: made, run, differentiated, stored and saved."""

import copy
import io

import pytest
import torch
from support import architectures
from support.checks import assert_same_bits, relative_error, typical_error
from support.live import with_adapters
from support.mixtures import CONFIGS, EXPERTS, looped, mixture, rounded
from support.models import save
from support.saving import TOKENS, check_torchweld_reads, contents, in_transformers, output, quantization_config

import torchweld
from torchweld import quantize_
from torchweld._checkpoint import rounding
from torchweld._checkpoint.schemes import ON_LOAD
from torchweld._hf.experts import stacked
from torchweld._hf.experts.layer import QuantExperts

BOTH_KINDS = ["fp8", "int4"]


def with_rounded_experts(model, quant):
    """transformers' own layers, with the values of the codes."""
    model = copy.deepcopy(model)
    for _, layer in stacked.layers(model):
        for name in stacked.projections(layer) if stacked.is_understood(layer) else ():
            for matrix in layer.get_parameter(name):
                (rows := matrix.t() if layer.is_transposed else matrix).copy_(rounded(rows, quant))
    return model


@pytest.mark.sweep
@pytest.mark.parametrize("quant", list(ON_LOAD))
@pytest.mark.parametrize("kind", CONFIGS)
def test_experts_compute_what_linear_layers_would(kind, quant, tmp_path):
    expected = quantize_(looped(original := mixture(kind)), quant)
    loaded = torchweld.load(save(tmp_path, original), quant, device="cpu")
    assert (
        typical_error(output(loaded), output(expected)) < 1e-5 < 1e-3 < typical_error(output(loaded), output(original))
    )
    assert loaded.get_submodule(EXPERTS).down_proj.expert(0).in_features == 128
    assert all(each.dim() < 3 for each in loaded.parameters())
    loaded.set_attn_implementation(original.config._attn_implementation)  # with sinks, ours rounds unlike eager code
    assert_same_bits(output(quantize_(original, quant)), output(loaded))


FAMILIES = """afmoe deepseek_v3 ernie4_5_moe flex_olmo granitemoe hunyuan_v1_moe jamba lfm2_moe minimax_m2 nemotron_h
    olmoe phimoe qwen2_moe qwen3_next"""


@pytest.mark.sweep(kind=["granitemoe", "nemotron_h", "qwen2_moe"])
@pytest.mark.parametrize("kind", FAMILIES.split())
def test_other_families(kind, tmp_path):
    original = architectures.tiny(kind)
    expected = quantize_(with_rounded_experts(original, "int8-weights"), "int8-weights", ignore=["*.experts"])
    model = torchweld.load(save(tmp_path, original), "int8-weights", device="cpu")
    assert any(isinstance(each, QuantExperts) for each in model.modules())
    assert typical_error(output(model), output(expected)) < 1e-5


def test_a_model_that_reads_the_dtype_of_a_linear_layers_weight(tmp_path):
    model = torchweld.load(save(tmp_path, original := architectures.tiny("hy_v4")), "fp8", device="cpu")
    assert_same_bits(output(model), output(quantize_(original, "fp8")))


def test_experts_of_another_kind_stay_as_they_are_with_a_remark(tmp_path, caplog):
    model = torchweld.load(save(tmp_path, original := architectures.tiny("llama4_text")), "fp8", device="cpu")
    assert caplog.text.count("Llama4TextExperts runs as transformers wrote it") == 1
    name = "model.layers.0.feed_forward.experts"
    assert torch.equal(model.get_submodule(name).down_proj, original.get_submodule(name).down_proj)
    assert name in [each.module for each in architectures.engine(model, backend=None).report.missed]


def test_routers_stay_and_shared_experts_do_not():
    original = architectures.tiny("qwen2_moe")
    block = quantize_(copy.deepcopy(original), "fp8").model.layers[0].mlp
    assert torch.equal(block.gate.weight, original.model.layers[0].mlp.gate.weight)
    assert type(block.shared_expert_gate) is torch.nn.Linear
    assert isinstance(block.shared_expert.up_proj, torchweld.nn.QuantLinear)


def test_a_routed_scale_is_applied_once():
    block = quantize_(mixture("glm4_moe"), "int8-weights").model.layers[0].mlp
    experts = block.experts
    for stack in experts.stacks().values():
        for index in range(1, 4):
            stack.put(index, stack.expert(0))
    x = torch.randn(1, 5, 128)
    one = experts.down_proj.expert(0)(experts.act_fn(experts.gate_proj.expert(0)(x)) * experts.up_proj.expert(0)(x))
    assert relative_error(block(x), 2.5 * one + block.shared_experts(x)) < 1e-5


def test_gpt_oss_clamps_its_interleaved_halves():
    model = mixture("gpt_oss")
    layer = model.get_submodule(EXPERTS)
    layer.gate_up_proj.zero_(), layer.down_proj_bias.zero_(), layer.down_proj.copy_(torch.eye(128))
    layer.gate_up_proj_bias[:, :4] = torch.tensor([10, 10, 0, 3])
    layer = quantize_(model, "int8-weights").get_submodule(EXPERTS)
    result = layer(torch.ones(1, 128), torch.tensor([[2]]), torch.ones(1, 1))
    assert result[0, :2].tolist() == pytest.approx(
        [56 * float(rounded(torch.eye(128), "int8-weights")[0, 0]), 0], abs=1e-3
    )


@pytest.mark.parametrize("quant", BOTH_KINDS)
def test_no_rows_and_rows_of_nan(quant, device):
    block = quantize_(mixture().to(device), quant).model.layers[0].mlp
    x = torch.randn(1, 4, 128, device=device)
    clean, x[0, 3] = block(x), torch.nan
    assert relative_error(block(x)[0, :3], clean[0, :3]) < 1e-6
    none = torch.zeros(0, 2, device=device)
    assert block.experts(x[0, :0], none.long(), none).shape == (0, 128)


@pytest.mark.parametrize(("kind", "quant"), [("qwen3_moe", "fp8"), ("gpt_oss", "int4")])
def test_gradients_pass_as_through_linear_layers(kind, quant):
    x, original = torch.randn(1, 7, 128, requires_grad=True), mixture(kind)
    results = [quantize_(each, quant).model.layers[0].mlp(x) for each in (looped(original), original)]
    expected, actual = (torch.autograd.grad(each[0].square().sum(), x)[0] for each in results)
    assert relative_error(actual, expected) < 1e-5


@pytest.mark.parametrize(("kind", "targets"), [("qwen3_moe", ["q_proj", "o_proj"]), ("gpt_oss", "all-linear")])
def test_lora_beside_quantized_experts(kind, targets):
    peft = pytest.importorskip("peft")
    plain = output(model := quantize_(mixture(kind), "int8-weights"))
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=targets, init_lora_weights=False))
    assert relative_error(output(adapted), plain) > 0.01
    adapted(TOKENS, labels=TOKENS).loss.backward()
    assert model.model.layers[0].self_attn.q_proj.lora_A.default.weight.grad.any()


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("mixtral", {"target_modules": "all-linear"}),
        ("qwen3_moe", {"target_modules": ["q_proj", "down_proj"]}),
        ("qwen3_moe", {"target_modules": r".*\.(q|gate|up)_proj"}),
        ("gpt_oss", {"target_modules": ["q_proj", "down_proj"]}),
        ("gpt_oss", {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj"]}),
        ("gpt_oss", {"target_modules": ["q_proj"], "modules_to_save": ["experts"]}),
    ],
)
def test_lora_on_quantized_experts_is_refused(kind, options):
    peft = pytest.importorskip("peft")
    with pytest.raises(ValueError, match=f"{EXPERTS}.*those experts are quantized"):
        peft.get_peft_model(quantize_(mixture(kind), "int4", ignore=["*.self_attn"]), peft.LoraConfig(**options))


@pytest.mark.parametrize("adapts_first", [False, True])
def test_experts_with_an_adapter_stay_unquantized(adapts_first):
    pytest.importorskip("peft")
    original = mixture("mixtral")
    model = (
        copy.deepcopy(original) if adapts_first else quantize_(copy.deepcopy(original), "int4", ignore=["*.experts"])
    )
    expected, model = with_adapters(original, ["one"]), with_adapters(model, ["one"])
    model.load_state_dict({key: each for key, each in expected.state_dict().items() if "lora" in key}, strict=False)
    if adapts_first:
        quantize_(model, "int4")
    assert [key for key in model.state_dict() if "lora" in key] == [
        key for key in expected.state_dict() if "lora" in key
    ]
    assert relative_error(output(model), output(quantize_(expected, "int4", ignore=["*.experts"]))) < 1e-5


@pytest.mark.parametrize("quant", BOTH_KINDS)
def test_state_dicts_pickles_and_casts(quant):
    model, other = (quantize_(mixture("gpt_oss"), quant) for _ in range(2))
    torch.save(model, file := io.BytesIO())
    other.load_state_dict(model.state_dict())
    for again in (other, copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert_same_bits(output(again), output(model))
    before = copy.deepcopy(model.get_submodule(EXPERTS).down_proj.state_dict())
    for name, tensor in model.bfloat16().get_submodule(EXPERTS).down_proj.state_dict().items():
        assert_same_bits(tensor, before[name])
    assert typical_error(output(model), output(other)) < 0.2


def test_a_state_dict_with_a_scale_of_nan_changes_nothing():
    model, state = quantize_(mixture(), "fp8"), quantize_(mixture(), "fp8").state_dict()
    state[key := f"{EXPERTS}.up_proj.weight_scale"][3, 0] = torch.nan
    before = output(model)
    with pytest.raises(RuntimeError, match=key):
        model.load_state_dict(state)
    assert_same_bits(output(model), before)


def test_experts_with_nan_are_refused_and_nothing_changes():
    (model := mixture()).get_submodule(EXPERTS).down_proj[3, 0, 0] = torch.nan
    with pytest.raises(ValueError, match=f"{EXPERTS}.down_proj holds NaN"):
        quantize_(model, "fp8")
    assert type(model.model.layers[0].self_attn.q_proj) is torch.nn.Linear


@pytest.mark.sweep
@pytest.mark.parametrize("quant", list(ON_LOAD))
@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe", "glm4_moe"])
def test_what_is_saved_loads_again(kind, quant, tmp_path):
    (model := quantize_(mixture(kind), quant)).save_pretrained(tmp_path)
    check_torchweld_reads(tmp_path, model)


@pytest.mark.sweep
@pytest.mark.parametrize("quant", [each for each in ON_LOAD if each != "int8"])  # for which it raises
@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe", "glm4_moe"])
def test_transformers_reads_the_values_of_the_codes(kind, quant, tmp_path):
    (model := quantize_(mixture(kind), quant)).save_pretrained(tmp_path)
    theirs, ours = in_transformers(tmp_path, type(model)).get_submodule(EXPERTS), model.get_submodule(EXPERTS)
    for name in ("gate_up_proj", "down_proj"):
        values = torch.cat([rounding.dequantized(each.expert(3)) for each in ours.stacks_of(name)])
        assert relative_error(theirs.get_parameter(name)[3].detach(), values) < 2**-8  # it may hold them in bf16


def test_one_pattern_names_a_projection_of_all_experts(tmp_path):
    quantize_(mixture(num_hidden_layers=3), "fp8", ignore=["*.1.mlp", "*.self_attn"]).save_pretrained(tmp_path)
    (group,) = quantization_config(tmp_path)["config_groups"].values()
    start = r"re:(model\.)?layers\.(0|2)\.mlp\.experts\.(0|1|2|3)\."
    assert sorted(group["targets"]) == [f"{start}{name}_proj$" for name in ("down", "gate", "up")]


def test_experts_that_are_stacked_on_disk_cannot_be_saved(tmp_path):
    with pytest.raises(ValueError, match=f"{EXPERTS} cannot be saved"):
        quantize_(mixture("gpt_oss"), "fp8").save_pretrained(tmp_path)
    assert not contents(tmp_path)


def test_a_given_state_dict_is_saved_and_the_model_stays(tmp_path):
    model, other = (quantize_(mixture(), "fp8") for _ in range(2))
    before = output(model)
    model.save_pretrained(tmp_path, state_dict=other.state_dict())
    check_torchweld_reads(tmp_path, other)
    assert_same_bits(output(model), before)
