"""Which slots a program's queries see."""

from typing import NamedTuple

import triton
import triton.language as tl

from torchweld._kernels.attention.masks import PAST_ALL, bit_of_each_slot
from torchweld._kernels.common.heads import row_of
from torchweld._kernels.common.steps import LOG2_E

HIDDEN = tl.constexpr(float("-inf"))
_LEAST_FLOAT = tl.constexpr(-3.4e38)


class Queries(NamedTuple):
    """A program's rows: each is one query of one head. Heads that share keys lie side by side."""

    batch: tl.tensor
    key_head: tl.tensor
    first_row: tl.tensor  # within the sequence
    index: tl.tensor  # [rows], within the sequence
    head: tl.tensor  # [rows]
    exists: tl.tensor  # [rows]
    block_table: tl.tuple  # of a paged cache: where the layer's first page is listed, and how far apart the others are


class SlotRanges(NamedTuple):
    """Ranges of slots, each up to but not including its end."""

    low: tl.tensor  # [rows], what each row may see, if no mask hides it
    high: tl.tensor
    first: tl.tensor  # what any row may see
    end: tl.tensor
    begin: tl.tensor  # where steps start: at the first, or at the multiple of a step before it
    inner_begin: tl.tensor  # what every row sees
    inner_end: tl.tensor


@triton.jit
def _range_at(position: tl.tensor, length: tl.tensor, operands: tl.tuple, shape: tl.tuple) -> tl.tuple:
    low = tl.zeros_like(position) if operands.window is None else tl.maximum(position - operands.window + 1, 0)
    return low, tl.minimum(position + 1, length) if shape.causal else tl.zeros_like(position) + length


@triton.jit
def visible_slots(
    operands: tl.tuple, queries: tl.tuple, length: tl.tensor, query_count: tl.tensor, shape: tl.tuple
) -> tl.tuple:
    earlier = length - query_count
    low, high = _range_at(earlier + queries.index, length, operands, shape)
    if shape.masked:
        span = row_of(operands.spans, queries.batch, queries.head, queries.index)
        lows = tl.maximum(low, tl.load(span, queries.exists, 0))
        highs = tl.minimum(high, tl.load(span + 1, queries.exists, 0))
        is_unbroken = tl.load(span + 2, queries.exists, 1)
        end = tl.max(tl.where(lows < highs, highs, 0))
        first = tl.minimum(tl.min(tl.where(lows < highs, lows, PAST_ALL)), end)
        begin = first // shape.step * shape.step
        inner_begin = tl.max(tl.where(queries.exists, lows, 0))
        inner_end = tl.min(tl.where(queries.exists, highs * is_unbroken, PAST_ALL))
    else:
        last_index = tl.minimum((queries.first_row + shape.rows - 1) // shape.group, query_count - 1)
        first, inner_end = _range_at(earlier + queries.first_row // shape.group, length, operands, shape)
        inner_begin, end = _range_at(earlier + last_index, length, operands, shape)
        begin = first // shape.step * shape.step if shape.in_order else first
    return SlotRanges(low, high, first, end, begin, inner_begin, inner_end)


@triton.jit
def own_share(ranges: tl.tuple, wanted_splits: tl.tensor, shape: tl.tuple) -> tl.tuple:
    """This program's part of what the rows see. It follows that range, and not the cache's capacity."""
    steps = tl.cdiv(tl.maximum(ranges.end - ranges.begin, 0), shape.step)
    longest = tl.maximum(shape.longest_share // shape.step, tl.cdiv(steps, tl.num_programs(1)))
    each = tl.minimum(tl.cdiv(steps, tl.minimum(wanted_splits, tl.num_programs(1))), longest) * shape.step
    begin = ranges.begin + tl.program_id(1) * each
    return begin, tl.minimum(begin + each, ranges.end)


@triton.jit
def slots_to_read(start: tl.tensor, end: tl.tensor, ranges: tl.tuple, shape: tl.tuple) -> tl.tensor:
    slots = start + tl.arange(0, shape.step)
    return (slots < end) & (slots >= ranges.first) if shape.masked or shape.in_order else slots < end


@triton.jit
def hide(
    scores: tl.tensor,
    start: tl.tensor,
    inside: tl.tensor,
    operands: tl.tuple,
    queries: tl.tuple,
    ranges: tl.tuple,
    shape: tl.tuple,
) -> tl.tensor:
    """Scores are in units of log 2. A hidden one is replaced, so a NaN in its key goes no further."""
    slots, seen = start + tl.arange(0, shape.step)[None, :], inside[None, :]
    if shape.causal:
        seen &= slots < ranges.high[:, None]
    if operands.window is not None:
        seen &= slots >= ranges.low[:, None]
    if shape.masked:
        words = row_of(operands.words, queries.batch, queries.head, queries.index) + start // shape.step
        word = tl.load(words, queries.exists, 0)[:, None]
        seen &= (word & bit_of_each_slot(shape.step, word.dtype)) != 0
    if shape.biased:
        rows = row_of(operands.bias, queries.batch, queries.head, queries.index)[:, None]
        bias = tl.load(rows + slots, queries.exists[:, None] & inside[None, :], 0.0).to(tl.float32)
        seen &= ~(bias == HIDDEN)
        scores += tl.maximum(bias * LOG2_E, _LEAST_FLOAT, tl.PropagateNan.ALL)  # the least float stays finite
    return tl.where(seen, scores, HIDDEN)
