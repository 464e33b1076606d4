"""An online softmax of a tile of queries over a range of slots.

Its state is (the largest score, the sum of weights, the weighted sums of values), with scores in units of log 2.
"""

import triton
import triton.language as tl

from torchweld._kernels.attention.visibility import HIDDEN, hide, slots_to_read
from torchweld._kernels.common.heads import row_of
from torchweld._kernels.common.operands import magnitude_bits
from torchweld._kernels.common.steps import LOG2_E

# Shared memory transposes nothing narrower than 16 bits. So FP8 values travel in pairs of columns, and part here.
_WIDEN_PAIRS = tl.constexpr("""{
    .reg .b32 sorted;
    .reg .b16 even, odd;
    prmt.b32 sorted, $2, 0, 0x3120;
    mov.b32 {even, odd}, sorted;
    cvt.rn.f16x2.e4m3x2 $0, even;
    cvt.rn.f16x2.e4m3x2 $1, odd;
}""")


@triton.jit
def read_queries(operands: tl.tuple, queries: tl.tuple, shape: tl.tuple) -> tl.tuple:
    """The queries as the tensor cores take them, their rotary part if any, and what turns products into scores."""
    columns = tl.arange(0, shape.block)[None, :]
    rows = row_of(operands.q, queries.batch, queries.head, queries.index)[:, None]
    tile = tl.load(rows + columns, queries.exists[:, None] & (columns < shape.head_size), 0.0)
    rotary = tile
    if shape.rotary_size:
        columns = tl.arange(0, shape.rotary_block)[None, :]
        rotary = tl.load(rows + shape.head_size + columns, queries.exists[:, None] & (columns < shape.rotary_size), 0.0)
    factor = operands.scale if operands.key_scale is None else operands.scale * tl.load(operands.key_scale)
    if tile.dtype != shape.dot_dtype:
        # FP8 widens fastest to fp16. A power of two brings each query into that range, exactly.
        largest = tl.max(magnitude_bits(tile.to(tl.float32)), 1, keep_dims=True)
        if shape.rotary_size:
            largest = tl.maximum(largest, tl.max(magnitude_bits(rotary.to(tl.float32)), 1, keep_dims=True))
        exponent = tl.maximum(largest >> 23, 64) - 14
        power = ((254 - exponent) << 23).to(tl.float32, bitcast=True)
        tile = (tile.to(tl.float32) * power).to(shape.dot_dtype)
        rotary = (rotary.to(tl.float32) * power).to(shape.dot_dtype)
        factor *= (exponent << 23).to(tl.float32, bitcast=True)
    return tile, rotary, factor * (LOG2_E if operands.softcap is None else 1.0 / operands.softcap)


@triton.jit
def _pages_of(queries: tl.tuple, start: tl.tensor, end: tl.tensor, shape: tl.tuple) -> tl.tensor:
    """The page of each slot of a step."""
    table, stride = queries.block_table
    slots = start + tl.arange(0, shape.step)
    return tl.load(table + slots // shape.page_size * stride, slots < end, 0)


@triton.jit
def _read_slots(
    heads: tl.tuple,
    queries: tl.tuple,
    start: tl.tensor,
    pages: tl.tensor,  # None for a dense cache
    inside: "tl.tensor | None",
    shape: tl.tuple,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    columns = tl.arange(0, BLOCK)[None, :]
    exists = columns < SIZE
    if shape.page_size:
        within = (
            queries.key_head * heads.head_stride + (start + tl.arange(0, shape.step)) % shape.page_size * heads.stride
        )
        pointers = heads.pointer + (pages.to(tl.int64) * heads.batch_stride + within)[:, None] + columns
    else:
        offsets = tl.arange(0, shape.step)[:, None] * heads.stride + columns
        pointers = row_of(heads, queries.batch, queries.key_head, start) + offsets
    return tl.load(pointers, exists if inside is None else exists & inside[:, None], 0.0)


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """Near zero the closed form cancels, and the cap would magnify what is lost."""
    square = x * x
    series = x * tl.fma(tl.fma(square, 2 / 15, -1 / 3), square, 1.0)
    return tl.where(square < 1 / 64, series, 1.0 - 2.0 / (tl.exp2(x * (2 * LOG2_E)) + 1.0))


@triton.jit
def nothing_seen(shape: tl.tuple) -> tl.tuple:
    total = tl.zeros([shape.rows, shape.step if shape.few_rows else 1], tl.float32)
    zeros = tl.zeros([shape.rows, shape.block // 2 if shape.paired else shape.block], tl.float32)
    return tl.full([shape.rows], HIDDEN, tl.float32), total, (zeros, zeros) if shape.paired else (zeros,)


@triton.jit
def sweep(
    state: tl.tuple,
    scaled_queries: tl.tuple,
    span: tl.tuple,
    operands: tl.tuple,
    queries: tl.tuple,
    ranges: tl.tuple,
    shape: tl.tuple,
    ALL_SEEN: tl.constexpr,
) -> tl.tuple:
    """`span` is (begin, end, where a gap begins, the gap's length in whole steps)."""
    largest, total, sums = state
    tile, rotary, factor = scaled_queries
    SIZE: tl.constexpr = shape.head_size
    BLOCK: tl.constexpr = shape.block
    if shape.rotary_size and operands.key_scale is not None:
        latent_gain = tl.load(operands.value_scale) / tl.load(operands.key_scale)
    begin, end, gap_begin, gap = span
    for swept in range(begin, end - gap, shape.step):
        start = swept + tl.where(swept >= gap_begin, gap, 0)
        inside = None if ALL_SEEN else slots_to_read(start, end, ranges, shape)
        pages = _pages_of(queries, start, end, shape) if shape.page_size else None
        if shape.rotary_size:
            latents = _read_slots(operands.v, queries, start, pages, inside, shape, SIZE, BLOCK).to(shape.dot_dtype)
            keys = _read_slots(operands.k, queries, start, pages, inside, shape, shape.rotary_size, shape.rotary_block)
            scores = tl.dot(tile, latents.T, input_precision=shape.precision)
            scores = scores if operands.key_scale is None else scores * latent_gain
            scores = tl.dot(rotary, keys.to(shape.dot_dtype).T, scores, input_precision=shape.precision)
        else:
            keys = _read_slots(operands.k, queries, start, pages, inside, shape, SIZE, BLOCK).to(shape.dot_dtype)
            scores = tl.dot(tile, keys.T, input_precision=shape.precision)
        if ALL_SEEN and shape.keeps_order:  # scaled only in the subtraction below, which costs nothing
            raised, pending = tl.maximum(largest, tl.max(scores, 1) * factor), factor
        else:
            scores *= factor
            if operands.softcap is not None:
                scores = _tanh(scores) * (operands.softcap * LOG2_E)
            if not ALL_SEEN:
                scores = hide(scores, start, inside, operands, queries, ranges, shape)
            raised, pending = tl.maximum(largest, tl.max(scores, 1)), 1.0
        shift = tl.where(raised == HIDDEN, 0.0, raised)
        weights, fading = tl.exp2(tl.fma(scores, pending, -shift[:, None])), tl.exp2(largest - shift)[:, None]
        largest = raised
        # With few rows the warps share a row's slots, so they add up their weights only once, at the end.
        total = tl.fma(total, fading, weights if shape.few_rows else tl.sum(weights, 1, keep_dims=True))
        weights = weights.to(shape.dot_dtype)
        if shape.paired:
            pairs = _read_slots(operands.v, queries, start, pages, inside, shape, SIZE // 2, BLOCK // 2)
            even, odd = tl.inline_asm_elementwise(_WIDEN_PAIRS, "=r,=r,r", [pairs], (tl.float16, tl.float16), True, 2)
            sums = (tl.dot(weights, even, sums[0] * fading), tl.dot(weights, odd, sums[1] * fading))
        elif shape.rotary_size:
            sums = (tl.dot(weights, latents, sums[0] * fading, input_precision=shape.precision),)
        else:
            values = _read_slots(operands.v, queries, start, pages, inside, shape, SIZE, BLOCK).to(shape.dot_dtype)
            sums = (tl.dot(weights, values, sums[0] * fading, input_precision=shape.precision),)
    return largest, total, sums


@triton.jit
def outcome(state: tl.tuple, shape: tl.tuple) -> tl.tuple:
    """The state as [rows], [rows] and [rows, block]."""
    largest, total, sums = state
    return largest, tl.sum(total, 1), tl.interleave(sums[0], sums[1]) if shape.paired else sums[0]


@triton.jit
def read_sinks(operands: tl.tuple, queries: tl.tuple) -> tl.tensor:
    """As scores. Only the first split has them, so that they count once."""
    counts = queries.exists & (tl.program_id(1) == 0)
    return tl.load(operands.sinks + queries.head, counts, HIDDEN).to(tl.float32) * LOG2_E


@triton.jit
def with_sinks(found: tl.tuple, sinks: tl.tensor) -> tl.tuple:
    """They join an outcome. As a first state, a large one would make 16-bit weights underflow."""
    largest, total, weighted = found
    raised = tl.maximum(largest, sinks)
    shift = tl.where(raised == HIDDEN, 0.0, raised)
    fading = tl.exp2(largest - shift)
    return raised, tl.fma(total, fading, tl.exp2(sinks - shift)), weighted * fading[:, None]


@triton.jit
def normalized(weighted: tl.tensor, total: tl.tensor) -> tl.tensor:
    """A query that saw nothing gives zeros."""
    return weighted * (1.0 / tl.where(total == 0, 1.0, total))
