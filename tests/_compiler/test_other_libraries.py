"""Norms, models and quantizers as transformers and torchao ship them."""

import importlib
import inspect
import re
import types
from pathlib import Path

import pytest
import torch
import transformers
from support.cases import activations
from support.checks import relative_error
from support.graphs import assert_like_eager, assert_meets_contract, in_layers, rewrite, rewrites
from support.models import save, tiny_decoder
from transformers.integrations.compressed_tensors import CompressedTensorsFP8Linear

import torchweld
from torchweld import ops

WIDTH = 512
SHARDS = 4
# Not a norm of the last axis followed by a weight: gated, grouped, conditioned, or only a part of one.
NOT_PLAIN = re.compile("Gated|Ada")


def norm_classes():
    for file in sorted((Path(transformers.__file__).parent / "models").glob("*/modeling_*.py")):
        for name in re.findall(r"^class (\w*RMSNorm\w*)\(", file.read_text(encoding="utf-8"), re.M | re.I):
            yield f"transformers.models.{file.parent.name}.{file.stem}", name


def build(kind):
    """The norm and its extra arguments."""
    known = {"eps": 1e-2, "group_size": WIDTH // 4, "n_groups": 4}
    arguments = {}
    for name, parameter in inspect.signature(kind).parameters.items():
        if name == "config":
            arguments[name] = types.SimpleNamespace(hidden_size=WIDTH, rms_norm_eps=1e-2, gated_norm_rank=16)
        elif name in ("hidden_size", "dim", "size", "width", "d_model", "normalized_shape", "num_features", "dims"):
            arguments[name] = WIDTH
        elif name in known and (name == "eps" or parameter.default is parameter.empty):
            arguments[name] = known[name]
    norm = kind(**arguments).bfloat16()
    for weight in norm.parameters():
        weight.data += 0.2 * torch.randn_like(weight)
    extra = list(inspect.signature(norm.forward).parameters)[1:]
    return norm, [
        activations(1, 256, WIDTH) if "gate" in name else activations(1, WIDTH) for name in extra if name != "kwargs"
    ]


@pytest.mark.sweep(shard=[0])
@pytest.mark.parametrize("shard", range(SHARDS))
def test_every_rms_norm_class_fuses_with_equal_numbers_or_is_declined_with_a_reason(shard):
    plain = fused = 0
    for module, name in list(norm_classes())[shard::SHARDS]:
        norm, extra = build(getattr(importlib.import_module(module), name))

        def function(x, norm, *extra):
            y = norm(x, *extra)
            codes, scales = ops.quantize(y[0] if isinstance(y, tuple) else y, ops.Quant())
            return {"codes": codes, "scales": scales}

        torch.compiler.reset()
        x = activations(1, 256, WIDTH)
        result = rewrite(function, x, norm, *extra, check=lambda *a: assert_meets_contract(*a, fewest_codes=256))
        assert result.fused or result.missed, name
        if not NOT_PLAIN.search(name):
            plain += 1
            fused += result.report.counts["norm_quant"]
    print(f"{fused} of {plain} plain classes fused")
    assert plain > 35
    assert fused >= 0.95 * plain


def with_transformers_fp8_linears(model):
    for name, linear in list(model.model.named_modules()):
        if isinstance(linear, torch.nn.Linear):
            layer = CompressedTensorsFP8Linear(linear.in_features, linear.out_features, linear.bias is not None)
            codes, scales = ops.quantize(linear.weight, ops.Quant())
            layer.weight.data, layer.weight_scale.data, layer.bias = codes, scales.t().contiguous(), linear.bias
            model.model.set_submodule(name, layer)
    return model


# For two layers. OLMo2 normalizes after each block, so no norm of it feeds a linear.
FAMILIES = {
    **dict.fromkeys(["llama", "qwen2", "qwen3", "mistral", "gemma3_text", "phi3", "granite"], 4),
    "olmo2": 0,
}


@pytest.mark.sweep(kind=["gemma3_text", "phi3", "granite", "olmo2"])
@pytest.mark.parametrize("kind", FAMILIES)
def test_model_families_have_exact_counts_and_equal_logits(kind, tmp_path):
    extra = {"residual_multiplier": 0.22} if kind == "granite" else {}
    model = torchweld.load(save(tmp_path, tiny_decoder(kind, num_hidden_layers=2, **extra)), "fp8", "bfloat16", "cpu")
    tokens = torch.randint(256, (2, 9))
    result = rewrite(lambda tokens: model(tokens, use_cache=False).logits, tokens, check=assert_like_eager)
    assert (result.report.counts["norm_quant"], result.report.counts["act_quant"]) == (FAMILIES[kind], 2)
    assert set(result.report.counts) <= {"norm_quant", "act_quant"}
    adds = [reason.split(" + ")[0] for reason in result.fused if "add + " in reason]
    assert adds == ["scaled add" if kind == "granite" else "add"] * max(FAMILIES[kind] - 1, 0)


@pytest.mark.gpu
@torch.no_grad()
def test_a_llama_with_transformers_own_fp8_linears():
    model = with_transformers_fp8_linears(tiny_decoder(num_hidden_layers=2).to("cuda", torch.bfloat16))
    tokens = torch.randint(256, (2, 24), device="cuda")
    torch.compiler.allow_in_graph(torch._scaled_mm_v2)  # torch 2.11 would break the graph there
    counts = in_layers(2, "quant") | {"rope_cache": 2, "matmul": 15, "norm": 1}  # with the bf16 head and its norm
    assert rewrites(torchweld.explain(model, tokens, use_cache=False)) == {**counts, "attention": 2}
    # Another attention kernel has other last bits, which would flip codes and hide what the linears do.
    compiled = torch.compile(model, backend="torchweld", fullgraph=True, options={"torchweld.disable": ["attention"]})
    with torchweld._compiler.report.collecting() as report:
        logits = compiled(tokens, use_cache=False).logits
    assert rewrites(report) == counts
    errors = sorted(map(relative_error, logits.flatten(0, 1), model(tokens, use_cache=False).logits.flatten(0, 1)))
    assert errors[len(errors) // 4] < 0.01


def torchao_quantizers():
    from torchao.quantization import quant_primitives as primitives

    def float8(block, **bounds):
        def quantize(y):
            scale = primitives._choose_scale_float8(y, block(y), **bounds)
            return {"codes": primitives._quantize_affine_float8(y, scale), "scales": scale}

        return quantize

    def int8(y):
        symmetric, block = primitives.MappingType.SYMMETRIC, (1, WIDTH)
        scale, zero = primitives.choose_qparams_affine(y, symmetric, block, torch.int8, keepdim=True)
        return {"codes": primitives.quantize_affine(y, block, scale, zero, torch.int8), "scales": scale}

    return {
        "per-token INT8": int8,
        "per-token FP8": float8(lambda y: [1, WIDTH], hp_value_lb=1e-3, hp_value_ub=3.0),
        "per-tensor FP8": float8(lambda y: list(y.shape)),
        "group-128 FP8": float8(lambda y: [1, 128]),
    }


@pytest.mark.parametrize("scheme", ["per-token INT8", "per-token FP8", "per-tensor FP8", "group-128 FP8"])
def test_torchao_quantizers(scheme, device):
    pytest.importorskip("torchao")
    quantize, norm = torchao_quantizers()[scheme], torch.nn.RMSNorm(WIDTH, device=device, dtype=torch.bfloat16)
    result = rewrite(lambda x: quantize(norm(x)), activations(256, WIDTH, device=device), check=assert_meets_contract)
    assert result.fused == [f"RMSNorm + {scheme}"]


@pytest.mark.parametrize(
    ("scheme", "device"), [("INT8", "cpu"), *(pytest.param(s, "cuda", marks=pytest.mark.gpu) for s in ("INT8", "FP8"))]
)
@torch.no_grad()
def test_a_model_quantized_by_torchao(scheme, device, monkeypatch):
    quantization = pytest.importorskip("torchao.quantization")
    # On some CPUs torchao would multiply unsigned codes, which it never does on a GPU.
    monkeypatch.setattr("torchao.kernel.intmm._cpu_is_vnni_supported", lambda: False, raising=False)
    layers = torch.nn.RMSNorm(WIDTH), torch.nn.Linear(WIDTH, WIDTH), torch.nn.GELU(), torch.nn.Linear(WIDTH, 64)
    model, x = torch.nn.Sequential(*layers).to(device, torch.bfloat16), activations(2, 32, WIDTH, device=device)
    if scheme == "INT8":
        quantization.quantize_(model, quantization.Int8DynamicActivationInt8WeightConfig(set_inductor_config=False))
    else:
        settings = {"granularity": quantization.PerRow(), "set_inductor_config": False}
        quantization.quantize_(model, quantization.Float8DynamicActivationFloat8WeightConfig(**settings))
    with torchweld._compiler.report.collecting() as report:
        y = torch.compile(model, backend="torchweld", fullgraph=True)(x)
    assert [remark.reason for remark in report.fused[:2]] == [
        f"{op} + per-token {scheme}" for op in ("RMSNorm", "GELU")
    ]
    assert report.counts["matmul"] == 2
    assert relative_error(y, model(x)) < 0.01
