"""Graphs that come close to a rotation, a cache write or a chain, and must still give what eager code gives."""

import pytest
import torch
import torch.nn.functional as F
from support.cases import activations
from support.checks import assert_same_bits
from support.graphs import rewrite
from support.rotations import rotate_half

from torchweld import ops
from torchweld._compiler.backend import entry
from torchweld._reference.formulas import evaluate

BATCH, TOKENS, HEADS, SIZE, SLOTS = 2, 3, 4, 16, 8
HALF = SIZE // 2


def rotate_both(rotate):
    heads, angles = torch.randn(2, BATCH, TOKENS, HEADS, SIZE), torch.randn(2, TOKENS, 1, SIZE)
    return rewrite(lambda qk, angles: [rotate(x, *angles) for x in qk], heads, angles, passes=entry.pipeline(()))


def test_a_norm_of_each_half_is_no_norm_of_the_head():
    def rotate(x, cos, sin):
        return rotate_half(F.rms_norm(x.unflatten(-1, (2, HALF)), [HALF]).flatten(3), cos, sin)

    assert rotate_both(rotate).fused == ["RoPE"]


def test_a_scatter_that_rounds_the_partners_is_no_rotation():
    def rotate(x, cos, sin):
        partners = torch.zeros_like(x, dtype=torch.bfloat16).slice_scatter(-x[..., HALF:], -1, 0, HALF)
        return x * cos + partners.slice_scatter(x[..., :HALF], -1, HALF) * sin

    assert rotate_both(rotate).fused == []


def cached(arrange):
    def function(qkv, angles, keys, values, slots):
        q, k = (rotate_half(x, *angles) for x in qkv[:2])
        keys[:, slots], values[:, slots] = arrange(k), arrange(qkv[2])
        return q, keys * 2, values * 2

    return function


def cache_inputs(rows, slots):
    """The batch and the tokens vary."""
    qkv, angles = torch.randn(3, BATCH, TOKENS, HEADS, SIZE), torch.randn(2, TOKENS, 1, SIZE)
    keys, values, slots = *(torch.zeros(rows, SLOTS, HEADS, SIZE) for _ in "kv"), torch.arange(slots)
    for tensor, axes in (qkv, [1, 2]), (angles, [1]), (slots, [0]):
        torch._dynamo.mark_dynamic(tensor, axes)
    return qkv, angles, keys, values, slots


def test_a_reshape_among_varying_sizes_is_not_skipped():
    function = cached(lambda x: x.reshape(x.shape[1], x.shape[0], HEADS, SIZE))
    assert rewrite(function, *cache_inputs(TOKENS, BATCH), passes=entry.pipeline(())).fused == []


def test_a_write_by_index_needs_a_sequence_for_each_row_of_the_cache():
    function = cached(lambda x: x)
    result = rewrite(function, *cache_inputs(BATCH, TOKENS), passes=entry.pipeline(()))
    assert result.fused == ["RoPE + cache write"]
    with pytest.raises(RuntimeError, match="shape mismatch"):
        function(*cache_inputs(BATCH + 1, TOKENS))
    with pytest.raises(ValueError, match="key_cache must have shape"), torch.no_grad():
        result.function(*cache_inputs(BATCH + 1, TOKENS))


def rewrite_chain(chain, x):
    def function(x):
        return (value := chain(x)), ops.quantize(value, ops.Quant())

    @torch.no_grad()
    def check(compiled, eager, x):
        assert_same_bits(compiled(x)[0], eager(x)[0])

    return rewrite(function, x, check=check)


@pytest.mark.parametrize(
    "chain",
    [
        lambda x: torch.where(x > 0, x, -0.0),
        lambda x: x.abs() / -0.0,
        lambda x: torch.maximum(x, torch.full_like(x, torch.nan)),
    ],
    ids=["a negative zero", "a division by it", "a bound that is NaN"],
)
def test_a_constant_that_a_kernel_would_read_otherwise_stays_outside(chain):
    assert rewrite_chain(chain, activations(4, 64, dtype=torch.float32)).fused == []


def test_a_tensor_of_integers_is_rounded_before_it_multiplies():
    rewrite_chain(lambda x: x.relu() * torch.full(x.shape, 257), activations(4, 64, dtype=torch.bfloat16))


def test_a_difference_of_constants_is_an_input():
    result = rewrite_chain(lambda x: x.relu() * (1 - torch.full_like(x, 0.25)).exp(), activations(4, 64))
    assert (result.report.counts, result.missed) == ({"act_quant": 1}, "")


def test_a_choice_between_numbers_ignores_the_default_dtype():
    x, default = torch.tensor([-1.0, 1.0]), torch.get_default_dtype()
    expected = torch.tensor([0.3, 0.1])
    torch.set_default_dtype(torch.bfloat16)
    try:
        assert_same_bits(evaluate("gt x 0.0; where v0 0.1 0.3", x), expected)
    finally:
        torch.set_default_dtype(default)
