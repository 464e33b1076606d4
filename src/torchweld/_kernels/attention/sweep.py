"""The attention kernel. A program takes a tile of queries that share their keys, and one split of the slots."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from torchweld._kernels.attention.softmax import (
    normalized,
    nothing_seen,
    outcome,
    read_queries,
    read_sinks,
    sweep,
    with_sinks,
)
from torchweld._kernels.attention.visibility import Queries, own_share, visible_slots
from torchweld._kernels.common.operands import Tile, store_rows
from torchweld._kernels.common.steps import round_to


@triton.jit
def own_queries(
    batch: tl.tensor, query_count: tl.tensor, blocks: tl.tensor, block_table: tl.tuple, shape: tl.tuple
) -> tl.tuple:
    """Each sequence has `blocks` tiles of rows, and each tile a program for every head of keys."""
    KEY_HEADS: tl.constexpr = shape.heads // shape.group
    program = tl.program_id(0)
    key_head = program % KEY_HEADS
    first_row = (blocks - 1 - program // KEY_HEADS % blocks) * shape.rows  # the last queries see most, so start first
    rows = first_row + tl.arange(0, shape.rows)
    index, head = rows // shape.group, key_head * shape.group + rows % shape.group
    return Queries(batch.to(tl.int64), key_head, first_row, index, head, index < query_count, block_table)


@triton.jit
def attend(
    operands: tl.tuple, queries: tl.tuple, ranges: tl.tuple, wanted_splits: tl.tensor, shape: tl.tuple
) -> tl.tuple:
    """The softmax's outcome for this program's split of `ranges`."""
    scaled_queries = read_queries(operands, queries, shape)
    sinks = None if operands.sinks is None else read_sinks(operands, queries)  # the sweep hides their latency
    begin, end = own_share(ranges, wanted_splits, shape) if shape.is_split else (ranges.begin, ranges.end)
    state, inner_begin, inner = nothing_seen(shape), 0, 0
    # There is arithmetic to save, in the steps that hide nothing.
    if not (shape.few_rows or shape.biased or shape.in_order):
        inner_begin = begin + tl.cdiv(tl.maximum(ranges.inner_begin - begin, 0), shape.step) * shape.step
        inner = tl.maximum(tl.minimum(ranges.inner_end, end) - inner_begin, 0) // shape.step * shape.step
        state = sweep(
            state, scaled_queries, (inner_begin, inner_begin + inner, 0, 0), operands, queries, ranges, shape, True
        )
    state = sweep(state, scaled_queries, (begin, end, inner_begin, inner), operands, queries, ranges, shape, False)
    found = outcome(state, shape)
    if operands.sinks is not None:
        found = with_sinks(found, sinks)
    return found


@triton.jit
def store_partials(partials: tl.tuple, found: tl.tuple, tokens: tl.tensor, queries: tl.tuple, shape: tl.tuple) -> None:
    largest, total, weighted = found
    columns = tl.arange(0, shape.block)[None, :]
    own = (tokens * tl.num_programs(1) + tl.program_id(1)) * shape.heads + queries.head
    inside = queries.exists[:, None] & (columns < shape.head_size)
    tl.store(partials.sums + own[:, None] * shape.head_size + columns, weighted, inside)
    tl.store(partials.largest + own, largest, queries.exists)
    tl.store(partials.totals + own, total, queries.exists)
    if partials.arrivals is not None:
        tl.store(partials.arrivals + tokens, 0, queries.exists & (queries.head + tl.program_id(1) == 0))


@triton.jit
def final_rows(
    found: tl.tuple, tokens: tl.tensor, token_count: tl.tensor, queries: tl.tuple, shape: tl.tuple
) -> tl.tuple:
    """The values for an epilogue, and their tile."""
    columns = tl.arange(0, shape.block)[None, :]
    start = tl.where(queries.exists, queries.head * shape.head_size, shape.heads * shape.head_size)[:, None]
    inside = queries.exists[:, None] & (columns < shape.head_size)
    value = round_to(normalized(found[2], found[1][:, None]), shape.dtype)
    return value, Tile(tokens[:, None], start + columns, start, inside, token_count)


@triton.jit(
    repr=lambda kernel: kernel.constants["NAME"],
    do_not_specialize=["query_count", "slot_count", "token_count", "wanted_splits"],
)
def attention_kernel(
    operands: tl.tuple,
    sink: tl.tuple,
    value_out: "tl.tensor | None",
    partials: tl.tuple,  # None unless the slots are split
    query_count: tl.int32,
    slot_count: tl.int32,
    token_count: tl.int64,
    wanted_splits: tl.int32,
    finish: tl.constexpr,
    shape: tl.tuple,
    NAME: tl.constexpr,
    SOURCE_DIGEST: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = shape.heads * shape.head_size
    blocks = tl.cdiv(query_count * shape.group, shape.rows)
    queries = own_queries(tl.program_id(0) // (shape.heads // shape.group) // blocks, query_count, blocks, (), shape)
    if DEPENDENT_LAUNCH:
        gdc_wait()
        gdc_launch_dependents()

    scalar = None if sink.operand is None else tl.load(sink.operand).to(tl.float32)
    gain = 1.0 if operands.value_scale is None else tl.load(operands.value_scale)
    length = slot_count
    if operands.lengths is not None:
        stated = tl.load(operands.lengths + queries.batch)
        fits = (stated >= 0) & (stated <= slot_count)
        length, gain = tl.where(fits, stated, 0).to(tl.int32), tl.where(fits, gain, float("nan"))
    ranges = visible_slots(operands, queries, length, query_count, shape)
    largest, total, weighted = attend(operands, queries, ranges, wanted_splits, shape)

    found, tokens = (largest, total, weighted * gain), queries.batch * query_count + queries.index
    if shape.is_split:
        store_partials(partials, found, tokens, queries, shape)
    else:
        value, tile = final_rows(found, tokens, token_count, queries, shape)
        if value_out is not None:
            store_rows(value_out, value, tile, WIDTH)
        finish(sink, scalar, value, None, tile, WIDTH)
