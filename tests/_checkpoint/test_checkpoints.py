"""Quantized checkpoints in each tool's layout load, fuse, and give their own numbers."""

import copy
import dataclasses
import os
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file
from support.checkpoints import LAYOUTS, dequantized, edit_config, edit_tensors, read_tensors, write
from support.checks import assert_same_bits, relative_error, typical_error
from support.graphs import OPS, in_layers, rewrite, rewrites
from support.models import tiny_decoder

import torchweld
from torchweld._compiler import report as _report
from torchweld._compiler.backend import entry
from torchweld._hf.loading import linears
from torchweld._ops.matmul import MATMUL
from torchweld.nn import QuantLinear
from torchweld.passes import FusionPass

SAMPLES = os.environ.get("TORCHWELD_SAMPLE_CHECKPOINTS")
TOKENS = torch.randint(256, (4, 10), generator=torch.Generator().manual_seed(0))
FUSED, FUSED_WITH_STATIC_SCALES = in_layers(2, "rope_cache"), in_layers(2, "attention_quant", "rope_cache")
# A GPU sums in another order than the CPU that it is compared with, which flips a code in some tokens and moves them
# by up to 2%. Leaving out the quantization moves them by 8% or more.
TOLERANCE = {"cpu": 1e-4, "cuda": 0.04}


@pytest.fixture
def checked_matmuls(monkeypatch, fresh_plans):
    """Holds each matmul to its reference and goes on with the latter, since a tensor core's 14 bits flip many codes."""
    prepare = MATMUL.prepare

    def checked(op, device):
        plan = prepare(op, device)
        assert (MATMUL.plan_kernels(op, device) is not None) == (device.type == "cuda")

        def run(*tensors):
            exact = MATMUL.run_reference(op, *tensors)
            for name, actual, expected in zip(MATMUL.output_names(op), plan(*tensors), exact, strict=True):
                assert relative_error(actual, expected) < (1e-3 if name.startswith("product") else 0.01)
            return exact

        return run

    monkeypatch.setattr(MATMUL, "prepare", checked)


def decoder(kind="llama", **overrides):
    """Neither width is a whole number of blocks."""
    return tiny_decoder(kind, **{"hidden_size": 160, "intermediate_size": 272, "num_hidden_layers": 2, **overrides})


def check_logits(folder, layout, device="cpu", **arguments):
    model = torchweld.load(folder, device=device)
    logits = model(TOKENS.to(device), **arguments).logits
    assert typical_error(logits, dequantized(folder, layout)(TOKENS).logits) < TOLERANCE[device]
    return model


@pytest.mark.sweep
@pytest.mark.parametrize("kind", ["llama", "qwen3", "gemma3_text"])
@pytest.mark.parametrize("name", LAYOUTS)
def test_each_layout_keeps_its_codes_and_gives_its_numbers(name, kind, tmp_path):
    model = check_logits(write(tmp_path, decoder(kind), LAYOUTS[name]), LAYOUTS[name])
    stored = read_tensors(tmp_path)
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, QuantLinear)}
    assert len(layers) == 14
    for name, layer in layers.items():
        assert_same_bits(layer.weight, stored[f"{name}.weight"])


@pytest.mark.sweep(kind=["llama"])
@pytest.mark.parametrize(
    ("kind", "name"), [("llama", "ct_static_kv"), ("qwen3", "fp8_block"), ("gemma3_text", "ct_int8")]
)
@pytest.mark.usefixtures("checked_matmuls")
def test_a_model_compiles_in_one_graph_and_fuses(kind, name, device, tmp_path):
    model = check_logits(write(tmp_path, decoder(kind, num_hidden_layers=1), LAYOUTS[name]), LAYOUTS[name], device)
    backend = entry.uncompiled if device == "cpu" else "torchweld"
    with _report.collecting() as report:
        logits = torch.compile(model, backend=backend, fullgraph=True, dynamic=True)(TOKENS.to(device)).logits
    assert rewrites(report) == in_layers(1, "rope_cache", *["attention_quant"] * ("static" in name))
    assert typical_error(logits, model(TOKENS.to(device)).logits) < TOLERANCE[device]


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"kv_names": ()}, "ct_static_kv"),
        ({"power_of_two": False}, "fp8_block_ue8m0"),
        ({"inputs": "token"}, "ct_block"),
        ({"bound": torch.inf}, "fbgemm"),
    ],
)
def test_the_tolerance_would_catch_a_lost_detail(change, name, tmp_path):
    model = torchweld.load(write(tmp_path, decoder(), LAYOUTS[name]), device="cpu")
    wrong = dequantized(tmp_path, dataclasses.replace(LAYOUTS[name], **change))
    assert typical_error(model(TOKENS).logits, wrong(TOKENS).logits) > 0.01


@pytest.mark.parametrize(
    ("kind", "config", "options"),
    [
        ("llama", {}, {"shards": 3}),
        ("llama", {"tie_word_embeddings": True}, {}),
        ("llama", {"attention_bias": True, "mlp_bias": True}, {}),
        ("llama", {}, {"ignore": ("lm_head", "layers.0", "down_proj")}),
        ("llama", {}, {"ignore": ()}),
        ("phi3", {}, {}),
        ("starcoder2", {}, {}),
    ],
    ids=["sharded", "tied", "biases", "partly quantized", "quantized head", "merged projections", "layer norm"],
)
def test_variations_of_a_checkpoint(kind, config, options, tmp_path):
    original, layout = decoder(kind, **config), LAYOUTS["ct_static_kv"]
    for name, bias in original.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(bias)
    model = check_logits(write(tmp_path, original, layout, **options), layout)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == original.config.tie_word_embeddings


def test_keys_and_values_are_rounded_with_any_cache_or_attention(tmp_path):
    layout = LAYOUTS["quark_kv"]
    write(tmp_path, decoder(), layout)
    edit_tensors(tmp_path, lambda tensors: tensors["model.layers.0.self_attn.k_proj.output_scale"].div_(2))  # saturates
    model = check_logits(tmp_path, layout, use_cache=False)
    expected = dequantized(tmp_path, layout).generate(TOKENS[:1], max_new_tokens=6, do_sample=False)
    model = copy.deepcopy(model)
    model.set_attn_implementation("eager")
    for cache in ("dynamic", "static"):
        assert torch.equal(model.generate(TOKENS[:1], max_new_tokens=6, cache_implementation=cache), expected)


def test_llm_tells_layers_with_and_without_kv_scales_apart(tmp_path):
    layout = LAYOUTS["ct_static_kv"]
    write(tmp_path, decoder(num_hidden_layers=3), layout, ignore=("lm_head", "layers.0"))
    expected = dequantized(tmp_path, layout).generate(TOKENS[:1], max_new_tokens=6, do_sample=False)
    llm = torchweld.LLM(tmp_path, device="cpu")
    (result,) = llm.generate(TOKENS[:1], torchweld.SamplingParams(temperature=0, max_tokens=6))
    assert result.outputs[0].token_ids == expected[0, -6:].tolist()
    assert llm.report.counts == {**FUSED_WITH_STATIC_SCALES, "rope_cache": 3}


def test_equal_input_scales_are_shared_so_that_q_k_and_v_quantize_once(tmp_path):
    write(tmp_path, decoder(num_hidden_layers=1), LAYOUTS["ct_int8_static"])
    edit_tensors(tmp_path, lambda tensors: tensors["model.layers.0.mlp.up_proj.input_scale"].mul_(2))
    model = check_logits(tmp_path, LAYOUTS["ct_int8_static"])
    result = rewrite(lambda tokens: model(tokens, use_cache=False).logits, TOKENS, passes=[FusionPass()])
    # Left alone: the input of the one of gate and up that did not fuse.
    assert result.count(OPS.quantize) == 1
    attention = copy.deepcopy(model).half().to("meta").model.layers[0].self_attn
    assert attention.q_proj.input_scale is attention.k_proj.input_scale is attention.v_proj.input_scale
    assert (attention.q_proj.input_scale.dtype, attention.q_proj.input_scale.is_meta) == (torch.float32, True)


def test_each_config_group_has_its_own_scheme(tmp_path):
    model = decoder()
    fp8, int8 = (write(tmp_path / name, model, LAYOUTS[name]) for name in ("ct_token", "ct_int8"))
    edit_tensors(fp8, lambda tensors: tensors.update({k: t for k, t in read_tensors(int8).items() if ".mlp." in k}))
    group = {**LAYOUTS["ct_int8"].config["config_groups"]["group_0"], "targets": ["re:.*mlp.*"]}
    edit_config(fp8, lambda config: config["quantization_config"]["config_groups"].update(group_1=group))
    layer = torchweld.load(fp8, device="cpu").model.layers[1]
    assert (layer.self_attn.q_proj.weight.dtype, layer.mlp.up_proj.weight.dtype) == (torch.float8_e4m3fn, torch.int8)


def test_modelopt_leaves_out_kv_scales_of_one(tmp_path):
    layout = LAYOUTS["modelopt_kv"]
    keys = [key for key in read_tensors(write(tmp_path, decoder(), layout)) if key.endswith(layout.kv_names)]
    edit_tensors(tmp_path, lambda tensors: tensors.update(dict.fromkeys(keys, torch.tensor(1.0))))
    expected = dequantized(tmp_path, layout)(TOKENS).logits
    edit_tensors(tmp_path, lambda tensors: list(map(tensors.pop, keys)))
    assert typical_error(torchweld.load(tmp_path, device="cpu")(TOKENS).logits, expected) < TOLERANCE["cpu"]


@pytest.mark.parametrize("layers", ["01", "1"])
@pytest.mark.parametrize("algorithm", [None, "MIXED_PRECISION"])
def test_modelopt_may_export_kv_scales_alone(algorithm, layers, tmp_path):
    listed = {f"model.layers.{index}.self_attn": {"quant_algo": "FP8"} for index in layers}
    fields = {"quant_algo": algorithm, "quantized_layers": {}, "kv_cache_quantized_layers": listed}
    config = {"quantization": {**fields, "kv_cache_quant_algo": "FP8"}}
    layout = dataclasses.replace(LAYOUTS["modelopt_own_file"], config=config)
    write(tmp_path, decoder(), layout, ignore=("_proj", "lm_head", *([] if "0" in layers else ["layers.0"])))
    check_logits(tmp_path, layout)


def test_layers_with_a_bound_on_their_inputs_fuse(tmp_path):
    model = torchweld.load(write(tmp_path, decoder(), LAYOUTS["fbgemm"]), device="cpu")
    with _report.collecting() as report:
        logits = torch.compile(model, backend=entry.uncompiled, fullgraph=True)(TOKENS).logits
    assert rewrites(report) == FUSED
    assert typical_error(logits, model(TOKENS).logits) < TOLERANCE["cpu"]


def test_zero_points_of_zero_are_accepted(tmp_path):
    write(tmp_path, decoder(), LAYOUTS["quark_int8"])
    edit_tensors(tmp_path, lambda t: t.update({"model.layers.0.mlp.up_proj.weight_zero_point": torch.zeros(272).int()}))
    check_logits(tmp_path, LAYOUTS["quark_int8"])


def test_tensors_that_transformers_renames_keep_their_scales(tmp_path):
    layout = LAYOUTS["modelopt_kv"]
    write(tmp_path, decoder("gemma3_text", tie_word_embeddings=True), layout)
    expected = dequantized(tmp_path, layout)(TOKENS).logits
    text, tensors = transformers.AutoConfig.from_pretrained(tmp_path).to_dict(), read_tensors(tmp_path)
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=text, vision_config={**vision, "image_size": 28, "patch_size": 14}, mm_tokens_per_image=4
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    edit_tensors(tmp_path, lambda stored: stored.update({f"language_model.{k}": t for k, t in tensors.items()}))
    assert typical_error(torchweld.load(tmp_path, device="cpu")(TOKENS).logits, expected) < TOLERANCE["cpu"]


@pytest.mark.parametrize("name", ["ct_static_kv", "ct_token", "fp8_block"])
def test_a_gpu_with_e4m3fnuz_gets_the_same_values_in_that_format(name, tmp_path, monkeypatch):
    monkeypatch.setattr(linears, "native_fp8", lambda device: torch.float8_e4m3fnuz)
    write(tmp_path, decoder(), LAYOUTS[name])
    edit_tensors(tmp_path, lambda tensors: tensors["model.layers.0.mlp.up_proj.weight"][0].fill_(-0.0))
    model = check_logits(tmp_path, LAYOUTS[name])
    assert model.model.layers[0].mlp.up_proj.weight.dtype == torch.float8_e4m3fnuz


@pytest.mark.sweep(name=["fp8_block", "int8_w8a8", "quark", "modelopt"])
@pytest.mark.skipif(not SAMPLES, reason="TORCHWELD_SAMPLE_CHECKPOINTS is not set")
@pytest.mark.parametrize(
    ("name", "layout"),
    [
        *((name, None) for name in ("bf16", "fp8_static_kv", "fp8_dynamic", "fp8_block", "int8_w8a8")),
        ("quark", "quark_kv"),
        ("quark_fp8", "fp8_static_kv"),
        ("modelopt", "modelopt_kv"),
    ],
)
@pytest.mark.usefixtures("checked_matmuls")
def test_checkpoints_that_the_vendors_tools_wrote(name, layout, device):
    folder = Path(SAMPLES) / name
    reference = load_file(folder / "reference.safetensors")
    tokens = reference["input_ids"]
    expected = dequantized(folder, LAYOUTS[layout])(tokens).logits if layout else reference["logits_fp32"]
    model = torchweld.load(folder, dtype=torch.float32, device=device)
    backend = entry.uncompiled if device == "cpu" else "torchweld"
    with _report.collecting() as report:
        logits = torch.compile(model, backend=backend, fullgraph=True)(tokens.to(device)).logits
    is_static = layout is not None or "static" in name
    assert rewrites(report) == (
        {"rope_cache": 2} if name == "bf16" else FUSED_WITH_STATIC_SCALES if is_static else FUSED
    )
    assert typical_error(logits, expected) < TOLERANCE[device]
