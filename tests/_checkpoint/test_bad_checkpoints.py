"""A checkpoint that cannot be run as its writer meant is an error that names the tensor or the field."""

import functools
import json
import operator
import os
import re

import pytest
import torch
from support.checkpoints import FP8, LAYOUTS, edit_config, edit_tensors, read_tensors, write
from support.models import tiny_decoder

import torchweld

UP, ATTENTION = "model.layers.1.mlp.up_proj", "model.layers.1.self_attn"
GROUP = "config_groups.group_0"
ONE = torch.ones(1)


def written(folder, name, **options):
    return write(folder, tiny_decoder(num_hidden_layers=2), LAYOUTS[name], **options)


def refused(folder, message, **arguments):
    with pytest.raises((ValueError, OSError), match=message):
        torchweld.load(folder, device="cpu", **arguments)


@pytest.mark.parametrize(
    ("name", "key", "tensor", "message"),
    [
        ("ct_token", f"{UP}.weight_scale", None, "is missing"),
        ("ct_static_kv", f"{UP}.input_scale", None, "is missing"),
        ("ct_static_kv", f"{ATTENTION}.v_scale", None, "is missing"),
        ("ct_token", f"{UP}.input_scale", ONE, "is unused"),
        ("ct_token", "lm_head.weight_scale", ONE, "is unused"),
        ("ct_token", f"{ATTENTION}.k_scale", ONE, "is unused"),
        ("ct_static_kv", f"{ATTENTION}.q_scale", ONE, "is unused"),
        ("quark_kv", f"{ATTENTION}.q_proj.output_scale", ONE, "is unused"),
        ("modelopt_kv", f"{UP}.pre_quant_scale", torch.ones(64), "is unused"),
        ("ct_token", "model.layers.2.mlp.up_proj.weight", torch.ones(96, 64).to(FP8), "is unused"),
        ("ct_token", f"{UP}.weight_scale", torch.arange(96.0)[:, None], "holds 0.0"),
        ("ct_static_kv", f"{UP}.input_scale", ONE * torch.nan, "holds nan"),
        ("ct_static_kv", f"{ATTENTION}.k_scale", ONE * torch.inf, "holds inf"),
        ("ct_static_kv", f"{UP}.weight_scale", -ONE, "holds -1.0"),
        ("ct_static_kv", f"{UP}.weight_scale", ONE.byte(), "must be floating point"),
        ("ct_static_kv", f"{UP}.input_scale", torch.ones(64), "must have one element"),
        ("ct_token", f"{UP}.weight_scale", torch.ones(64, 1), "does not fit its weight"),
        ("fp8_block", f"{UP}.weight_scale_inv", torch.ones(2, 1), "does not fit its weight"),
        ("ct_int8", f"{UP}.weight_zero_point", torch.ones(96, 1).char(), "is not zero"),
        ("ct_token", f"{UP}.weight", torch.ones(96, 64).to(torch.float8_e5m2), "is stored as F8_E5M2"),
        ("ct_token", f"{UP}.weight", torch.ones(96, 64).char(), "is stored as I8"),
        ("ct_token", f"{UP}.weight", torch.ones(96, 64).byte(), "is stored as U8"),
        ("ct_token", f"{UP}.weight", torch.ones(95, 64).to(FP8), "has shape"),
        ("ct_token", f"{UP}.weight", None, ""),
        ("ct_token", "model.embed_tokens.weight", torch.ones(260, 64).to(FP8), "holds 8-bit codes"),
        ("ct_token", "model.norm.weight", torch.ones(64).to(FP8), "holds 8-bit codes"),
    ],
)
def test_a_bad_tensor(name, key, tensor, message, tmp_path):
    edit_tensors(written(tmp_path, name), lambda t: t.pop(key) if tensor is None else t.update({key: tensor}))
    refused(tmp_path, f"{re.escape(key)} ?{message}")


@pytest.mark.parametrize(
    ("name", "field", "value"),
    [
        ("ct_token", "quant_method", "bitsandbytes"),
        ("ct_token", "format", "pack-quantized"),
        ("ct_token", "transform_config", {"config_groups": {"R1": {"type": "hadamard"}}}),
        ("ct_token", "sparsity_config", {"format": "sparse-24-bitmask"}),
        ("ct_token", "config_groups", ["Linear"]),
        ("ct_token", f"{GROUP}.targets", ["re:("]),
        ("ct_token", f"{GROUP}.weights.num_bits", 4),
        ("ct_token", f"{GROUP}.input_activations.type", "int"),
        ("ct_token", f"{GROUP}.input_activations.strategy", "group"),
        ("ct_token", f"{GROUP}.output_activations", {"num_bits": 8}),
        ("ct_int8", f"{GROUP}.input_activations.symmetric", False),
        ("ct_block", f"{GROUP}.weights.block_structure", [128, 100]),
        ("ct_block", f"{GROUP}.input_activations.group_size", 64),
        ("ct_static_kv", "kv_cache_scheme.strategy", "attn_head"),
        ("ct_static_kv", "kv_cache_scheme.type", "int"),
        ("ct_token", f"{GROUP}.input_activations", {"type": "float", "dynamic": True, "group_size": 128}),
        ("fbgemm", "activation_scale_ub", 0),
        ("fp8_block", "fmt", "e5m2"),
        ("quark_token", "global_quant_config.output_tensors", {"dtype": "fp8_e4m3", "is_dynamic": True}),
        ("modelopt_kv", "kv_cache_quantized_layers", {ATTENTION: {"quant_algo": "NVFP4"}}),
        ("fp8_block", "activation_scheme", "none"),
        ("quark_kv", "algo_config", [{"name": "rotation"}]),
        ("quark_kv", "global_quant_config.weight.dtype", "uint4"),
        ("quark_kv", "global_quant_config.weight", None),
        ("quark_token", "global_quant_config.weight.ch_axis", 1),
        ("quark_int8", "global_quant_config.weight.symmetric", False),
        ("modelopt_kv", "quant_algo", "W4A8_AWQ"),
        ("modelopt_kv", "kv_cache_scheme", "NVFP4"),
    ],
)
def test_a_scheme_that_is_not_run(name, field, value, tmp_path):
    *parents, last = ["quantization_config", *field.split(".")]
    edit_config(written(tmp_path, name), lambda c: functools.reduce(operator.getitem, parents, c).update({last: value}))
    refused(tmp_path, re.escape(f"quantization_config.{field}") + "[ .]")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda shard: os.truncate(shard, shard.stat().st_size - 1), "model-1.safetensors .* damaged or cut short"),
        (os.remove, "lacks the shard model-1.safetensors"),
        (lambda shard: shard.write_bytes(shard.with_stem("model-0").read_bytes()), "in model-1.safetensors, which"),
        (lambda shard: shard.with_name("model.safetensors.index.json").write_text("{"), "is not valid JSON"),
        (lambda shard: shard.with_name("model.safetensors.index.json").write_text("{}"), "needs a weight_map"),
    ],
)
def test_a_bad_shard(damage, message, tmp_path):
    damage(written(tmp_path, "ct_token", shards=3) / "model-1.safetensors")
    refused(tmp_path, message)


@pytest.mark.parametrize(("layers", "message"), [("1", f"{ATTENTION}.k_scale is missing"), ("01", "no k_scale")])
def test_kv_scales_that_are_declared_must_be_there(layers, message, tmp_path):
    keys = [f"model.layers.{layer}.self_attn.{letter}_scale" for layer in layers for letter in "kv"]
    edit_tensors(written(tmp_path, "ct_static_kv"), lambda tensors: list(map(tensors.pop, keys)))
    refused(tmp_path, message)


def test_codes_need_a_config_and_a_config_needs_codes(tmp_path):
    edit_config(written(tmp_path, "ct_token"), lambda config: config.pop("quantization_config"))
    refused(tmp_path, f"holds {min(key for key in read_tensors(tmp_path) if 'proj' in key)}.* no quantization config")
    refused(written(tmp_path, "ct_token", ignore=("",)), "a quantization config, but no 8-bit weights")


def test_a_layer_that_no_group_targets(tmp_path):
    written(tmp_path, "ct_token")
    text = (tmp_path / "config.json").read_text()
    (tmp_path / "config.json").write_text(text.replace(json.dumps(["Linear"]), json.dumps(["re:.*self_attn"])))
    refused(tmp_path, r"mlp\.\w+\.weight holds 8-bit codes, but the quantization config has no scheme")


def test_a_quantized_checkpoint_is_not_quantized_again(tmp_path):
    refused(written(tmp_path, "ct_token"), "already quantized, so leave out quant='int8'", quant="int8")


def test_kv_scales_for_attention_that_caches_a_latent(tmp_path):
    ranks = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 16}
    model = tiny_decoder("deepseek_v3", first_k_dense_replace=3, num_key_value_heads=4, **ranks)
    refused(write(tmp_path, model, LAYOUTS["ct_static_kv"]), "k_scale .* caches no keys and values")
