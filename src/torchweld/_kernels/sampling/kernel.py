"""Sampling with no sort: one kernel finds each block's largest logit, and a second chooses each row's token."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from torchweld._reference import sampling as reference

BLOCK = tl.constexpr(8192)
_INF = tl.constexpr(float("inf"))
_LOG2_E = tl.constexpr(1.4426950408889634)
_NO_TOKEN = tl.constexpr(reference.NO_TOKEN)
_GREEDY_BELOW = tl.constexpr(reference.GREEDY_BELOW)
_SETTINGS = tl.constexpr(len(reference.SETTINGS))


@triton.jit
def _load(row: tl.tuple, block: tl.tensor) -> tl.tensor:
    """`row` is a pointer and a width."""
    columns = block * BLOCK + tl.arange(0, BLOCK)
    return tl.load(row[0] + columns, columns < row[1], -_INF).to(tl.float32)


@triton.jit
def _first(is_true: tl.tensor) -> tl.tensor:
    return tl.min(tl.where(is_true, tl.arange(0, is_true.shape[0]), is_true.shape[0]))


@triton.jit
def _weights(x: tl.tensor, softmax: tl.tuple) -> tl.tensor:
    """Probabilities as shares of the likeliest token's."""
    best, scale = softmax
    return tl.exp2((x - best) * scale)


@triton.jit
def _kept_weights(x: tl.tensor, softmax: tl.tuple, least: tl.tensor, min_p: tl.tensor) -> tl.tensor:
    weights = _weights(x, softmax)
    return tl.where((x >= least) & (weights >= min_p), weights, 0.0)


@triton.jit
def _block_weights(
    row: tl.tuple, softmax: tl.tuple, least: tl.tensor, min_p: tl.tensor, BLOCKS: tl.constexpr
) -> tl.tensor:
    sums = tl.zeros([BLOCKS], tl.float32)
    for block in range(tl.cdiv(row[1], BLOCK)):
        total = tl.sum(_kept_weights(_load(row, block), softmax, least, min_p))
        sums = tl.where(tl.arange(0, BLOCKS) == block, total, sums)
    return sums


@triton.jit
def _value(key: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Keys are a float's bits as sign and magnitude, so they order as floats do. NaN's keys give infinities."""
    INFINITY: tl.constexpr = (1 << DTYPE.primitive_bitwidth - 1) - (1 << DTYPE.fp_mantissa_width)
    bits = tl.minimum(tl.abs(key), INFINITY).to(tl.int32 if DTYPE.primitive_bitwidth == 32 else tl.int16)
    magnitude = bits.to(DTYPE, bitcast=True).to(tl.float32)
    return tl.where(key < 0, -magnitude, magnitude)


@triton.jit
def _threshold(row: tl.tuple, softmax: "tl.tuple | None", goal: tl.tensor) -> tl.tensor:
    """The largest logit such that those at or above it weigh `goal` or more. With no `softmax`, each weighs 1.

    Each pass over the row tries three values, and so settles two bits of the answer's key.
    """
    DTYPE: tl.constexpr = row[0].dtype.element_ty
    BITS: tl.constexpr = DTYPE.primitive_bitwidth
    key, step = tl.full([], -(1 << BITS - 1), tl.int64), tl.full([], 1 << BITS - 2, tl.int64)
    for _ in range(BITS // 2):
        low, middle, high = _value(key + step, DTYPE), _value(key + 2 * step, DTYPE), _value(key + 3 * step, DTYPE)
        from_low = tl.zeros([BLOCK], tl.float32)
        from_middle, from_high = from_low, from_low
        for block in range(tl.cdiv(row[1], BLOCK)):
            x = _load(row, block)
            weights = 1.0 if softmax is None else _weights(x, softmax)
            from_low = tl.where(x >= low, from_low + weights, from_low)
            from_middle = tl.where(x >= middle, from_middle + weights, from_middle)
            from_high = tl.where(x >= high, from_high + weights, from_high)
        key += tl.where(tl.sum(from_low) >= goal, step, 0)
        key += tl.where(tl.sum(from_middle) >= goal, step, 0)
        key += tl.where(tl.sum(from_high) >= goal, step, 0)
        step >>= 2
    return _value(key, DTYPE)


@triton.jit
def _invert(weights: tl.tensor, uniform: tl.tensor) -> tl.tuple:
    """The index whose share of [0, 1) holds `uniform`, and how far into that share it lies.

    In fp64, where a small weight after a large sum keeps its share. No rounding can choose a weight of zero.
    """
    indices, wide = tl.arange(0, weights.shape[0]), weights.to(tl.float64)
    ends, point = tl.cumsum(wide, 0), uniform * tl.sum(wide)
    index = tl.minimum(_first((ends > point) & (weights > 0)), tl.max(tl.where(weights > 0, indices, 0)))
    end, weight = tl.sum(tl.where(indices == index, ends, 0.0)), tl.sum(tl.where(indices == index, wide, 0.0))
    return index, 1 - (end - point) / weight


@triton.jit
def _draw(row: tl.tuple, best: tl.tensor, settings: tl.tensor, BLOCKS: tl.constexpr) -> tl.tensor:
    temperature, top_k = tl.load(settings).to(tl.float32), tl.load(settings + 1).to(tl.float32)
    top_p, min_p = tl.load(settings + 2).to(tl.float32), tl.load(settings + 3).to(tl.float32)
    softmax = (best, _LOG2_E / tl.minimum(temperature, 1e30))  # a scale of zero would turn -inf into NaN
    least = tl.full([], -_INF, tl.float32)
    if (top_k > 0) & (top_k < row[1]):
        least = _threshold(row, None, top_k)
    if top_p < 1:
        # The likeliest token weighs 1, so every goal up to that means the same, also one that has rounded to zero.
        goal = tl.maximum(top_p * tl.sum(_block_weights(row, softmax, least, min_p, BLOCKS)), 0.5)
        least = tl.maximum(least, _threshold(row, softmax, goal))
    block, uniform = _invert(_block_weights(row, softmax, least, min_p, BLOCKS), tl.load(settings + 4))
    column, _ = _invert(_kept_weights(_load(row, block), softmax, least, min_p), uniform)
    return block * BLOCK + column


@triton.jit(repr=lambda kernel: kernel.constants["NAME"])
def maxima_kernel(
    logits: tl.tensor,
    maxima: tl.tensor,
    stride: tl.int32,
    width: tl.int32,
    BLOCKS: tl.constexpr,
    NAME: tl.constexpr,
    SOURCE_DIGEST: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """NaN counts as +inf, which a maximum cannot drop."""
    index, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    if DEPENDENT_LAUNCH:
        gdc_wait()
        gdc_launch_dependents()
    x = _load((logits + index * stride, width), block)
    tl.store(maxima + index * BLOCKS + block, tl.max(tl.where(x == x, x, _INF)))


@triton.jit(repr=lambda kernel: kernel.constants["NAME"])
def sample_kernel(
    logits: tl.tensor,
    maxima: tl.tensor,
    tokens: tl.tensor,
    chosen: tl.tensor,
    settings: "tl.tensor | None",
    stride: tl.int32,
    width: tl.int32,
    BLOCKS: tl.constexpr,  # of a row, rounded up to a power of two
    NAME: tl.constexpr,
    SOURCE_DIGEST: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    index, blocks = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCKS)
    row = (logits + index * stride, width)
    if DEPENDENT_LAUNCH:
        gdc_wait()
    block_maxima = tl.load(maxima + index * BLOCKS + blocks, blocks * BLOCK < width, -_INF)
    best = tl.max(block_maxima)
    block, is_finite = _first(block_maxima == best), tl.abs(best) < _INF
    token = tl.where(is_finite, block * BLOCK + _first(_load(row, block) == best), _NO_TOKEN)
    if settings is not None:
        settings += index * _SETTINGS
        if is_finite & (tl.load(settings) >= _GREEDY_BELOW) & (tl.load(settings + 1) != 1):
            token = _draw(row, best, settings, BLOCKS)
    tl.store(tokens + index, token)
    tl.store(chosen + index, tl.maximum(token, 0))
