"""Sorts pairs by expert, and finds a tile's pairs in the result. `SortOp` gives its layout."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def named_experts(ids: tl.tensor, EXPERTS: tl.constexpr) -> tl.tensor:
    """Choices that name no expert count as one more."""
    return tl.where((ids >= 0) & (ids < EXPERTS), ids, EXPERTS).to(tl.int32)


@triton.jit
def _load_experts(chosen: tl.tensor, pairs: tl.tensor, pair_count: tl.tensor, EXPERTS: tl.constexpr) -> tl.tensor:
    exists = pairs < pair_count
    return tl.where(exists, named_experts(tl.load(chosen + pairs, exists, 0), EXPERTS), EXPERTS + 1)


@triton.jit(repr=lambda kernel: kernel.constants["NAME"], do_not_specialize=["pair_count"])
def sort_kernel(
    chosen: tl.tensor,
    order: tl.tensor,
    pair_count: tl.int32,
    EXPERTS: tl.constexpr,
    BLOCK: tl.constexpr,
    NAME: tl.constexpr,
    SOURCE_DIGEST: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """A program counts the pairs before one expert's, and then lists that one's. So none waits for another."""
    expert, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    if DEPENDENT_LAUNCH:
        gdc_wait()
        gdc_launch_dependents()
    earlier = tl.zeros([BLOCK], tl.int32)
    for done in range(0, pair_count, BLOCK):
        earlier += (_load_experts(chosen, done + lanes, pair_count, EXPERTS) < expert).to(tl.int32)
    place = tl.sum(earlier)
    tl.store(order + expert, place)
    for done in range(0, pair_count, BLOCK):
        is_own = _load_experts(chosen, done + lanes, pair_count, EXPERTS) == expert
        tl.store(order + (EXPERTS + 1) + place + tl.cumsum(is_own.to(tl.int32), 0), done + lanes, is_own)
        place += tl.sum(is_own.to(tl.int32))
    if expert == EXPERTS:
        tl.store(order + EXPERTS + 1, place)


@triton.jit
def find_tile(order: tl.tensor, tile: tl.tensor, shape: tl.tuple) -> tl.tuple:
    """The tile's expert, the address of its first pair, and how many of that expert's follow from there."""
    every = tl.arange(0, shape.span)
    starts = tl.load(order + every, every <= shape.experts, 0)
    ends = tl.load(order + every + 1, every <= shape.experts, 0)
    tiles = tl.cdiv(ends - starts, shape.pairs)
    own_tile = tile - (tl.cumsum(tiles, 0) - tiles)
    is_own, first = (own_tile >= 0) & (own_tile < tiles), starts + own_tile * shape.pairs
    # One sum carries all three, since each costs the warps a meeting.
    count = tl.minimum(ends - first, shape.pairs)
    found = tl.sum(tl.where(is_own, (first.to(tl.int64) << 32) + (every << 10) + count, 0))
    low = found.to(tl.int32)
    return low >> 10, order + (shape.experts + 2) + (found >> 32), low & 1023
