"""What fuses and what does not. `rewrite` also holds each graph to eager's bits, strides and aliasing."""

import math

import pytest
import torch
from support.cases import DTYPES, activations, norm_weight
from support.graphs import OPS, assert_like_eager, rewrite
from support.models import quant_linear
from transformers.models.gemma3.modeling_gemma3 import Gemma3RMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from torchweld import nn, ops
from torchweld.passes import FusionPass

WIDTH = 64
SCALE = torch.tensor([0.03])


def per_token(y):
    return ops.scaled_fp8_quant(y, use_per_token_if_dynamic=True)


def static(y, scale=SCALE):
    return ops.scaled_fp8_quant(y, scale)[0]


def make_norm(kind=LlamaRMSNorm, eps=1e-5, dtype=torch.bfloat16):
    norm = kind(WIDTH, eps)
    norm.weight = torch.nn.Parameter(norm_weight(WIDTH, dtype))
    return norm


def two_inputs(*leading, dtype=torch.bfloat16):
    return [activations(*(leading or (7,)), WIDTH, dtype=dtype) for _ in range(2)]


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("kind", [nn.RMSNorm, LlamaRMSNorm, torch.nn.RMSNorm, Gemma3RMSNorm])
def test_norms_fuse_with_and_without_an_add(kind, dtype):
    first, second = make_norm(kind, 3e-4, dtype), make_norm(kind, 1.7e-2, dtype)

    def function(x, residual):
        total = x + residual
        return static(first(x)), per_token(second(total)), total

    result = rewrite(function, *two_inputs(2, 5, dtype=dtype))
    assert result.fused == ["RMSNorm + static FP8", "add + RMSNorm + per-token FP8"]
    assert not result.missed
    leftovers = (OPS.quantize, OPS.rms_norm, torch.ops.aten.rsqrt, torch.ops.aten.add)
    assert [result.count(op) for op in leftovers] == [0] * 4


@pytest.mark.parametrize("native", [False, True])
def test_the_own_layer_and_its_plain_form_become_the_same_op(native):
    norm = make_norm(nn.RMSNorm)

    def function(x, residual):
        y, total = (norm.forward_native if native else norm)(x, residual)
        return per_token(y), total

    result = rewrite(function, *two_inputs())
    calls = [node.target for node in result.graphs[0].nodes if hasattr(node.target, "overloadpacket")]
    assert calls == [OPS.add_rms_norm_quant.default]


@pytest.mark.sweep
@pytest.mark.parametrize("kind", [nn.RMSNorm, LlamaRMSNorm, Gemma3RMSNorm])
@pytest.mark.parametrize("residual_dtype", [torch.bfloat16, torch.float32], ids=str)
def test_mixed_dtypes(kind, residual_dtype):
    norm = make_norm(kind, dtype=torch.float32)
    x, residual = two_inputs()
    result = rewrite(lambda x, r: (per_token(norm(total := x + r)), total), x, residual.to(residual_dtype))
    assert result.fused == ["add + RMSNorm + per-token FP8"]


@pytest.mark.parametrize("input_scale", [None, SCALE])
def test_q_k_and_v_quantize_once(input_scale):
    norm = make_norm()
    projections = torch.nn.ModuleList(quant_linear(WIDTH, width, input_scale) for width in (64, 32, 32))

    def function(x):
        y = norm(x)
        return [projection(y) for projection in projections]

    result = rewrite(function, activations(2, 5, WIDTH))
    assert result.report.counts == {"norm_quant": 1}
    assert (result.count(OPS.rms_norm_quant), result.count(OPS.quantize)) == (1, 0)


def test_equal_quantizations_merge_without_a_norm_and_outputs_do_not_alias():
    result = rewrite(lambda x: (per_token(x), per_token(x.view(1, 7, WIDTH)), static(x)), activations(7, WIDTH))
    assert result.count(OPS.quantize) == 2
    assert "comes from outside the graph" in result.missed


def test_different_scales_are_not_merged():
    norm, other = make_norm(), torch.tensor([0.05])
    result = rewrite(lambda x: (static(y := norm(x)), static(y, other), static(y, other)), activations(7, WIDTH))
    assert result.fused == ["RMSNorm + static FP8, once for 2 readers"]
    assert (result.count(OPS.quantize), result.count(torch.ops.aten.rsqrt)) == (1, 0)
    assert "fused with another epilogue" in result.missed


@pytest.mark.parametrize("dynamic", [False, True])
def test_views_between_the_stages_and_other_readers(dynamic):
    norm = make_norm()

    def function(x, residual):
        total = x + residual
        early = total * 2
        y = norm(total.view(-1, WIDTH))
        return early, y.sum(-1), per_token(y.view(x.shape[1], -1, WIDTH).float()), y, total

    result = rewrite(function, *two_inputs(3, 5), dynamic=dynamic)
    assert result.fused == ["add + RMSNorm + per-token FP8"]
    assert result.count(torch.ops.aten.rsqrt) == 0
    if dynamic:
        assert_like_eager(result.function, function, *two_inputs(4, 9))
        assert len(result.graphs) == 1


def test_a_chain_of_layers_fuses_every_add():
    norms = [make_norm() for _ in range(3)]
    linears = [quant_linear(WIDTH, WIDTH) for _ in range(3)]

    def function(x, branch):
        for norm, linear in zip(norms, linears, strict=True):
            x = x + branch
            branch = linear(norm(x))
        return x, branch

    result = rewrite(function, *two_inputs())
    assert (result.count(OPS.add_rms_norm_quant), result.count(torch.ops.aten.add)) == (3, 0)


def test_two_norms_of_one_sum_add_once():
    first, second = make_norm(), make_norm()
    result = rewrite(lambda x, r: (static(first(total := x + r)), static(second(total)), total), *two_inputs())
    assert result.fused == ["add + RMSNorm + static FP8", "RMSNorm + static FP8"]
    assert result.count(torch.ops.aten.add) == 0


@pytest.mark.parametrize(
    "add",
    [
        lambda x, r: x + r[0],
        lambda x, r: torch.add(x, r, alpha=2),
        lambda x, r: x + 1,
        lambda x, r: x + (r > 0),
        lambda x, r: x.t().contiguous().t() + r.t().contiguous().t(),
    ],
    ids=["broadcast", "alpha", "constant", "bool", "column-major"],
)
def test_other_adds_stay_outside(add):
    norm = make_norm()
    result = rewrite(lambda x, r: (static(norm(total := add(x, r))), total), *two_inputs())
    assert result.fused == ["RMSNorm + static FP8"]


def test_a_scale_that_is_cast_late_is_still_in_time():
    norm = make_norm()

    def function(x, residual, scale):
        early = (total := x + residual) * 2
        return early, static(norm(total), scale.float() * 2)

    assert rewrite(function, *two_inputs(), SCALE.bfloat16()).fused == ["add + RMSNorm + static FP8"]


def test_a_scale_from_the_sum_leaves_only_the_add_outside():
    norm = make_norm()

    def function(x, residual):
        total = x + residual
        return static(norm(total), total.float().abs().max() / 448)

    assert rewrite(function, *two_inputs()).fused == ["RMSNorm + static FP8"]


def test_inputs_written_in_place_get_eager_values():
    norm = make_norm()

    def function(x, residual):
        residual = residual.add_(x)
        return per_token(norm(residual))

    x, residual = two_inputs()
    result = rewrite(lambda x, r: function(x, r.clone()), x, residual)
    written = residual.clone()
    with torch.no_grad():
        torch.compile(function, backend="torchweld")(x, written)
    assert result.report.counts == {"norm_quant": 1}
    assert torch.equal(written, x + residual)


def test_disable_leaves_the_fusion_out():
    fusion = FusionPass(disable=["norm_quant"])
    norm = make_norm(nn.RMSNorm)
    result = rewrite(lambda x: static(norm(x)), activations(7, WIDTH), passes=[fusion])
    assert (fusion.matched_count, result.count(OPS.rms_norm), result.count(OPS.quantize)) == (0, 1, 1)
    assert result.missed == "norm_quant is disabled"


def test_an_unknown_fusion_name_lists_the_known_ones():
    with pytest.raises(ValueError, match=r"unknown fusion 'norm_qaunt'.*norm_quant, act_quant"):
        FusionPass(disable=["norm_qaunt"])


@pytest.mark.sweep
@pytest.mark.parametrize("kind", [nn.RMSNorm, LlamaRMSNorm])
@pytest.mark.parametrize("dynamic", [None, True])
def test_each_eps_is_a_constant_even_when_dynamo_would_make_it_an_input(kind, dynamic):
    def function(norm, x):
        return per_token(norm(x))

    x = activations(7, WIDTH)
    result = rewrite(function, make_norm(kind, 1e-5), x, dynamic=dynamic)
    for eps in (0.5, 2.0):
        assert_like_eager(result.function, function, make_norm(kind, eps), x)
        assert result.count(OPS.rms_norm_quant) == 1


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_scaled_branch_is_part_of_the_add(dynamic):
    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.multiplier = make_norm(), 0.22

        def forward(self, x, residual):
            total = residual + x * self.multiplier
            return per_token(self.norm(total)), total

    result = rewrite(Block(), *two_inputs(), dynamic=dynamic)
    assert result.fused == ["scaled add + RMSNorm + per-token FP8"]
    assert result.count(torch.ops.aten.mul) == 0


def test_a_dynamic_scale_for_the_whole_tensor_fuses():
    norm = make_norm()
    assert rewrite(lambda x: ops.scaled_fp8_quant(norm(x)), activations(7, WIDTH)).fused == ["RMSNorm + per-tensor FP8"]


def test_a_varying_float_stays_an_input():
    norm = make_norm()

    def function(x, gain):
        return static(norm(x * gain / math.sqrt(x.shape[0]))), x * gain

    result = rewrite(function, activations(4, WIDTH, dtype=torch.float32), 0.5, dynamic=True)
    assert_like_eager(result.function, function, activations(16, WIDTH, dtype=torch.float32), 2.0)
    assert (len(result.graphs), result.report.counts) == (1, {"norm_quant": 1})
