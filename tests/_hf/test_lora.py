"""PEFT's LoRA on quantized layers."""

import copy
import io
import warnings

import pytest
import torch
import torch.nn.functional as F
import transformers
from support.adapters import adapted, config, lora_layers, peft
from support.checks import assert_same_bits, relative_error
from support.models import save
from support.processes import run_python
from support.saving import TOKENS, check_torchweld_reads, decoder, output
from torch.nn import Linear, Sequential

import torchweld
from torchweld._checkpoint import rounding
from torchweld._checkpoint.schemes import ON_LOAD
from torchweld._ops.quantized_layer import QuantizedLayer

BOTH_KINDS = ["fp8", "int4"]  # one for each class of layer
ORDERS = ["load, adapter", "quantize_, adapter", "adapter, quantize_"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    torch.manual_seed(0)
    return save(tmp_path_factory.mktemp("base"), decoder())


def build(folder, quant, order, device="cpu", dtype=None, **options):
    model = torchweld.load(folder, quant if order == ORDERS[0] else None, dtype, device)
    model = adapted(torchweld.quantize_(model, quant) if order == ORDERS[1] else model, **options)
    return torchweld.quantize_(model, quant) if order == ORDERS[2] else model


def one_layer(quant, **options):
    model = adapted(torchweld.quantize_(Sequential(Linear(128, 64)), quant), **options)
    return model, model.base_model.model[0]


def state_of(layer):
    return copy.deepcopy(layer.base_layer.state_dict())


def assert_state(layer, expected):
    for key, tensor in layer.base_layer.state_dict().items():
        assert_same_bits(tensor, expected[key])


def product(layer, name="default"):
    return (layer.lora_B[name].weight @ layer.lora_A[name].weight).detach()


@pytest.mark.sweep
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("quant", ON_LOAD)
def test_each_layer_adds_its_update_to_the_quantized_product(quant, order, folder, device):
    model, base = build(folder, quant, order, device, lora_alpha=12), torchweld.load(folder, quant, device=device)
    layers = lora_layers(model.base_model.model)
    assert list(layers) == [name for name, layer in base.named_modules() if isinstance(layer, QuantizedLayer)]
    for name, layer in layers.items():
        x = torch.randn(3, layer.in_features, device=device)
        torch.testing.assert_close(layer(x), base.get_submodule(name)(x) + 3 * x @ product(layer).t())
    assert relative_error(output(model), output(base)) > 0.1
    with model.disable_adapter():
        assert_same_bits(output(model), output(base))


@pytest.mark.parametrize("quant", BOTH_KINDS)
def test_transformers_own_methods_add_switch_and_disable_adapters(quant, folder):
    def with_adapters(*seeds):
        model = torchweld.load(folder, quant, torch.bfloat16, "cpu")
        for seed in seeds:
            torch.manual_seed(seed)
            model.add_adapter(config(), f"number{seed}")
        return model

    model = with_adapters(1, 2)
    assert {each.dtype for each in model.parameters()} == {torch.bfloat16}
    for seed in (1, 2, 1):
        model.set_adapter(f"number{seed}")
        assert_same_bits(output(model), output(with_adapters(seed)))
    model.disable_adapters()
    assert_same_bits(output(model), output(with_adapters()))


@pytest.mark.parametrize("quant", BOTH_KINDS)
def test_a_saved_adapter_loads_and_swaps_on_a_quantized_model(quant, folder, tmp_path):
    from peft.utils.hotswap import hotswap_adapter

    expected = {}
    for seed, name in enumerate(("a", "b")):
        (model := build(folder, quant, ORDERS[2], seed=seed)).save_pretrained(tmp_path / name)
        expected[name] = output(model)
    model = peft.PeftModel.from_pretrained(torchweld.load(folder, quant, device="cpu"), tmp_path / "a")
    assert_same_bits(output(model), expected["a"])
    hotswap_adapter(model, tmp_path / "b", "default", "cpu")
    assert_same_bits(output(model), expected["b"])
    (plain := torchweld.quantize_(torchweld.load(folder, device="cpu"), quant)).load_adapter(str(tmp_path / "b"))
    assert_same_bits(output(plain), expected["b"])


def test_rows_of_one_batch_take_different_adapters():
    model, layer = one_layer("int8")
    model.add_adapter("other", config())
    x = torch.randn(3, 128)
    updates = torch.stack([2 * product(layer) @ x[0], torch.zeros(64), 2 * product(layer, "other") @ x[2]])
    result = layer(x, adapter_names=["default", "__base__", "other"])
    torch.testing.assert_close(result, layer.base_layer(x) + updates)


def test_a_model_with_an_adapter_compiles_copies_and_pickles():
    (model, _), x, file = one_layer("fp8"), torch.randn(3, 128), io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    compiled = torch.compile(model.base_model.model, backend="aot_eager", fullgraph=True)
    for each in (copy.deepcopy(model), torch.load(file, weights_only=False), compiled):
        assert_same_bits(each(x), model(x))


PEFT_COMES_LAST = """
import sys, torch, torchweld
model = torch.nn.Sequential(torchweld.nn.QuantLinear.from_linear(torch.nn.Linear(32, 32)))
assert "peft" not in sys.modules
import peft
peft.get_peft_model(model, peft.LoraConfig(target_modules=["0"]))
print(isinstance(model[0], peft.tuners.lora.Linear), model[0].lora_A.default.weight.dtype)
"""


@pytest.mark.full
def test_peft_may_be_imported_after_the_layers_are_made():
    assert run_python("-c", PEFT_COMES_LAST).split() == ["True", "torch.float32"]


PEFT_COMES_FIRST = """
import torchweld
from support.adapters import adapted
from support.mixtures import mixture

def adapted_weights(model):
    return [key for key in adapted(model).state_dict() if "lora_A" in key]

expected = adapted_weights(mixture("mixtral"))
found = adapted_weights(torchweld.quantize_(mixture("mixtral"), "int4", ignore=["*.experts"]))
print(found == expected, any("q_proj" in key for key in found))
"""


def test_all_linear_finds_quantized_layers_after_peft_was_used_without_any():
    """Needs a process that has made no quantized layer."""
    assert run_python("-c", PEFT_COMES_FIRST).split() == ["True", "True"]


# Training


@pytest.mark.parametrize("order", ORDERS)
def test_gradients_are_those_of_a_model_with_the_codes_values(order, folder, device):
    model, twin = build(folder, "int4", order, device), adapted(torchweld.load(folder, device=device))
    for ours, theirs in zip(lora_layers(model).values(), lora_layers(twin).values(), strict=True):
        theirs.base_layer.weight.copy_(rounding.dequantized(ours.base_layer))
    grads = []
    for each in (model, twin):
        each(input_ids=TOKENS.to(device), labels=TOKENS.to(device)).loss.backward()
        grads.append({name: weight.grad for name, weight in each.named_parameters() if weight.requires_grad})
    assert len(grads[0]) == 14
    torch.testing.assert_close(*grads, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("quant", BOTH_KINDS)
def test_training_with_checkpointing_lowers_the_loss_and_leaves_the_codes(quant, folder, device):
    model = build(folder, quant, ORDERS[0], device, torch.bfloat16, init_lora_weights=True).train()
    model.gradient_checkpointing_enable()
    before = {layer: state_of(layer) for layer in lora_layers(model).values()}
    optimizer = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], 0.02)
    tokens, losses = TOKENS[:1].to(device), []
    for _ in range(6):
        with torch.autocast(device, torch.bfloat16):
            loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 2
    for layer, state in before.items():
        assert_state(layer, state)


# Options


@pytest.mark.parametrize(("use_rslora", "scale"), [(True, 4), (False, 1)])
def test_rslora_scales_the_update(use_rslora, scale):
    _, layer = one_layer("int8", r=16, lora_alpha=16, use_rslora=use_rslora)
    x, before = torch.randn(3, 128), rounding.dequantized(layer.base_layer)
    torch.testing.assert_close(layer(x), layer.base_layer(x) + scale * x @ product(layer).t())
    layer.merge()
    assert relative_error(rounding.dequantized(layer.base_layer), before + scale * product(layer)) < 0.01


def test_patterns_and_exclusions_choose_ranks_scales_and_layers(folder):
    options = {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"k_proj": 20}, "exclude_modules": r".*(mlp|o_proj).*"}
    layers = lora_layers(build(folder, "fp8", ORDERS[0], **options)).values()
    assert [(len(each.lora_A.default.weight), each.scaling["default"]) for each in layers] == [(2, 4), (4, 5), (4, 2)]


@pytest.mark.parametrize("quant", ["int8", "int8-weights"])
def test_dora_scales_the_values_and_not_the_codes(quant):
    _, layer = one_layer(quant, use_dora=True)
    magnitude, x = layer.lora_magnitude_vector["default"].weight.data.mul_(1.5), torch.randn(3, 128)
    weight = F.normalize(rounding.dequantized(layer.base_layer) + 2 * product(layer)) * magnitude[:, None]
    with torch.no_grad():
        assert relative_error(layer(x), F.linear(x, weight, layer.base_layer.bias)) < 0.01
    layer.merge()
    assert relative_error(rounding.dequantized(layer.base_layer), weight) < 0.01


@pytest.mark.parametrize(
    "options",
    [
        {"init_lora_weights": "mica"},
        {"init_lora_weights": "orthogonal"},
        {"velora_config": peft.VeloraConfig()},
        {"use_bdlora": peft.BdLoraConfig(target_modules_bd_a=["0"], nblocks=2)},
    ],
    ids=["mica", "orthogonal", "velora", "bdlora"],
)
def test_other_variants_act_as_on_a_layer_with_the_codes_values(options):
    twin = Sequential(Linear(128, 64))
    model = torchweld.quantize_(copy.deepcopy(twin), "int4")
    twin[0].weight.data, x, results = model[0].weight.clone(), torch.randn(3, 128), []
    for each in (model, twin):
        adapted(each, **options)
        each[0].lora_A.default.weight.data += 0.1
        results.append(each(x))
    torch.testing.assert_close(*results)
    assert relative_error(results[0].detach(), model[0].base_layer(x).detach()) > 0.1


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"use_dora": True}, "use_dora is not supported on .*q_proj, whose weight holds codes"),
        ({"init_lora_weights": "orthogonal"}, "init_lora_weights='orthogonal' is not supported"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights='pissa' rewrites the weight"),
        ({"init_lora_weights": "OLoRA"}, "init_lora_weights='OLoRA' rewrites the weight"),
        ({"use_qalora": True}, "use_qalora is not supported"),
        ({"modules_to_save": ["mlp"]}, "modules_to_save has 'mlp', but .*gate_proj is quantized"),
        ({"target_parameters": ["up_proj.weight"]}, "target_parameters has 'up_proj.weight'"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused_by_name(options, message, folder):
    model = torchweld.load(folder, "int8", device="cpu")
    with pytest.raises(ValueError, match=message):
        adapted(model, target_modules=["q_proj"], **options)
    assert not lora_layers(model)


def test_another_kind_of_adapter_is_refused(folder):
    with pytest.raises(ValueError, match="not supported"):
        peft.get_peft_model(torchweld.load(folder, "int8", device="cpu"), peft.IA3Config())


def test_pissa_works_before_quantize_():
    original, x = Sequential(Linear(128, 64)).requires_grad_(False), torch.randn(3, 128)
    model = torchweld.quantize_(adapted(copy.deepcopy(original), init_lora_weights="pissa"), "int8-weights")
    assert 0 < relative_error(model(x).detach(), original(x)) < 0.01


def test_quantize_leaves_adapters_and_modules_to_save_alone():
    model = adapted(decoder(), target_modules=["q_proj"], modules_to_save=["mlp"])
    trained = [each for each in model.parameters() if each.requires_grad]
    torchweld.quantize_(model, "fp8")
    assert [id(each) for each in model.parameters() if each.requires_grad] == [id(each) for each in trained]
    names = [name.partition("0.")[2] for name, each in model.named_modules() if isinstance(each, QuantizedLayer)]
    assert names == ["self_attn.q_proj.base_layer", "self_attn.k_proj", "self_attn.v_proj", "self_attn.o_proj"]


# Merging


@pytest.mark.parametrize("quant", ON_LOAD)
def test_a_merge_rounds_the_sum_in_place_and_an_unmerge_puts_the_codes_back(quant, device):
    model, layer = one_layer(quant, lora_bias=True)
    base, rounded = model.to(device).base_model.model[0].base_layer, Sequential(Linear(128, 64, device=device))
    before, addresses = state_of(layer), [each.data_ptr() for each in base.buffers()]
    rounded[0].weight.data = rounding.dequantized(base) + 2 * product(layer)
    rounded[0].bias.data = base.bias + 2 * layer.lora_B.default.bias.detach()
    model.merge_adapter()
    assert layer.merged
    assert_state(layer, torchweld.quantize_(rounded, quant)[0].state_dict())
    assert_same_bits(model(x := torch.randn(3, 128, device=device)), rounded(x))
    model.unmerge_adapter()
    assert not layer.merged
    assert_state(layer, before)
    assert [each.data_ptr() for each in base.buffers()] == addresses


@pytest.mark.sweep
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("quant", ["int8", "int8-weights"])
def test_a_merged_and_unloaded_model_has_the_adapters_logits(quant, order, folder):
    model = build(folder, quant, order)
    expected, merged = output(model), model.merge_and_unload()
    assert not lora_layers(merged)
    assert relative_error(output(merged), expected) < 0.1
    assert relative_error(output(torchweld.load(folder, quant, device="cpu")), expected) > 0.5


@pytest.mark.parametrize("quant", BOTH_KINDS)
def test_a_merged_and_unloaded_model_saves(quant, folder, tmp_path):
    merged = build(folder, quant, ORDERS[2]).merge_and_unload()
    check_torchweld_reads(save(tmp_path, merged), merged)


@pytest.mark.parametrize("order", ORDERS)
def test_gpt2s_transposed_weights_merge_the_right_way_round(order, tmp_path):
    sizes = transformers.GPT2Config(n_embd=128, n_layer=1, n_head=4, vocab_size=256, bos_token_id=0, eos_token_id=0)
    model = build(save(tmp_path, transformers.GPT2LMHeadModel(sizes)), "int8", order, fan_in_fan_out=True)
    layers = lora_layers(model).values()
    expected = [rounding.dequantized(layer.base_layer) + 2 * product(layer) for layer in layers]
    model.merge_adapter()
    assert len(layers) == 4
    for layer, weight in zip(layers, expected, strict=True):
        assert relative_error(rounding.dequantized(layer.base_layer), weight) < 0.01


def test_disabling_undoes_several_merges():
    (model, layer), x = one_layer("int8"), torch.randn(3, 128)
    model.add_adapter("other", config())
    expected, before = layer.base_layer(x), rounding.dequantized(layer.base_layer)
    model.merge_adapter(["default"])
    model.merge_adapter(["other"])
    both = before + 2 * (product(layer) + product(layer, "other"))
    assert relative_error(rounding.dequantized(layer.base_layer), both) < 0.02
    with model.disable_adapter():
        assert_same_bits(model(x), expected)


@pytest.mark.parametrize("quant", BOTH_KINDS)
def test_a_merge_warns_if_rounding_swallows_the_update(quant):
    with warnings.catch_warnings(action="error"):
        one_layer(quant)[0].merge_adapter()
    with pytest.warns(UserWarning, match="merging lost over a tenth"):
        one_layer(quant, lora_alpha=0.01)[0].merge_adapter()


def test_a_broken_adapter_is_not_merged():
    model, layer = one_layer("int8")
    layer.lora_B.default.weight.data[0, 0], before = torch.inf, state_of(layer)
    with pytest.raises(ValueError, match="merging default gives NaN or infinity"):
        model.merge_adapter()
    assert not layer.merged
    assert_state(layer, before)


def test_a_variant_merges_only_by_itself():
    model, layer = one_layer("int8")
    model.add_adapter("dora", config(use_dora=True))
    before = state_of(layer)
    with pytest.raises(RuntimeError, match="dora is no plain LoRA"):
        model.merge_adapter(["default", "dora"])
    assert_state(layer, before)


def test_a_shared_weight_takes_no_merge():
    model = Sequential(Linear(128, 128), Linear(128, 128))
    model[1].weight = model[0].weight
    with pytest.raises(RuntimeError, match="several layers share"):
        adapted(torchweld.quantize_(model, "fp8")).merge_adapter()


def test_no_unmerge_after_the_weight_has_changed():
    (early := adapted(Sequential(Linear(128, 64)))).merge_adapter()
    torchweld.quantize_(early, "int8")
    updated, layer = one_layer("int8")
    updated.merge_adapter()
    rounding.requantize_(layer.base_layer, torch.randn(64, 128))
    for model in (early, updated):
        with pytest.raises(RuntimeError, match="default cannot be unmerged"):
            model.unmerge_adapter()
