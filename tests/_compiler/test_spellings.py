"""Code that was never written for torchweld: each spelling fuses and keeps its own numbers."""

import math

import pytest
import torch
import torch.nn.functional as F
from support.cases import activations, norm_weight
from support.graphs import OPS, assert_meets_contract, rewrite
from transformers.activations import ACT2FN
from transformers.integrations.compressed_tensors import quantize_fp8_per_row

from torchweld import ops
from torchweld.passes import FusionPass

FP8, INT8, BF16, FP32 = torch.float8_e4m3fn, torch.int8, torch.bfloat16, torch.float32
WIDTH, EPS = 512, 1e-2
aten = torch.ops.aten


def inputs(dtype, device, leading=(4, 64)):
    x, other = activations(2, *leading, WIDTH, dtype=dtype, device=device)
    return x.clone(), other.clone(), norm_weight(WIDTH, dtype, device)


def own_quantizer(y):
    return dict(zip(("codes", "scales"), ops.quantize(y, ops.Quant()), strict=True))


def leftovers(result):
    """Ops that do work beside ours."""
    calls = [node.target for node in result.graphs[-1].nodes if isinstance(node.target, torch._ops.OpOverload)]
    return [op for op in calls if op.namespace != "torchweld" and not op.is_view and op != aten.sym_size.int]


def mean_square(x):
    return x.pow(2).mean(-1, keepdim=True)


def in_fp32(normalize):
    return lambda x, w: w * normalize(x.float()).to(x.dtype)


NORMS = {
    "x * x": in_fp32(lambda x: x * torch.rsqrt((x * x).mean(-1, keepdim=True) + EPS)),
    "square, eps first": in_fp32(lambda x: torch.rsqrt(EPS + x.square().mean(2, keepdim=True)) * x),
    "abs squared": in_fp32(lambda x: x * (x.abs() ** 2).mean(-1, keepdim=True).add(EPS).rsqrt()),
    "sum / n": in_fp32(lambda x: x * torch.rsqrt(x.pow(2).sum(-1, keepdim=True) / x.shape[-1] + EPS)),
    "sum * (1 / n)": in_fp32(lambda x: x * torch.rsqrt(x.pow(2).sum(-1, keepdim=True) * (1 / WIDTH) + EPS)),
    "norm squared": in_fp32(lambda x: x * torch.rsqrt(x.norm(2, -1, keepdim=True) ** 2 / WIDTH + EPS)),
    "/ sqrt": in_fp32(lambda x: x / torch.sqrt(mean_square(x) + EPS)),
    "1 / sqrt": in_fp32(lambda x: x * (1 / torch.sqrt(mean_square(x) + EPS))),
    "** -0.5": in_fp32(lambda x: x * (mean_square(x) + EPS) ** -0.5),
    "/ ** 0.5": in_fp32(lambda x: x / (mean_square(x) + EPS) ** 0.5),
    "no eps": in_fp32(lambda x: x * mean_square(x).rsqrt()),
    "eps as a floor": in_fp32(lambda x: x * mean_square(x).clamp(min=0.5).rsqrt()),
    "eps as a tensor": in_fp32(lambda x: x * (mean_square(x) + torch.tensor(EPS)).rsqrt()),
    "unsqueezed": in_fp32(lambda x: x * torch.rsqrt(x.pow(2).mean(-1) + EPS)[..., None]),
    "expanded": in_fp32(lambda x: x * torch.rsqrt(mean_square(x) + EPS).expand_as(x)),
    "flattened": in_fp32(lambda x: (x.view(-1, WIDTH) * torch.rsqrt(mean_square(x) + EPS).view(-1, 1)).view(x.shape)),
    "cast twice": lambda x, w: (x.float() * torch.rsqrt(mean_square(x.float()) + EPS)).type_as(x) * w.view(1, 1, -1),
    "never widened": lambda x, w: x * torch.rsqrt(mean_square(x) + EPS) * w.expand_as(x),
    "rounded root": lambda x, w: x * torch.rsqrt(mean_square(x.float()) + EPS).to(x.dtype) * (1 + w),
    "weight first": lambda x, w: w * x / torch.sqrt(mean_square(x) + EPS),
    "with a bias": lambda x, w: F.rms_norm(x, [WIDTH], w, EPS) + w,
    "F.rms_norm": lambda x, w: F.rms_norm(x, [WIDTH], w, EPS),
    "F.rms_norm, defaults": lambda x, w: F.rms_norm(x, [WIDTH]),
    "F.layer_norm": lambda x, w: F.layer_norm(x, [WIDTH], w, w, EPS),
    "F.layer_norm, defaults": lambda x, w: F.layer_norm(x, [WIDTH]),
    "layer norm, weight first": lambda x, w: (
        w * ((v := x.float()) - v.mean(-1, keepdim=True)) / (v.var(-1, unbiased=False, keepdim=True) + EPS).sqrt() + w
    ).to(x.dtype),
    "layer norm by hand": in_fp32(
        lambda x: (x - x.mean(-1, keepdim=True)) / torch.sqrt(x.var(-1, unbiased=False, keepdim=True) + EPS)
    ),
    "layer norm, centered twice": in_fp32(
        lambda x: (x - (mean := x.mean(-1, keepdim=True))) * torch.rsqrt(mean_square(x - mean) + EPS)
    ),
}


@pytest.mark.parametrize("spelling", NORMS)
def test_norms(spelling, device):
    def function(x, residual, weight):
        total = x + residual
        return {"residual": total, **own_quantizer(NORMS[spelling](total, weight))}

    result = rewrite(function, *inputs(BF16, device), check=assert_meets_contract)
    assert result.fused == [f"add + {'LayerNorm' if 'layer' in spelling else 'RMSNorm'} + per-token FP8"]
    assert not leftovers(result)


ACTIVATIONS = {
    "silu": (F.silu, "SiLU"),
    "x * sigmoid": (lambda x: torch.sigmoid(x) * x, "SiLU"),
    "silu in fp32": (lambda x: F.silu(x.float()).to(x.dtype), "SiLU"),
    "gelu": (F.gelu, "GELU"),
    "gelu_python": (ACT2FN["gelu_python"], "GELU"),
    "halved last": (lambda x: x * (1 + torch.erf(x * math.sqrt(0.5))) / 2, "GELU"),
    "gelu_fast in fp32": (lambda x: ACT2FN["gelu_fast"](x.float()).to(x.dtype), "tanh GELU"),
    "gelu_pytorch_tanh": (ACT2FN["gelu_pytorch_tanh"], "tanh GELU"),
    "gelu_new": (ACT2FN["gelu_new"], "tanh GELU"),
    "relu2": (ACT2FN["relu2"], "squared ReLU"),
    "relu * relu": (lambda x: x.relu() * x.relu(), "squared ReLU"),
}


@pytest.mark.sweep
@pytest.mark.parametrize(("gate", "dtype"), [("none", BF16), ("two tensors", torch.float16), ("halves", FP32)], ids=str)
@pytest.mark.parametrize("spelling", ACTIVATIONS)
def test_activations(spelling, gate, dtype, device):
    activation, name = ACTIVATIONS[spelling]

    def function(x, up):
        if gate == "halves":
            x, up = x.chunk(2, -1)
        return own_quantizer(activation(x) if gate == "none" else up * activation(x))

    result = rewrite(function, *inputs(dtype, device, (8, 64))[:2], check=assert_meets_contract)
    assert result.fused == [f"{'' if gate == 'none' else 'gated '}{name} + per-token FP8"]
    assert result.report.counts == {"act_quant": 1}
    assert not leftovers(result)


def fp8(scaled, largest=448):
    return scaled.clamp(-largest, largest).to(FP8)


def amax(y):
    return y.abs().amax(-1, keepdim=True)


def by(scale_of, codes_of=lambda y, scale: fp8(y / scale), widen=True):
    def quantize(y, given):
        y = y.float() if widen else y
        scale = scale_of(y, given)
        return codes_of(y, scale), scale

    return quantize


def by_multiplier(y, given):
    multiplier = 448 / amax(y.float()).clamp(min=1e-12)
    return fp8(y * multiplier), multiplier.reciprocal()


def in_groups(size, adjust=lambda scale: scale, layout=lambda scales: scales):
    def quantize(y, given):
        groups = y.view(-1, WIDTH // size, size)
        scales = adjust(groups.abs().float().amax(2).clamp(1e-4) / 448)
        return fp8(groups * (1 / scales.unsqueeze(2))).view(y.shape), layout(scales)

    return quantize


def repeated_group_scales(y, given):
    scales = y.float().unflatten(-1, (-1, 64)).abs().amax(-1) / 127
    return (y / scales.repeat_interleave(64, -1)).round().clamp(-128, 127).to(INT8), scales


def static(codes_of):
    return lambda y, given: (codes_of(y, given), None)


QUANTIZERS = {
    "floor after": (by(lambda y, _: (amax(y) / 448).clamp(min=1e-2)), "per-token FP8"),
    "floor before": (by(lambda y, _: amax(y).clamp_min(3.3) / 448), "per-token FP8"),
    "floor by maximum": (by(lambda y, _: torch.maximum(amax(y), y.new_tensor(3.3)) * (1 / 448)), "per-token FP8"),
    "plus eps": (by(lambda y, _: amax(y) / y.new_full((), 448) + 1e-4), "per-token FP8"),
    "max with dim": (by(lambda y, _: y.abs().max(dim=-1, keepdim=True).values / 448), "per-token FP8"),
    "infinity norm": (by(lambda y, _: torch.linalg.vector_norm(y, math.inf, -1, True) / 448), "per-token FP8"),
    "max and min": (by(lambda y, _: torch.max(y.amax(-1, True), -y.amin(-1, True)) / 448), "per-token FP8"),
    "reciprocal": (by(lambda y, _: amax(y) / 448, lambda y, scale: fp8(y * scale.reciprocal())), "per-token FP8"),
    "multiplier": (by_multiplier, "per-token FP8"),
    "where zero": (by(lambda y, _: torch.where((scale := amax(y) / 448) == 0, 1.0, scale)), "per-token FP8"),
    "where large": (by(lambda y, _: torch.where((top := amax(y)) > 3.3, top / 448, 0.01)), "per-token FP8"),
    "masked_fill": (by(lambda y, _: (top := amax(y)).masked_fill(top < 3.3, 5) / 448), "per-token FP8"),
    "assigned guard": (
        by(lambda y, _: (scale := amax(y) / 448).index_put_([scale < 0.007], y.new_ones(()))),
        "per-token FP8",
    ),
    "guarded quotient": (
        by(lambda y, _: amax(y) / 448, lambda y, scale: fp8(torch.where(scale > 0.007, y / scale, 0))),
        "per-token FP8",
    ),
    "fp32 threshold": (
        by(
            lambda y, _: torch.where((top := amax(y)) < top.new_full([1], 3.297, dtype=FP32), 1, top / 448), widen=False
        ),
        "per-token FP8",
    ),
    "constant bound": (by(lambda y, _: amax(y).clamp(1e-4, 2.5) / 448), "per-token FP8"),
    "tensor bound": (by(lambda y, given: amax(y).clamp(max=given) / 448), "per-token FP8"),
    "smaller range": (by(lambda y, _: amax(y) / 300, lambda y, scale: fp8(y / scale, 240)), "per-token FP8"),
    "no clamp needed": (by(lambda y, _: amax(y) / 448, lambda y, scale: (y / scale).to(FP8)), "per-token FP8"),
    "never widened": (by(lambda y, _: amax(y).clamp(min=1e-5) / 448, widen=False), "per-token FP8"),
    "transformers": (lambda y, _: quantize_fp8_per_row(y.reshape(-1, WIDTH)), "per-token FP8"),
    "fnuz": (
        by(lambda y, _: amax(y) / 240, lambda y, scale: (y / scale).clamp(-240, 240).to(torch.float8_e4m3fnuz)),
        "per-token FP8 (fnuz)",
    ),
    "int8": (by(lambda y, _: amax(y) / 127, lambda y, scale: (y / scale).round().to(INT8)), "per-token INT8"),
    "int8, 127 x / max": (by(lambda y, _: amax(y), lambda y, top: (127 * y / top).round().to(INT8)), "per-token INT8"),
    "int8, clamp first": (
        by(lambda y, _: amax(y) / 127.5, lambda y, scale: (y / scale).clamp(-128, 127).round().to(INT8), widen=False),
        "per-token INT8",
    ),
    "whole tensor": (by(lambda y, _: y.abs().max().clamp(min=1e-12) / 448), "per-tensor FP8"),
    "whole tensor, never widened": (by(lambda y, _: y.abs().amax().float() / 448, widen=False), "per-tensor FP8"),
    "groups": (in_groups(32), "group-32 FP8"),
    "groups, powers of two": (in_groups(128, lambda scale: torch.exp2(scale.log2().ceil())), "group-128 FP8"),
    "groups, 2 **": (in_groups(128, lambda scale: 2 ** torch.ceil(torch.log2(scale))), "group-128 FP8"),
    "groups, column-major": (in_groups(128, layout=lambda scales: scales.t().contiguous().t()), "group-128 FP8"),
    "groups, repeated scales": (repeated_group_scales, "group-64 INT8"),
    "static": (static(lambda y, given: fp8(y.float() / (given / 99))), "static FP8"),
    "static, reciprocal": (static(lambda y, given: fp8(y * (99 / given.view(1, 1, 1)))), "static FP8"),
    "static, 0-d": (static(lambda y, given: fp8(y / (given.squeeze() / 99))), "static FP8"),
    "static, bf16": (static(lambda y, given: fp8(y / (given / 99).bfloat16())), "static FP8"),
    "static, a number": (static(lambda y, _: fp8(y / 0.03)), "static FP8"),
    "static int8": (static(lambda y, g: (y.float() / (g / 49)).round().clamp(-127, 127).to(INT8)), "static INT8"),
}


def quantized(spelling, y, given):
    codes, scales = QUANTIZERS[spelling][0](y, given)
    return {"codes": codes} if scales is None else {"codes": codes, "scales": scales}


@pytest.mark.sweep
@pytest.mark.parametrize("dynamic", [False, True], ids=["fixed", "dynamic"])
@pytest.mark.parametrize("spelling", QUANTIZERS)
def test_quantizers(spelling, dynamic, device):
    def function(x, weight, given):
        return quantized(spelling, F.rms_norm(x, [WIDTH], weight, EPS), given)

    (x, _, weight), given = inputs(BF16, device), torch.tensor([2.5], device=device)
    if dynamic:
        torch._dynamo.mark_dynamic(x, [0, 1])
    result = rewrite(function, x, weight, given, check=assert_meets_contract)
    assert result.fused == [f"RMSNorm + {QUANTIZERS[spelling][1]}"]
    assert not leftovers(result)
    if dynamic:
        assert_meets_contract(result.function, function, inputs(BF16, device, (3, 71))[0], weight, given)
        assert len(result.graphs) == 1


@pytest.mark.parametrize("spelling", ["floor after", "groups, column-major", "static, a number", "whole tensor"])
def test_equal_hand_written_quantizers_of_one_token_merge(spelling):
    def function(x, up, given):
        y = F.silu(x) * up
        return [quantized(spelling, y, given) for _ in range(3)]

    result = rewrite(function, *inputs(BF16, "cpu", (1, 1))[:2], torch.tensor([2.5]))
    assert [reason.endswith("once for 3 readers") for reason in result.fused] == [True]
    assert result.count(aten.exp) == 0


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w, given: fp8((y := normed(x) * w) / (torch.minimum(given, amax(y)) / 448)),
        lambda x, w, given: fp8(normed(x) / 0.03),
        lambda x, w, given: fp8(normed(x) * w.view(1, 1, -1) / given),
    ],
    ids=["bound first", "no weight", "weight with leading axes"],
)
def test_one_token_fuses_as_many_do(function):
    x, _, weight = inputs(BF16, "cpu", (1, 1))
    assert rewrite(function, x, weight[None], torch.tensor([2.5])).report.counts == {"norm_quant": 1}


@pytest.mark.parametrize(
    "function",
    [
        lambda x: quantized("floor after", F.rms_norm(x[1:, 1:], x.shape[-1:]), None),
        lambda x: quantized("floor after", NORMS["sum / n"](x, x[0, 0]), None),
    ],
    ids=["derived sizes", "divided by the width"],
)
def test_every_axis_symbolic(function):
    result = rewrite(function, inputs(BF16, "cpu", (5, 65))[0], dynamic=True, check=assert_meets_contract)
    assert (len(result.fused), result.missed) == (1, "")
    assert_meets_contract(result.function, function, activations(7, 33, 640))
    assert len(result.graphs) == 1


def test_rows_that_may_be_empty_are_declined():
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        result = rewrite(lambda x: fp8(F.silu(x[x > 0]).float() / 0.03), activations(4, 64))
    assert "may be empty" in result.missed


def test_other_readers_of_a_quantizers_insides_get_eager_values():
    def function(x, weight):
        y = F.rms_norm(x, [WIDTH], weight, EPS).float()
        top = amax(y)
        early = top + 1
        scaled = y / (scale := top / 448)
        return early, fp8(scaled), scale, scaled.sum()

    result = rewrite(function, *inputs(BF16, "cpu")[::2])
    assert result.fused == ["RMSNorm + per-token FP8"]
    assert (result.count(aten.rsqrt), result.count(aten.amax)) == (0, 0)


def test_a_guard_on_the_quotient_leaves_the_scale_as_it_was():
    def function(x):
        quotient = (y := normed(x)) / (scale := amax(y) / 448)
        return fp8(torch.where(scale > 0.007, quotient, 0)).float().abs(), quotient

    assert rewrite(function, activations(64, WIDTH)).report.counts == {"norm_quant": 1}


def test_a_quantizer_alone_gets_a_kernel_only_if_its_input_is_in_memory(device):
    x, other, _ = inputs(BF16, device)
    stored = rewrite(lambda x: quantized("transformers", x[:, :, :], None), x, check=assert_meets_contract)
    assert (stored.report.counts, stored.count(OPS.quantize), leftovers(stored)) == ({"quant": 1}, 1, [])
    computed = rewrite(lambda x, y: quantized("transformers", x * y[0], None), x, other)
    assert not computed.fused
    assert "comes from aten.mul" in computed.missed


def normed(x):
    return x.float() * torch.rsqrt(mean_square(x.float()) + EPS)


def grouped_norm(x, weight):
    return normed(x.view(4, 64, 4, -1)).view(x.shape) * weight


NEAR_MISSES = [
    (lambda x, y, w: own_quantizer(x / (mean_square(x).sqrt() + EPS)), "eps is outside the root"),
    (lambda x, y, w: own_quantizer(F.normalize(x.float(), dim=-1)), "eps is outside the root"),
    (lambda x, y, w: own_quantizer(x * (x.pow(2).mean(1, keepdim=True) + EPS).rsqrt()), "another axis"),
    (lambda x, y, w: own_quantizer(F.rms_norm(x, [64, WIDTH])), "other axes than the last"),
    (lambda x, y, w: own_quantizer((s := x[0, :, :64]) * (s.pow(2).mean(-1) + EPS).rsqrt()), "another axis"),
    (lambda x, y, w: own_quantizer(y * (mean_square(x) + EPS).rsqrt()), "does not scale the tensor"),
    (lambda x, y, w: own_quantizer(x * (x.var(-1, unbiased=False, keepdim=True) + EPS).rsqrt()), "does not scale"),
    (lambda x, y, w: own_quantizer(x * ((x * y).abs().mean(-1, keepdim=True) + EPS).rsqrt()), "mean of squares"),
    (lambda x, y, w: own_quantizer(x * (x.pow(4).mean(-1, keepdim=True) + EPS).rsqrt()), "mean of squares"),
    (lambda x, y, w: own_quantizer(x * (mean_square(x) + w[0]).rsqrt()), "eps is a tensor"),
    (lambda x, y, w: own_quantizer(normed(x) * F.silu(y.float())), "gated norm"),
    (lambda x, y, w: own_quantizer(normed(x[0, :1]) * y[0, :1].sigmoid()), "gated norm"),
    (lambda x, y, w: own_quantizer(grouped_norm(x, w)), "grouped norm"),
    (lambda x, y, w: own_quantizer(normed(x) * y[..., :1]), "comes from aten.mul"),
    (lambda x, y, w: own_quantizer(normed(x).transpose(1, 2)), "no quantization or pad reads"),
    (lambda x, y, w: own_quantizer(normed(x)[1:]), "no quantization or pad reads"),
    (lambda x, y, w: own_quantizer(x.sin()), "comes from aten.sin"),
    (lambda x, y, w: own_quantizer(x.tanh().mul(8).floor()), "comes from aten.floor"),
    (lambda x, y, w: own_quantizer(x.sin() + y), "comes from aten.add"),
    (lambda x, y, w: own_quantizer(F.silu(x) * y[0]), "comes from aten.mul"),
    (lambda x, y, w: (z := normed(x.transpose(1, 2)), own_quantizer(z)), "not laid out row by row"),
    (lambda x, y, w: fp8(normed(x) / (amax(y) / 448)), "maximum of another tensor"),
    (lambda x, y, w: fp8((z := normed(x)) / (amax(z * 2) / 448)), "maximum of another tensor"),
    (lambda x, y, w: fp8(normed(x).view(-1, 128) / (amax(y.view(-1, 128)) / 448)), "maximum of another tensor"),
    (lambda x, y, w: fp8((z := normed(x)) / (z.abs().amax(1, keepdim=True) / 448)), "another axis"),
    (lambda x, y, w: fp8((z := normed(x[0, :, :64])) / (z.abs().amax(-1) / 448)), "another axis"),
    (lambda x, y, w: fp8((z := normed(x).view(-1, 32, 16)) / (amax(z) / 448) + y.view(z.shape)), "offset"),
    (lambda x, y, w: fp8((z := normed(x)) / (z.amax(-1, keepdim=True) / 448)), "no scale of one element"),
    (lambda x, y, w: fp8(normed(x) / w), "no scale of one element"),
    (lambda x, y, w: fp8((z := normed(x)) / z.std()), "computed from the value that it scales"),
    (lambda x, y, w: fp8((z := normed(x).view(-1, 32, 16)) / (amax(z) / 448)), "must be 32, 64 or 128"),
    (lambda x, y, w: fp8(torch.mul(33.3, normed(x).bfloat16())), "no scale"),
    (lambda x, y, w: fp8(torch.where(amax(y) > 3, (z := normed(x)) / (amax(z) / 448), 0)), "masked by something other"),
    (lambda x, y, w: (normed(x) / 0.03).to(FP8), "not clamped"),
    (lambda x, y, w: fp8(normed(x) / 0.03, 500), "not clamped"),
    (lambda x, y, w: ((z := normed(x)) / (amax(z) / 128)).round().to(INT8), "not clamped"),
    (lambda x, y, w: (normed(x) / 0.05).clamp(-128, 127).to(INT8), "truncated"),
]


@pytest.mark.parametrize(("function", "reason"), NEAR_MISSES)
def test_near_misses_are_left_as_they_were_with_a_reason(function, reason):
    seen = []
    passes = [lambda graph: seen.append(str(graph)), FusionPass(), lambda graph: seen.append(str(graph))]
    result = rewrite(function, *inputs(BF16, "cpu"), passes=passes, check=lambda compiled, _, *args: compiled(*args))
    assert not result.fused
    assert reason in result.missed
    assert seen[0] == seen[1]
