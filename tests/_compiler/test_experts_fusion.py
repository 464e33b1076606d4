"""Routers, and the activation between a layer's experts ops, fused from the graph. On a CPU the ops are references."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import architectures
from support.checks import relative_error
from support.graphs import OPS, rewrite
from support.interpreter import kernels_on_the_cpu
from support.mixtures import mixture
from torch.utils._pytree import tree_leaves

from torchweld import quantize_
from torchweld._compiler.backend.entry import pipeline
from torchweld._hf.experts.layer import QuantExperts
from torchweld._ops import experts
from torchweld._ops.experts import Routing

GROUPED = {"n_routed_experts": 12, "n_group": 3, "topk_group": 2, "num_experts_per_tok": 3}
BLOCKS = {
    "mixtral": ({}, "fp8", "softmax + top 2 + renormalizing", "gated SiLU + per-token FP8"),
    "qwen3_moe": ({}, "fp8-block", "softmax + top 2", "gated SiLU + group-128 FP8"),
    "glm4_moe": (GROUPED, "int4", "sigmoid + bias + 2 of 3 groups + top 3 + renormalizing", "gated SiLU"),
    "gpt_oss": ({}, "int8-weights", "top 2 + softmax", "gated SiLU"),
}


@torch.no_grad()
def close_to_eager(compiled, eager, *args):
    """Decomposed, softmax and SiLU round otherwise in fp32, and an unsorted top-k may order a sum otherwise."""
    for actual, expected in zip(tree_leaves(compiled(*args)), tree_leaves(eager(*args)), strict=True):
        assert relative_error(actual, expected) < (1e-6 if actual.dtype == torch.float32 else 1e-3)


def fused(function, *args, disabled=(), check=close_to_eager):
    return rewrite(function, *args, passes=pipeline(disabled), check=check)


@pytest.mark.sweep(dtype=[torch.bfloat16])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("kind", BLOCKS)
def test_a_block_is_a_router_a_sort_and_two_experts_ops(kind, dtype):
    config, quant, router, activation = BLOCKS[kind]
    block, x = quantize_(mixture(kind, **config).to(dtype), quant).model.layers[0].mlp, torch.randn(1, 9, 128).to(dtype)
    block.experts.limit = 0.5  # gpt-oss's, so that it clamps some
    if kind == "glm4_moe":
        block.gate.e_score_correction_bias.normal_(std=0.1)
    if (kind, dtype) == ("gpt_oss", torch.float32):  # with no rounding between them, the clamp joins the function
        activation = "chain of min, mul, sigmoid"
    result = fused(block, x)
    assert {router, f"experts + {activation}"} <= set(result.fused)
    assert [result.count(op) for op in (OPS.router, OPS.experts_sort, OPS.experts, torch.ops.aten.topk)] == [1, 1, 2, 0]


@pytest.mark.full
@pytest.mark.parametrize(
    "kind", ["afmoe", "deepseek_v2", "ernie4_5_moe", "granitemoe", "jamba", "minimax_m2", "nemotron_h", "qwen2_moe"]
)
def test_other_families(kind):
    model = quantize_(architectures.tiny(kind), "int8-weights")
    name = next(name for name, each in model.named_modules() if isinstance(each, QuantExperts))
    block = model.get_submodule(name.rpartition(".")[0])
    result = fused(block, torch.randn(1, 9, 64))
    assert result.count(OPS.router) == 1
    assert any(each.startswith("experts + ") for each in result.fused)


def routed(router):
    """Expert n gives the unit vector n, so a token's result is its weight for each expert."""

    def function(logits):
        weights, chosen, *others = router(logits)
        stack = torch.eye(logits.shape[1], dtype=logits.dtype)[..., None], None, None, None, None
        x = logits.new_ones(len(logits), 1)
        return *experts.multiply(x, None, Routing(chosen, None, weights), [stack], logits.dtype), *others

    return function


def weights_on_both_paths(router, logits):
    result = fused(routed(router), logits, check=lambda compiled, _, x: compiled(x))
    assert result.count(OPS.router) == 1
    with kernels_on_the_cpu():
        (by_kernels,) = result.function(logits)
    return result.function(logits)[0], by_kernels


@pytest.mark.parametrize("rows", [1, pytest.param(257, marks=pytest.mark.full)])
def test_ties_go_to_the_lower_index(rows):
    for weights in weights_on_both_paths(lambda logits: logits.softmax(1).topk(2), torch.zeros(rows, 8)):
        assert weights.tolist() == [[0.125] * 2 + [0] * 6] * rows


def glm_router(bias, **config):
    """Its logits are its input."""
    count = len(bias)
    router = mixture("glm4_moe", n_routed_experts=count, routed_scaling_factor=1.0, **config).model.layers[0].mlp.gate
    router.weight.copy_(torch.eye(count, 128)), router.e_score_correction_bias.copy_(torch.tensor(bias))
    return lambda logits: router(F.pad(logits, (0, 128 - count)))[1:]


def test_a_bias_does_not_swallow_the_weights():
    router = glm_router([12.0, 0, 12, 0])
    for weights in weights_on_both_paths(router, torch.tensor([[-17.0, 0, -18, 0]])):
        assert weights[0].tolist() == pytest.approx([0.731, 0, 0.269, 0], abs=1e-3)


def grouped_router(fill):
    def router(logits):
        ranked = (scores := logits.sigmoid()) + torch.tensor([-0.6, -0.7, -1.0, -1.1])
        of_groups = ranked.view(-1, 2, 2).amax(2)
        mask = torch.zeros_like(of_groups).scatter(1, of_groups.topk(1).indices, 1)
        chosen = ranked.masked_fill(~mask[..., None].expand(-1, 2, 2).reshape(-1, 4).bool(), fill).topk(2).indices
        return scores.gather(1, chosen), chosen

    return router


@pytest.mark.parametrize(
    ("router", "expected"),
    [
        (lambda: glm_router([-0.6, -0.7, -1.0, -1.1], n_group=2, topk_group=1), [0.5, 0.5, 0, 0]),
        (lambda: grouped_router(0.0), [0, 0, 0.5, 0.5]),  # the mask beats every score
        pytest.param(lambda: grouped_router(-math.inf), [0.5, 0.5, 0, 0], marks=pytest.mark.full),
    ],
)
def test_masked_groups_choose_as_the_code_does(router, expected):
    router, logits = router(), torch.zeros(1, 4)
    for weights in (*routed(router)(logits), *weights_on_both_paths(router, logits)):
        assert weights.tolist() == [expected]


def _gathered(scores, ranked):
    return scores.gather(1, chosen := ranked.topk(2).indices), chosen


def _also_returned(logits):
    values, chosen = logits.topk(2)
    return values.softmax(1), chosen, values


def _masked(logits):
    return _gathered(logits, logits.masked_fill(logits > 1, -9))


@pytest.mark.parametrize(
    ("router", "reason"),
    [
        (lambda logits: logits.topk(2, largest=False), "not a top-k's scores"),
        (lambda logits: ((top := logits.topk(2)).values.softmax(0), top.indices), "not a top-k's scores"),
        (lambda logits: _gathered(logits, logits + logits.flip(0)), "something other than their scores plus a bias"),
        (lambda logits: _gathered(logits, logits.add(torch.arange(6.0), alpha=2)), "something other than their scores"),
        (_also_returned, "other code reads the router's weights"),
        (_masked, "its mask is not that of the best groups"),
    ],
)
def test_a_router_that_is_not_proved_stays_with_a_remark(router, reason):
    result = fused(routed(router), torch.randn(6, 6))
    assert (result.count(OPS.router), reason in result.missed) == (0, True)


def test_an_unknown_score_stays_in_the_graph_before_the_router():
    result = fused(routed(lambda logits: logits.softmax(0).topk(2)), torch.randn(6, 6))
    assert "top 2" in result.fused


@pytest.mark.parametrize(
    ("activation", "reason"),
    [
        (lambda gate, up: (gate.tanh() * up,), None),
        (lambda gate, up: (F.silu(gate) * up.flip(0),), "not a known function"),
        (lambda gate, up: (F.silu(gate) * up, gate), "other code reads the same product"),
        (lambda gate, up: (F.gelu(up) * (gate + 1).clamp(max=0.5),), None),
    ],
)
def test_an_activation_fuses_only_if_it_is_known_and_private(activation, reason):
    gate, up, down = ((each, None, None, None, None) for each in torch.randn(3, 4, 8, 8) / 3)

    def function(x, chosen, weights):
        value, *others = activation(*experts.multiply(x, None, Routing(chosen, None), [gate, up], x.dtype))
        return experts.multiply(value, None, Routing(chosen, None, weights, True), [down], x.dtype), others

    result = fused(function, torch.randn(5, 8), torch.randint(4, (5, 2)), torch.rand(5, 2))
    assert result.report.counts.get("matmul_act", 0) == (reason is None)
    assert reason is None or reason in result.missed


@pytest.mark.parametrize("name", ["router", "matmul_act"])
def test_each_can_be_disabled(name):
    block = quantize_(mixture(), "int4").model.layers[0].mlp
    result = fused(block, torch.randn(1, 3, 128), disabled=[name])
    assert {"router", "matmul_act"} - result.report.counts.keys() == {name}
