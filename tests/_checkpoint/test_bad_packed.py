"""A weight-only checkpoint that cannot be run as its writer meant is an error that names the tensor or the field."""

import functools
import operator
import re

import pytest
import torch
from support.checkpoints import FP8, edit_config
from support.models import tiny_decoder
from support.packed import PACKINGS, put, write

import torchweld

UP = "model.layers.0.mlp.up_proj"  # 96 outputs and 64 inputs
WEIGHTS = "config_groups.group_0.weights"


def written(folder, name):
    write(folder, tiny_decoder(num_hidden_layers=1), PACKINGS[name])
    return folder


def refused(folder, message):
    with pytest.raises(ValueError, match=message):
        torchweld.load(folder, device="cpu")


def ints(*shape, value=0):
    return torch.full(shape, value, dtype=torch.int32)


@pytest.mark.parametrize(
    ("name", "key", "tensor", "message"),
    [
        ("ct_int4", "weight_packed", ints(96, 16), r"has shape \[96, 16\], but .* need \[96, 8\]"),
        ("ct_int4", "weight_packed", ints(96, 8).long(), "is stored as I64"),
        ("ct_int4", "weight_packed", ints(96, 32).byte(), "is stored as U8"),
        ("ct_int4", "weight_packed", ints(768), "has shape"),
        ("ct_int4", "weight_shape", None, "is missing"),
        ("ct_int4", "weight_shape", torch.tensor([-96, -64]), "says"),
        ("ct_int4", "weight_shape", torch.tensor([1 << 40, 64]), "says"),
        ("ct_int4", "weight_scale", None, "is missing"),
        ("ct_int4", "weight_scale", torch.ones(2, 96), "has shape"),
        ("ct_int4", "weight_scale", torch.ones(96, 1), "has shape"),
        ("ct_int4", "weight_scale", ints(96, 2), "is stored as I32"),
        ("ct_int4", "weight_scale", torch.full((96, 2), torch.nan), "holds nan"),
        ("ct_int4", "weight_zero_point", ints(12, 2), "puts a zero point -8"),
        ("ct_int4", "input_scale", torch.ones(1), "is unused"),
        ("ct_int4", "weight_global_scale", torch.ones(1), "is unused"),
        ("ct_int4_zeros", "weight_zero_point", None, "is missing"),
        ("ct_int4_zeros", "weight_zero_point", ints(1, 12), "has shape"),
        ("ct_int4_zeros", "weight_zero_point", ints(96, 1, value=8).char(), "holds 8"),
        ("ct_int4_shuffled", "weight_g_idx", None, "is missing"),
        ("ct_int4_shuffled", "weight_g_idx", ints(64, value=-1), "holds -1"),
        ("gptq_shuffled", "g_idx", None, "is missing"),
        ("gptq", "g_idx", ints(64, value=1), "holds 1"),
        ("gptq", "g_idx", ints(96), "has shape"),
        ("gptq", "qweight", ints(64, 12), r"unpacks to shape \[12, 512\], but the config needs \[96, 64\]"),
        ("gptq", "qweight", ints(16, 96).short(), "is stored as I16"),
        ("gptq", "scales", torch.ones(96, 1), "has shape"),
        ("gptq", "bias", torch.ones(96), "is unused"),
        ("gptq_zeros", "qzeros", None, "is missing"),
        ("awq", "qweight", ints(8, 96), "unpacks to shape"),
        ("awq", "qzeros", ints(2, 96), "has shape"),
        ("ct_nvfp4", "weight_global_scale", None, "is missing"),
        ("ct_nvfp4", "weight_global_scale", torch.zeros(1), "holds 0.0"),
        ("ct_nvfp4", "weight_scale", torch.ones(96, 4), "is stored as F32"),
        ("ct_nvfp4", "weight_scale", torch.full((96, 4), torch.nan).to(FP8), "holds nan"),
        ("ct_nvfp4a16", "input_global_scale", torch.ones(1), "is unused"),
        ("ct_mxfp4", "weight_scale", ints(96, 2, value=255).byte(), "holds nan"),
        ("modelopt_nvfp4", "weight_scale_2", torch.ones(2), "must have one element"),
        ("modelopt_nvfp4", "weight", torch.ones(96, 64).to(FP8), "is stored as F8_E4M3"),
        ("modelopt_nvfp4", "pre_quant_scale", torch.ones(64), "is unused"),
        ("ct_fp8_rows", "weight", torch.ones(96, 64).to(torch.float8_e5m2), "is stored as F8_E5M2"),
    ],
)
def test_a_bad_tensor(name, key, tensor, message, tmp_path):
    put(written(tmp_path, name), UP, {key: tensor})
    refused(tmp_path, f"{re.escape(f'{UP}.{key}')} {message}")


def test_a_layer_with_two_weights(tmp_path):
    put(written(tmp_path, "gptq"), UP, {"weight": torch.ones(96, 64)})
    refused(tmp_path, "up_proj.qweight holds packed codes, but its layer has another weight too")


@pytest.mark.parametrize(
    ("name", "field", "value"),
    [
        ("gptq", "bits", 3),
        ("gptq", "group_size", 0),
        ("gptq", "checkpoint_format", "marlin"),
        ("gptq_v2", "format", "gptq"),
        ("gptq", "is_marlin_format", True),
        ("gptq", "rotation", "hadamard"),
        ("gptq", "dynamic", {"+:(": {}}),
        ("awq", "version", "gemv"),
        ("awq", "bits", 8),
        ("awq", "backend", "llm-awq"),
        ("ct_int4", "format", "marlin-24"),
        ("ct_int4", f"{WEIGHTS}.num_bits", 2),
        ("ct_int4", f"{WEIGHTS}.group_size", None),
        ("ct_int4", "config_groups.group_0.input_activations", {"type": "float", "num_bits": 8, "dynamic": True}),
        ("ct_nvfp4", f"{WEIGHTS}.group_size", 32),
        ("ct_nvfp4", "config_groups.group_0.input_activations.num_bits", 8),
        ("ct_fp8_rows", f"{WEIGHTS}.symmetric", False),
        ("modelopt_nvfp4", "quant_algo", "NVFP4_AWQ"),
        ("modelopt_nvfp4", "group_size", 32),
    ],
)
def test_a_layout_that_is_not_read(name, field, value, tmp_path):
    *parents, last = ["quantization_config", *field.split(".")]
    edit_config(written(tmp_path, name), lambda c: functools.reduce(operator.getitem, parents, c).update({last: value}))
    refused(tmp_path, re.escape(f"quantization_config.{field} is"))


@pytest.mark.parametrize(
    ("name", "label", "message"),
    [
        ("awq", "gptq_zeros", "qweight unpacks to shape"),
        ("gptq", "ct_int4", "qweight holds packed codes"),
        ("ct_int4", "gptq", "qweight is missing"),
        ("ct_int8_zeros", "ct_int4", "weight_packed has shape"),
        ("ct_nvfp4a16", "ct_mxfp4", "weight_scale is stored as F8_E4M3"),
    ],
)
def test_the_config_of_another_packing(name, label, message, tmp_path):
    edit_config(written(tmp_path, name), lambda config: config.update(quantization_config=PACKINGS[label].config))
    refused(tmp_path, message)


@pytest.mark.parametrize("name", ["gptq", "ct_int4", "modelopt_nvfp4"])
def test_packed_codes_need_a_config(name, tmp_path):
    edit_config(written(tmp_path, name), lambda config: config.pop("quantization_config"))
    refused(tmp_path, "part of a quantization, but no quantization config")
