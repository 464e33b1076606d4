"""Gated DeltaNet over the chunks of prompts, a tile of tokens at a time.

Let S be the state before a tile, d[i] the decay from its start through token i, and D[i, j] = d[i] / d[j]. The
corrections U that the tile's tokens write, its outputs and the next state are

    U = inverse(I + beta * below the diagonal(D * K K')) (beta * (V - d * K S))
    O = d * Q S + up to the diagonal(D * Q K') U
    S = d[last] * S + K' (D[last] * U)

The two square matrices do not depend on S, so all tiles make theirs at once. Only the scan goes from tile to tile.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from torchweld._kernels.recurrent.layer import (
    NO_SLOT,
    TILE,
    activated,
    gated_norm,
    gates,
    read_span,
    ring_row,
    state_of,
    unit_length,
)

_DOUBLINGS = tl.constexpr(TILE.value.bit_length() - 1)


@triton.jit
def _span_after_wait(layer: tl.tuple, index: tl.tensor, DEPENDENT_LAUNCH: tl.constexpr) -> tl.tuple:
    span = read_span(layer, index)
    if DEPENDENT_LAUNCH:
        gdc_wait()
        gdc_launch_dependents()
    return span


@triton.jit
def _convolve_head(
    layer: tl.tuple,
    mixed: tl.tensor,
    span: tl.tuple,
    start: tl.tensor,
    shape: tl.tuple,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    IS_VALUE: tl.constexpr,
) -> None:
    rows, columns = tl.arange(0, TILE)[:, None], tl.arange(0, BLOCK)[None, :]
    channels, is_column = start + columns, columns < SIZE
    inputs, inside = layer.qkv.pointer + span.first * layer.qkv.stride + channels, is_column & (rows < span.tokens)
    total = tl.zeros([TILE, BLOCK], tl.float32)
    for tap in tl.static_range(shape.taps):
        sources = rows + (tap + 1 - shape.taps)
        is_new, positions = sources + span.before >= 0, span.position + sources
        value = tl.load(inputs + sources * layer.qkv.stride, inside & is_new, 0.0)
        if tap < shape.taps - 1:
            value = tl.load(
                ring_row(layer, span, positions, shape) + channels, inside & ~is_new & (positions >= 0), value
            )
        weight = tl.load(layer.conv_weight + channels * shape.taps + tap, is_column, 0.0)
        total = tl.fma(value.to(tl.float32), weight.to(tl.float32), total)
    if layer.conv_bias is not None:
        total += tl.load(layer.conv_bias + channels, is_column, 0.0).to(tl.float32)
    heads = activated(total, shape)
    places = mixed + span.first * shape.channels + rows * shape.channels + channels
    tl.store(places, heads if IS_VALUE else unit_length(heads), inside)
    if span.before == 0:  # only this program reads these channels of the ring, so it may write the chunk's end there
        tl.debug_barrier()
        last = span.tokens - shape.taps + tl.arange(0, shape.tap_block)[:, None]
        is_kept = is_column & (last >= 0) & (last < span.tokens)
        kept = tl.load(inputs + last.to(tl.int64) * layer.qkv.stride, is_kept, 0.0)
        tl.store(ring_row(layer, span, span.position + last, shape) + channels, kept, is_kept)


@triton.jit(repr=lambda kernel: kernel.constants["NAME"], do_not_specialize=["first_tile"])
def convolve_kernel(
    layer: tl.tuple,
    work: tl.tuple,
    first_tile: tl.tensor,
    shape: tl.tuple,
    NAME: tl.constexpr,
    SOURCE_DIGEST: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """A program takes a tile of one head of the queries, the keys or the values."""
    heads: tl.constexpr = 2 * shape.key_heads + shape.value_heads
    span = _span_after_wait(layer, first_tile + tl.program_id(0) // heads, DEPENDENT_LAUNCH)
    head = tl.program_id(0) % heads
    if span.slot != NO_SLOT:
        if head < 2 * shape.key_heads:
            start = head * shape.key_size
            _convolve_head(layer, work.mixed, span, start, shape, shape.key_size, shape.key_block, False)
        else:
            start = 2 * shape.key_heads * (shape.key_size - shape.value_size) + head * shape.value_size
            _convolve_head(layer, work.mixed, span, start, shape, shape.value_size, shape.value_block, True)


@triton.jit
def _queries_and_keys(
    work: tl.tuple, first: tl.tensor, is_token: tl.tensor, head: tl.tensor, shape: tl.tuple
) -> tl.tuple:
    rows, columns = tl.arange(0, TILE)[:, None], tl.arange(0, shape.key_block)[None, :]
    start = first * shape.channels + head // (shape.value_heads // shape.key_heads) * shape.key_size
    places, inside = (
        work.mixed + start + (rows * shape.channels + columns),
        is_token[:, None] & (columns < shape.key_size),
    )
    return tl.load(places, inside, 0.0), tl.load(places + shape.key_heads * shape.key_size, inside, 0.0)


@triton.jit
def _square_places(first: tl.tensor, head: tl.tensor, shape: tl.tuple) -> tl.tensor:
    offsets = tl.arange(0, TILE)[:, None] * (shape.value_heads * TILE) + tl.arange(0, TILE)[None, :]
    return (first * shape.value_heads + head) * TILE + offsets


@triton.jit
def _inverse(lower: tl.tensor, shape: tl.tuple) -> tl.tensor:
    """Of I + lower. Each round joins the inverses of two diagonal blocks, so no term grows as powers of `lower` would.

    Its entries are at most 1, so fp16 holds them, with three bits more than bf16.
    """
    rows, columns = tl.arange(0, TILE)[:, None], tl.arange(0, TILE)[None, :]
    inverse = tl.where(rows == columns, 1.0, tl.where(rows ^ columns == 1, -lower, 0.0))
    narrow = lower.to(shape.inverse_dtype)
    for level in range(1, _DOUBLINGS):
        corners, blocks = tl.where((rows ^ columns) >> level == 1, narrow, 0.0), inverse.to(shape.inverse_dtype)
        half = tl.dot(blocks, corners, input_precision=shape.precision).to(shape.inverse_dtype)
        inverse -= tl.dot(half, blocks, input_precision=shape.precision)
    return inverse


@triton.jit(repr=lambda kernel: kernel.constants["NAME"], do_not_specialize=["first_tile"])
def solve_kernel(
    layer: tl.tuple,
    work: tl.tuple,
    first_tile: tl.tensor,
    shape: tl.tuple,
    NAME: tl.constexpr,
    SOURCE_DIGEST: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """A program makes the square matrices and the decays of a tile, for one value head."""
    span = _span_after_wait(layer, first_tile + tl.program_id(0) // shape.value_heads, DEPENDENT_LAUNCH)
    head, steps = tl.program_id(0) % shape.value_heads, tl.arange(0, TILE)
    if span.slot != NO_SLOT:
        is_token, rows, columns = steps < span.tokens, steps[:, None], steps[None, :]
        q, k = _queries_and_keys(work, span.first, is_token, head, shape)
        log_decay, beta = gates(layer, span.first + steps, head, is_token)
        # Below this nothing of the state is left, and larger terms would swallow their neighbours in the sums.
        log_decay = tl.maximum(log_decay, -32.0, tl.PropagateNan.ALL)
        sums = tl.cumsum(log_decay, 0)
        decays = work.decays + ((span.first + steps) * shape.value_heads + head) * 2
        tl.store(decays, tl.exp(sums), is_token)
        tl.store(decays + 1, tl.exp(tl.sum(tl.where(steps == TILE - 1, sums, 0.0)) - sums), is_token)

        between = tl.where(rows >= columns, tl.exp(sums[:, None] - sums[None, :]), 0.0)
        places = _square_places(span.first, head, shape)
        tl.store(work.scores + places, tl.dot(q, k.T, input_precision=shape.precision) * between, is_token[:, None])
        overlaps = tl.dot(k, k.T, input_precision=shape.precision) * between * beta[:, None]
        inverse = _inverse(tl.where(rows > columns, overlaps, 0.0), shape)
        tl.store(work.inverses + places, inverse * beta[None, :], is_token[:, None])


@triton.jit(repr=lambda kernel: kernel.constants["NAME"], do_not_specialize=["first_tile"])
def scan_kernel(
    layer: tl.tuple,
    work: tl.tuple,
    first_tile: tl.tensor,
    shape: tl.tuple,
    NAME: tl.constexpr,
    SOURCE_DIGEST: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """A program carries some columns of one head's state through a chunk.

    It holds everything transposed. So each product's result is the next one's left operand, and stays in registers.
    """
    parts: tl.constexpr = shape.value_block // shape.scan_block
    span = _span_after_wait(layer, first_tile + tl.program_id(0) // (shape.value_heads * parts), DEPENDENT_LAUNCH)
    head, steps = tl.program_id(0) // parts % shape.value_heads, tl.arange(0, TILE)
    if (span.slot != NO_SLOT) & (span.before == 0):
        keys = tl.arange(0, shape.key_block)[None, :]
        values = tl.program_id(0) % parts * shape.scan_block + tl.arange(0, shape.scan_block)
        is_value, width = values < shape.value_size, shape.value_heads * shape.value_size
        kept = state_of(layer, span, head, shape)
        is_kept = is_value[:, None] & (keys < shape.key_size)
        state = tl.load(kept + (keys * shape.value_size + values[:, None]), is_kept & (span.position > 0), 0.0)
        columns = head * shape.value_size + values[None, :]
        for done in tl.range(0, span.tokens, TILE, num_stages=shape.scan_stages):
            first, is_token = span.first + done, steps < span.tokens - done
            inside, squares = is_token[:, None] & is_value[None, :], _square_places(first, head, shape)
            q, k = _queries_and_keys(work, first, is_token, head, shape)
            v_start = work.mixed + (first + 1) * shape.channels - width
            v = tl.load(v_start + (steps[:, None] * shape.channels + columns), inside, 0.0)
            inverse = tl.load(work.inverses + squares, is_token[:, None], 0.0)
            scores = tl.load(work.scores + squares, is_token[:, None], 0.0)
            decays = work.decays + (first * shape.value_heads + head) * 2
            pairs = steps[:, None] * (2 * shape.value_heads) + tl.arange(0, 2)[None, :]
            since_start, until_end = tl.split(tl.load(decays + pairs, is_token[:, None], 0.0))
            since_start, until_end = since_start[None, :], until_end[None, :]
            whole = tl.load(decays + (tl.minimum(span.tokens - done, TILE) - 1) * (2 * shape.value_heads))

            narrow = state.to(shape.dtype)
            recalled = (tl.dot(narrow, k.T, input_precision=shape.precision) * -since_start).to(shape.dtype)
            output = tl.dot(narrow, q.T, input_precision=shape.precision) * since_start
            corrections = tl.dot(v.T, inverse.T, input_precision=shape.precision)  # so v takes no registers
            corrections = tl.dot(recalled, inverse.T, corrections, input_precision=shape.precision)
            state = tl.dot((corrections * until_end).to(shape.dtype), k, state * whole, input_precision=shape.precision)
            output = tl.dot(corrections.to(shape.dtype), scores.T, output, input_precision=shape.precision)
            output = (output * shape.scale).to(shape.dtype).T
            tl.store(work.output + first * width + (steps[:, None] * width + columns), output, inside)
        tl.store(kept + (keys * shape.value_size + values[:, None]), state, is_kept)


@triton.jit(repr=lambda kernel: kernel.constants["NAME"], do_not_specialize=["first_tile"])
def norm_kernel(
    layer: tl.tuple,
    work: tl.tuple,
    first_tile: tl.tensor,
    shape: tl.tuple,
    NAME: tl.constexpr,
    SOURCE_DIGEST: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """A program norms and gates a tile of one head of the scan's output, in place."""
    span = _span_after_wait(layer, first_tile + tl.program_id(0) // shape.value_heads, DEPENDENT_LAUNCH)
    if span.tokens > 0:
        rows, values = tl.arange(0, TILE)[:, None], tl.arange(0, shape.value_block)[None, :]
        columns = tl.program_id(0) % shape.value_heads * shape.value_size + values
        inside = (rows < span.tokens) & (values < shape.value_size)
        places = work.output + (span.first + rows) * (shape.value_heads * shape.value_size) + columns
        is_read = inside & (span.slot != NO_SLOT)
        heads = tl.load(places, is_read, 0.0).to(tl.float32)
        gate = tl.load(layer.gate.pointer + (span.first + rows) * layer.gate.stride + columns, is_read, 0.0)
        weight = tl.load(layer.norm_weight + values, values < shape.value_size, 0.0)
        tl.store(places, gated_norm(heads, weight, gate, shape), inside)
