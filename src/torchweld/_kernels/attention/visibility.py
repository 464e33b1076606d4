"""Which slots a program's queries see."""

from typing import NamedTuple

import triton
import triton.language as tl

from torchweld._kernels.attention.masks import HIDDEN, PAST_ALL, apply_mask, row_of


class Queries(NamedTuple):
    """A program's rows: each is one query of one head. Heads that share keys lie side by side."""

    batch: tl.tensor
    key_head: tl.tensor
    first_row: tl.tensor  # within the sequence
    index: tl.tensor  # [rows], within the sequence
    head: tl.tensor  # [rows]
    exists: tl.tensor  # [rows]


class Sight(NamedTuple):
    """Ranges of slots, each up to but not including its end."""

    low: tl.tensor  # [rows], what each row may see
    high: tl.tensor
    begin: tl.tensor  # what any row may see
    end: tl.tensor
    inner_begin: tl.tensor  # what every row sees, with no bias
    inner_end: tl.tensor
    reads_mask: tl.tensor  # the ranges do not tell all


@triton.jit
def _range_at(position: tl.tensor, length: tl.tensor, given: tl.tuple, shape: tl.tuple) -> tl.tuple:
    low = tl.zeros_like(position) if given.window is None else tl.maximum(position - given.window + 1, 0)
    return low, tl.minimum(position + 1, length) if shape.causal else tl.zeros_like(position) + length


@triton.jit
def look(given: tl.tuple, queries: tl.tuple, length: tl.tensor, query_count: tl.tensor, shape: tl.tuple) -> tl.tuple:
    earlier = length - query_count
    low, high = _range_at(earlier + queries.index, length, given, shape)
    if shape.masked:
        span = row_of(given.spans, queries.batch, queries.head, queries.index)
        low = tl.maximum(low, tl.load(span, queries.exists, 0))
        high = tl.minimum(high, tl.load(span + 1, queries.exists, 0))
        reads_mask = tl.min(tl.load(span + 2, queries.exists, 1)) == 0
        end = tl.max(tl.where(low < high, high, 0))
        begin = tl.minimum(tl.min(tl.where(low < high, low, PAST_ALL)), end)
        inner_begin = tl.max(tl.where(queries.exists, low, 0))
        inner_end = tl.where(reads_mask, 0, tl.min(tl.where(queries.exists, high, PAST_ALL)))
    else:
        last_index = tl.minimum((queries.first_row + shape.rows - 1) // shape.group, query_count - 1)
        begin, inner_end = _range_at(earlier + queries.first_row // shape.group, length, given, shape)
        inner_begin, end = _range_at(earlier + last_index, length, given, shape)
        reads_mask = False
    return Sight(low, high, begin, end, inner_begin, inner_end, reads_mask)


@triton.jit
def own_share(sight: tl.tuple, wanted_splits: tl.tensor, shape: tl.tuple) -> tl.tuple:
    """This program's part of what the rows see. It follows that range, and not the cache's capacity."""
    steps = tl.cdiv(tl.maximum(sight.end - sight.begin, 0), shape.step)
    longest = tl.maximum(shape.longest_share // shape.step, tl.cdiv(steps, tl.num_programs(1)))
    each = tl.minimum(tl.cdiv(steps, wanted_splits), longest) * shape.step
    begin = sight.begin + tl.program_id(1) * each
    return begin, tl.minimum(begin + each, sight.end)


@triton.jit
def hide(
    scores: tl.tensor,
    slots: tl.tensor,
    inside: tl.tensor,
    given: tl.tuple,
    queries: tl.tuple,
    sight: tl.tuple,
    shape: tl.tuple,
) -> tl.tensor:
    """A hidden score is replaced, so a NaN in its key goes no further."""
    seen = inside[None, :]
    if shape.causal or shape.masked:
        seen &= slots[None, :] < sight.high[:, None]
    if given.window is not None or shape.masked:
        seen &= slots[None, :] >= sight.low[:, None]
    if shape.masked:  # noqa: SIM102  (the first test is made at compile time)
        if sight.reads_mask:
            rows = row_of(given.mask, queries.batch, queries.head, queries.index)
            scores = apply_mask(scores, rows[:, None] + slots[None, :], seen)
    return tl.where(seen, scores, HIDDEN)
