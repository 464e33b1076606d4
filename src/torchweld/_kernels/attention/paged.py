"""The attention kernel for a paged cache. A program takes a tile of a work item's queries, and one split."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from torchweld._ir.paging import WorkItem
from torchweld._kernels.attention.sweep import attend, final_rows, own_queries, store_partials
from torchweld._kernels.attention.visibility import HIDDEN, SlotRanges, visible_slots
from torchweld._kernels.common.operands import store_rows

ITEM_FIELDS = tl.constexpr(len(WorkItem._fields))


@triton.jit
def _with_prefix(
    found: tl.tuple, prefix: tl.tuple, tokens: tl.tensor, has_prefix: tl.tensor, queries: tl.tuple, shape: tl.tuple
) -> tl.tuple:
    """Joins what a prefix item has found for these queries."""
    own, columns = tokens * shape.heads + queries.head, tl.arange(0, shape.block)[None, :]
    exists = queries.exists & has_prefix
    largest, total = tl.load(prefix.largest + own, exists, HIDDEN), tl.load(prefix.totals + own, exists, 0.0)
    inside = exists[:, None] & (columns < shape.head_size)
    sums = tl.load(prefix.sums + own[:, None] * shape.head_size + columns, inside, 0.0)
    raised = tl.maximum(largest, found[0])
    shift = tl.where(raised == HIDDEN, 0.0, raised)
    ours, theirs = tl.exp2(found[0] - shift), tl.exp2(largest - shift)
    return raised, found[1] * ours + total * theirs, found[2] * ours[:, None] + sums * theirs[:, None]


@triton.jit(
    repr=lambda kernel: kernel.constants["NAME"],
    do_not_specialize=["items", "blocks", "groups", "group", "token_count", "wanted_splits"],
)
def paged_kernel(
    operands: tl.tuple,
    table: tl.tensor,
    sink: tl.tuple,
    value_out: "tl.tensor | None",
    partials: tl.tuple,  # of None, unless another kernel finishes the softmax
    prefix: tl.tuple,  # of None, unless prefix items have run
    items: tl.int32,  # where the first is in the table
    blocks: tl.int32,
    groups: tl.int32,
    group: tl.int32,
    token_count: tl.int64,
    wanted_splits: tl.int32,
    finish: tl.constexpr,
    shape: tl.tuple,
    NAME: tl.constexpr,
    SOURCE_DIGEST: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = shape.heads * shape.head_size
    item = table + items + tl.program_id(0) // (shape.heads // shape.group) // blocks * ITEM_FIELDS
    first, count, length, shared = tl.load(item), tl.load(item + 1), tl.load(item + 2), tl.load(item + 3)
    queries = own_queries(first, count, blocks, (table + tl.load(item + 4) + group, groups), shape)
    if DEPENDENT_LAUNCH:
        gdc_wait()
        gdc_launch_dependents()
    if queries.first_row < count * shape.group:
        scalar = None if sink.operand is None else tl.load(sink.operand).to(tl.float32)
        gain = 1.0 if operands.value_scale is None else tl.load(operands.value_scale)
        ranges = visible_slots(operands, queries, length, count, shape)
        if prefix.sums is not None:
            ranges = SlotRanges(ranges.low, ranges.high, shared, ranges.end, shared, shared, ranges.inner_end)
        largest, total, weighted = attend(operands, queries, ranges, wanted_splits, shape)
        found, tokens = (largest, total, weighted * gain), queries.batch + queries.index
        if prefix.sums is not None:
            found = _with_prefix(found, prefix, tokens, (shared > 0) & (tl.program_id(1) == 0), queries, shape)
        if partials.sums is not None:
            store_partials(partials, found, tokens, queries, shape)
        else:
            value, tile = final_rows(found, tokens, token_count, queries, shape)
            if value_out is not None:
                store_rows(value_out, value, tile, WIDTH)
            finish(sink, scalar, value, None, tile, WIDTH)
