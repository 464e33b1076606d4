"""Weight-only checkpoints in each tool's packing load with no change of value."""

import itertools
import json
import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import checkpoints
from support.checks import relative_error
from support.models import save, tiny_decoder
from support.packed import PACKINGS, Bytes, Integers, put, words, write
from transformers import PreTrainedConfig

import torchweld
from torchweld._checkpoint import files, formats, packed, rounding, shards
from torchweld._checkpoint.scales import Scales
from torchweld._hf.loading import linears, loader
from torchweld._ir import gpus
from torchweld._ops.weight_only import WeightOnlyLinear
from torchweld.nn import QuantLinear

SAMPLES = os.environ.get("TORCHWELD_MORE_SAMPLE_CHECKPOINTS")
TOKENS = torch.randint(256, (4, 10), generator=torch.Generator().manual_seed(0))
DOWN = "model.layers.0.mlp.down_proj"
GREEDY = torchweld.SamplingParams(temperature=0, max_tokens=6)


def decoder(kind="llama", **overrides):
    return tiny_decoder(kind, **{"intermediate_size": 160, "num_hidden_layers": 1, **overrides})


def weights(model):
    layers = model.named_modules()
    return {name: rounding.dequantized(layer).cpu() for name, layer in layers if isinstance(layer, WeightOnlyLinear)}


def check(folder, expected, layers=7, device="cpu"):
    model = torchweld.load(folder, device=device)
    found = weights(model)
    assert len(found) == layers
    for name, weight in found.items():
        assert torch.equal(weight, expected.get_submodule(name).weight), name
    assert relative_error(model(TOKENS.to(device)).logits.cpu(), expected(TOKENS).logits) < 1e-5
    return model


def down_proj(folder):
    return weights(torchweld.load(folder, device="cpu"))[DOWN]


@pytest.mark.parametrize("name", PACKINGS)
def test_each_packing_keeps_its_values_when_it_is_read_in_pieces(name, device, tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "_SMALLEST_PIECE", 3000)
    check(tmp_path, write(tmp_path, decoder(), PACKINGS[name], shards=2), device=device)


@pytest.mark.parametrize(
    ("name", "kind", "config", "ignore", "layers"),
    [
        ("ct_int4_zeros", "llama", {"intermediate_size": 101}, ("lm_head",), 7),
        ("awq", "llama", {"attention_bias": True, "mlp_bias": True}, ("lm_head",), 7),
        ("gptq", "llama", {"vocab_size": 264}, (), 8),
        ("modelopt_nvfp4a16", "gemma3_text", {"tie_word_embeddings": True}, ("lm_head", "down_proj"), 6),
        ("gptq_shuffled", "phi3", {}, ("lm_head",), 4),
    ],
    ids=["widths that end inside a word", "biases", "quantized head", "tied, partly quantized", "merged projections"],
)
def test_variations_of_a_checkpoint(name, kind, config, ignore, layers, tmp_path):
    original = decoder(kind, **config)
    for key, bias in original.named_parameters():
        if key.endswith("bias"):
            torch.nn.init.normal_(bias)
    check(tmp_path, write(tmp_path, original, PACKINGS[name], ignore=ignore), layers)


# A part of 384 ends inside a larger group, and a part of 136 inside a word too.
@pytest.mark.parametrize("name", PACKINGS)
def test_a_layer_can_be_cut_anywhere(name, tmp_path):
    for size, axis, count in itertools.product([384, 136], [0, 1], [2, 4]):
        tensors, whole = PACKINGS[name].draw(size, size)
        save_file({f"a.{key}": each.contiguous() for key, each in tensors.items()}, tmp_path / "model.safetensors")
        source = files.Source(str(tmp_path), tmp_path / "config.json")
        recipe = formats.take_recipe(source, PreTrainedConfig(quantization_config=PACKINGS[name].config))
        for rank, expected in enumerate(whole.chunk(count, axis)):
            packed.present(stored := shards.Shards(source), recipe)
            stored.narrow("a.weight", shards.Cut(axis, rank * size // count, size // count, size))
            layer = linears.from_codes("a.weight", recipe.scheme_of(["a"]), None, stored, Scales(stored), whole.device)
            assert torch.equal(rounding.dequantized(layer), expected), (size, axis, count, rank)


@pytest.mark.parametrize(("tool", "word"), [("gptq", 0x77777777), ("gptq_v2", 0x88888888 - (1 << 32))])
def test_both_conventions_for_zero_points(tool, word, tmp_path):
    write(tmp_path, decoder(), Integers(tool, symmetric=False))
    codes, zeros = words(torch.full((160, 64), 8), 4, 0), torch.full((5, 8), word, dtype=torch.int32)
    put(tmp_path, DOWN, {"qweight": codes, "qzeros": zeros, "scales": torch.full((5, 64), 0.5).half()})
    assert torch.equal(down_proj(tmp_path), torch.zeros(64, 160))


@pytest.mark.parametrize(("tool", "label", "off"), [("gptq_v2", "gptq", r"\+1"), ("gptq", "gptq_v2", "-1")])
def test_a_mislabelled_file_is_noticed(tool, label, off, tmp_path):
    write(tmp_path, decoder(), Integers(tool), Integers(label).config)
    with pytest.raises(ValueError, match=f"qzeros puts a zero point {off} from the middle.*checkpoint_format"):
        torchweld.load(tmp_path, device="cpu")


@pytest.mark.parametrize("tool", ["ct", "gptq", "awq"])
def test_packed_zero_points_that_are_square(tool, tmp_path):
    write(tmp_path, decoder(intermediate_size=256), packing := Integers(tool, symmetric=False))
    rows, groups, g_idx = torch.arange(64)[:, None], torch.arange(8), torch.arange(256) // 32
    zeros, codes = (rows + rows // 8 * 3 + 5 * groups) % 16, torch.randint(16, (64, 256))
    put(tmp_path, DOWN, stored := packing.pack(codes, torch.full((64, 8), 0.25).half(), zeros, g_idx))
    assert stored["weight_zero_point" if tool == "ct" else "qzeros"].shape == (8, 8)
    assert torch.equal(down_proj(tmp_path), (codes - zeros[:, g_idx]) * 0.25)


@pytest.mark.parametrize("tool", ["ct", "gptq", "awq"])
def test_groups_that_do_not_divide_the_width(tool, tmp_path):
    write(tmp_path, decoder(intermediate_size=192), packing := Integers(tool, group=128))
    scales, g_idx = torch.tensor([1.0, 2.0]).half().expand(64, 2), torch.arange(192) // 128
    put(tmp_path, DOWN, packing.pack(torch.full((64, 192), 9), scales, torch.full((64, 2), 8), g_idx))
    assert down_proj(tmp_path).tolist() == [[1] * 128 + [2] * 64] * 64


def test_zero_points_that_are_not_packed(tmp_path):
    write(tmp_path, decoder(), PACKINGS["ct_int4_zeros"])
    zeros, codes = torch.randint(-8, 8, (64, 3)), torch.randint(-8, 8, (64, 160))
    stored = {"weight_packed": words(codes + 8, 4, 1), "weight_scale": torch.ones(64, 3)}
    put(tmp_path, DOWN, stored | {"weight_zero_point": zeros.char()})
    assert torch.equal(down_proj(tmp_path), (codes - zeros[:, torch.arange(160) // 64]).float())


@pytest.mark.parametrize("dtype", [torch.float64, torch.float8_e8m0fnu])
def test_scales_of_fp8_in_unusual_dtypes(dtype, tmp_path):
    write(tmp_path, decoder(), PACKINGS["fp8_blocks"])
    scales = torch.tensor([[0.5, 1, 4]]).to(dtype)
    put(tmp_path, DOWN, {"weight": torch.ones(64, 160).to(checkpoints.FP8), "weight_scale_inv": scales})
    assert down_proj(tmp_path).tolist() == [[0.5] * 64 + [1] * 64 + [4] * 32] * 64


def test_autogptq_stores_biases_of_zero_that_the_model_lacks(tmp_path):
    expected = write(tmp_path, decoder(), PACKINGS["gptq"])
    put(tmp_path, DOWN, {"bias": torch.zeros(64).half()})
    check(tmp_path, expected)


def _mixed_compressed_tensors(attention, mlp):
    first, second = (each.config["config_groups"]["group_0"] for each in (attention, mlp))
    groups = {"group_0": first, "group_1": second | {"targets": ["re:.*mlp"]}}
    return attention.config | {"format": "mixed-precision", "config_groups": groups}


def test_mixed_schemes_of_compressed_tensors(tmp_path):
    attention, mlp = PACKINGS["ct_int8_zeros"], PACKINGS["ct_nvfp4a16"]
    config = _mixed_compressed_tensors(attention, mlp)
    check(tmp_path, write(tmp_path, decoder(), lambda name: mlp if "mlp" in name else attention, config))


def test_mixed_schemes_of_gptq(tmp_path):
    attention, mlp = Integers("gptq"), Integers("gptq", 8, 64, symmetric=False)
    config = attention.config | {"dynamic": {"-:.*up_proj": {}, "+:.*mlp": {"bits": 8, "group_size": 64, "sym": False}}}
    ignore = "lm_head", "up_proj"
    check(tmp_path, write(tmp_path, decoder(), lambda name: mlp if "mlp" in name else attention, config, ignore), 6)


@pytest.mark.parametrize("tool", ["ct", "modelopt"])
def test_some_layers_may_quantize_their_inputs_too(tool, tmp_path):
    layout, mlp = checkpoints.LAYOUTS[f"{tool}_token"], PACKINGS[f"{tool}_nvfp4a16"]
    if tool == "ct":
        config = _mixed_compressed_tensors(layout, mlp)
    else:
        names = [name for name, _ in decoder().named_modules() if name.endswith("_proj")]
        layers = {name: mlp.config if "mlp" in name else layout.config for name in names}
        config = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    expected = write(tmp_path, decoder(), lambda name: mlp if "mlp" in name else Bytes({}, (1, 64)), config)
    model = torchweld.load(tmp_path, device="cpu")
    assert [type(layer) for layer in model.model.layers[0].self_attn.children()].count(QuantLinear) == 4
    assert len(weights(model)) == 3
    for name, layer in model.named_modules():
        if name.endswith("_proj"):
            assert torch.equal(rounding.dequantized(layer), expected.get_submodule(name).weight)


def test_modelopt_with_its_own_file_and_an_fp8_cache(tmp_path):
    expected = write(tmp_path, decoder(), PACKINGS["modelopt_nvfp4"])
    checkpoints.edit_config(tmp_path, lambda config: config.pop("quantization_config"))
    fields = {"quant_algo": "NVFP4", "group_size": 16, "exclude_modules": ["lm_head"]}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": fields}))
    check(tmp_path, expected)
    fields["kv_cache_quant_algo"] = "FP8"
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": fields}))
    put(tmp_path, "model.layers.0.self_attn", {f"{x}_proj.{x}_scale": torch.tensor(0.25) for x in "kv"})
    assert torchweld.load(tmp_path, device="cpu").model.layers[0].self_attn.kv_rounding.k_scale == 0.25


@pytest.mark.parametrize(("name", "count"), [("ct_nvfp4", 1), ("modelopt_nvfp4", 1), ("ct_nvfp4a16", 0)])
def test_nvfp4_activations_are_mentioned_once(name, count, tmp_path, caplog):
    write(tmp_path, decoder(), PACKINGS[name])
    torchweld.load(tmp_path, device="cpu")(TOKENS)
    assert caplog.text.count("NVFP4 activations in 7 layers, but runs with 16-bit activations") == count


@pytest.mark.full
def test_explain_mentions_nvfp4_activations_once(tmp_path):
    write(tmp_path, decoder(), PACKINGS["ct_nvfp4"])
    assert str(torchweld.explain(torchweld.load(tmp_path, device="cpu"), TOKENS).missed).count("NVFP4") == 1


@pytest.mark.sweep(name=["ct_static_kv", "ct_token", "fp8_block", "fbgemm", "quark_kv", "modelopt_kv"])
@pytest.mark.parametrize("name", [name for name, each in checkpoints.LAYOUTS.items() if each.codes != torch.int8])
def test_a_gpu_without_fp8_units_leaves_the_inputs_of_fp8_weights_in_16_bits(name, tmp_path, monkeypatch, caplog):
    layout = checkpoints.LAYOUTS[name]
    checkpoints.write(tmp_path, decoder(hidden_size=160, intermediate_size=272), layout)
    with monkeypatch.context() as patch:
        patch.setattr(gpus, "installed", lambda device: gpus.named("a100"))
        model = loader.read(files.resolve(tmp_path), None, None, "cpu")  # as LLM does
        loaded = torchweld.load(tmp_path, device="cpu")
    loaded.load_state_dict(torchweld.load(tmp_path, device="cpu").state_dict())
    assert type(loaded.get_submodule(DOWN)) is QuantLinear
    monkeypatch.setattr(checkpoints, "_rounded_input", lambda x, *_: x)
    expected = checkpoints.dequantized(tmp_path, layout)
    assert len(weights(model)) == 7
    assert all(torch.equal(weight, expected.get_submodule(key).weight) for key, weight in weights(model).items())
    assert relative_error(model(TOKENS).logits, expected(TOKENS).logits) < 1e-4
    assert caplog.text.count("since the GPU has no FP8 units") == 1


@pytest.mark.parametrize(("capability", "name"), [((8, 0), "ct_int8"), ((8, 9), "ct_token"), ((7, 5), "ct_token")])
def test_other_gpus_and_int8_keep_the_checkpoints_scheme(capability, name, tmp_path, monkeypatch):
    checkpoints.write(tmp_path, decoder(), checkpoints.LAYOUTS[name])
    monkeypatch.setattr(gpus, "installed", lambda device: gpus.Gpu.nvidia(*capability))
    assert type(loader.read(files.resolve(tmp_path), None, None, "cpu").get_submodule(DOWN)) is QuantLinear


@pytest.mark.sweep(name=["ct_int4_shuffled"])
@pytest.mark.parametrize("name", ["ct_int4_shuffled", "awq", "modelopt_nvfp4", "ct_mxfp4", "fp8_blocks"])
def test_llm_runs_a_packed_checkpoint(name, device, tmp_path):
    expected = write(tmp_path, decoder(num_hidden_layers=2), PACKINGS[name])
    (result,) = torchweld.LLM(tmp_path, device=device, gpu_memory_utilization=0.1).generate(TOKENS[:1], GREEDY)
    assert result.outputs[0].token_ids == expected.generate(TOKENS[:1], max_new_tokens=6)[0, -6:].tolist()


@pytest.mark.parametrize("quant", ["int4", "int8-weights", "fp8-weights"])
def test_llm_quantizes_as_load_does(quant, tmp_path):
    model = torchweld.load(save(tmp_path, decoder()), quant, device="cpu")
    (result,) = torchweld.LLM(tmp_path, quant, device="cpu", backend=None).generate(TOKENS[:1], GREEDY)
    assert len(weights(model)) == 7
    assert result.outputs[0].token_ids == model.generate(TOKENS[:1], max_new_tokens=6)[0, -6:].tolist()


@pytest.mark.skipif(not SAMPLES, reason="TORCHWELD_MORE_SAMPLE_CHECKPOINTS is not set")
@pytest.mark.parametrize(
    "name", ["w4a16", "w4a16_asym", "w4a16_actorder", "w8a16", "nvfp4a16", "nvfp4", "mxfp4a16", "gptq", "awq"]
)
def test_checkpoints_that_the_vendors_tools_wrote(name, device):
    reference = load_file((folder := Path(SAMPLES, f"llama_{name}")) / "reference.safetensors")
    logits = torchweld.load(folder, dtype=torch.float32, device=device)(reference["input_ids"].to(device)).logits
    assert relative_error(logits.cpu(), reference.get("logits_weights_only_fp32", reference["logits_fp32"])) < 1e-5
