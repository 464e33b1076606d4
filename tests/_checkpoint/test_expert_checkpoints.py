"""Checkpoints with quantized experts give their writers' numbers, or an error that names the tensor."""

import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support import packed
from support.checkpoints import FP8, LAYOUTS, edit_config, edit_tensors
from support.checks import relative_error, typical_error
from support.mixtures import EXPERTS, looped, mixture, write
from support.models import save
from support.saving import output

import torchweld
from torchweld._hf.experts.layer import QuantExperts
from torchweld._ops import registry
from torchweld.nn import QuantLinear

SAMPLES = os.environ.get("TORCHWELD_MORE_SAMPLE_CHECKPOINTS")
needs_samples = pytest.mark.skipif(not SAMPLES, reason="TORCHWELD_MORE_SAMPLE_CHECKPOINTS is not set")
REORDERED = ["ct_int4_shuffled", "gptq_shuffled", "gptq_odd_groups"]
ONE = f"{EXPERTS}.2.up_proj"


def refused(folder, message):
    with pytest.raises(ValueError, match=message):
        torchweld.load(folder, device="cpu")


@needs_samples
@pytest.mark.parametrize("name", ["qwen3_moe_fp8_dynamic", "qwen3_moe_w4a16", "deepseek_v3_fp8_block", "gpt_oss_mxfp4"])
def test_checkpoints_that_the_vendors_tools_wrote(name, device):
    reference = load_file((folder := Path(SAMPLES, name)) / "reference.safetensors")
    model = torchweld.load(folder, dtype=torch.float32, device=device)
    assert isinstance(model.model.layers[1].mlp.experts, QuantExperts)
    tokens, calls = reference["input_ids"].to(device), {}
    if device == "cpu" or "fp8" not in name:
        assert typical_error(model(tokens).logits, reference["logits_fp32"]) < 1e-5
        return
    # FP8 tensor cores keep 13 bits of a sum, which flips later codes. So each kernel gets the reference's inputs.
    layers = [each for each in model.requires_grad_(False).modules() if isinstance(each, QuantExperts | QuantLinear)]
    for layer in layers:
        layer.register_forward_hook(lambda layer, inputs, output: calls.update({layer: (inputs, output)}))
    with registry.Oracles():
        assert typical_error(model(tokens).logits, reference["logits_fp32"]) < 1e-5
    for layer, (inputs, expected) in dict(calls).items():
        assert 0 < relative_error(layer(*inputs), expected) < (2**-7 if isinstance(layer, QuantExperts) else 2**-11)
    assert len(calls) == len(layers)


@pytest.mark.parametrize("name", [name for name in LAYOUTS if name not in ("ct_dynamic_tensor", "fbgemm")])
def test_each_8_bit_layout(name, tmp_path):
    expected = write(tmp_path, mixture(), LAYOUTS[name])
    model = torchweld.load(tmp_path, device="cpu")
    assert model.get_submodule(EXPERTS).down_proj.weight.dtype == LAYOUTS[name].codes
    assert typical_error(output(model), output(expected)) < 1e-5


@pytest.mark.parametrize("name", [name for name in packed.PACKINGS if name not in REORDERED])
def test_each_packing(name, tmp_path):
    expected = packed.write(
        tmp_path, looped(mixture(hidden_size=256, moe_intermediate_size=256)), packed.PACKINGS[name]
    )
    assert typical_error(output(torchweld.load(tmp_path, device="cpu")), output(expected)) < 1e-5


@pytest.mark.parametrize(
    ("name", "message"), [("ct_dynamic_tensor", "one dynamic scale for a whole input"), ("fbgemm", "an upper bound")]
)
def test_schemes_that_experts_lack(name, message, tmp_path):
    write(tmp_path, mixture(), LAYOUTS[name])
    refused(tmp_path, f"experts.0.gate_proj.weight cannot be used: .*{message}")


@pytest.mark.parametrize("name", REORDERED)
def test_packings_that_experts_lack(name, tmp_path):
    packed.write(tmp_path, looped(mixture(hidden_size=256)), packed.PACKINGS[name])
    refused(tmp_path, "experts.0.gate_proj.weight cannot be used: .*in activation order, or in groups")


def test_codes_in_one_tensor_for_all_experts(tmp_path):
    def cast(tensors):
        tensors[f"{EXPERTS}.down_proj"] = tensors[f"{EXPERTS}.down_proj"].to(FP8)

    edit_tensors(save(tmp_path, mixture("gpt_oss")), cast)
    edit_config(tmp_path, lambda config: config.update(quantization_config=LAYOUTS["fp8_dynamic"].config))
    refused(tmp_path, f"{EXPERTS}.down_proj holds 8-bit codes")


def test_experts_that_the_config_leaves_out(tmp_path):
    expected = packed.write(tmp_path, looped(mixture()), packed.PACKINGS["awq"], ignore=("lm_head", "experts"))
    model = torchweld.load(tmp_path, device="cpu")
    assert not isinstance(model.get_submodule(EXPERTS), QuantExperts)
    assert typical_error(output(model), output(expected)) < 1e-5


@pytest.mark.parametrize(
    ("key", "tensor", "message"),
    [
        (f"{ONE}.input_scale", None, f"{ONE}.input_scale is missing"),
        (f"{ONE}.input_scale", torch.zeros(1), f"{ONE}.input_scale holds 0.0"),
        (f"{ONE}.input_scale", torch.full([1], torch.nan), f"{ONE}.input_scale holds nan"),
        (f"{ONE}.weight_scale", None, f"{ONE}.weight_scale is missing"),
        (f"{ONE}.weight", None, f"lacks the up_proj of {EXPERTS}.2"),
        (f"{ONE}.weight", torch.ones(128, 128), f"{ONE}.weight is not quantized"),
        (f"{ONE}.weight", torch.ones(64, 128).to(FP8), f"{ONE}.weight must be a matrix of the same shape"),
        (f"{ONE}.bias", torch.ones(128), f"{ONE}.bias is unused"),
        (f"{EXPERTS}.2.w3.weight", torch.ones(128, 128).to(FP8), "are the same projection"),
        (f"{EXPERTS}.down_proj", torch.ones(4, 128, 128), "holds both"),
    ],
)
def test_a_damaged_expert_is_named(key, tensor, message, tmp_path):
    write(tmp_path, mixture(), LAYOUTS["ct_int8_static"])
    edit_tensors(tmp_path, lambda tensors: tensors.pop(key) if tensor is None else tensors.update({key: tensor}))
    refused(tmp_path, message)


@pytest.mark.parametrize("count", [3, 5])
def test_another_number_of_experts_than_the_configs(count, tmp_path):
    write(tmp_path, mixture(), LAYOUTS["ct_token"])
    router = {"model.layers.0.mlp.gate.weight": torch.ones(count, 128)}
    edit_tensors(tmp_path, lambda tensors: tensors.update(router))
    edit_config(tmp_path, lambda config: config.update(num_experts=count, num_local_experts=count))
    refused(tmp_path, EXPERTS)


@needs_samples
@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda tensors, key: tensors.pop(key), "is missing"),
        (lambda tensors, key: tensors[key][3].fill_(255), "holds nan for expert 3"),
        (lambda tensors, key: tensors.update({key: tensors[key][:, 1:]}), "shape"),
    ],
)
def test_damaged_scales_of_stacked_blocks(edit, message, tmp_path):
    shutil.copytree(Path(SAMPLES, "gpt_oss_mxfp4"), folder := tmp_path / "copy", copy_function=shutil.copyfile)
    folder.chmod(0o700)
    edit_tensors(folder, lambda tensors: edit(tensors, f"{EXPERTS}.down_proj_scales"))
    refused(folder, f"{EXPERTS}.down_proj_scales.*{message}")
