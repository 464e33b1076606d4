"""Masks. Most show each query one unbroken span of slots, so a first kernel finds it and the sweep skips the rest."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

LOG2_E = tl.constexpr(1.4426950408889634)
HIDDEN = tl.constexpr(float("-inf"))
PAST_ALL = tl.constexpr(2**31 - 1)
SPAN_FIELDS = tl.constexpr(3)  # the first slot seen, the one after the last, and whether that tells all
_LEAST_FLOAT = tl.constexpr(-3.4e38)


@triton.jit
def _shows(mask: tl.tensor) -> tl.tensor:
    return ~(mask.to(tl.float32) == HIDDEN) if mask.dtype.is_floating() else mask != 0


@triton.jit
def row_of(heads: tl.tuple, batch: tl.tensor, head: tl.tensor, index: tl.tensor) -> tl.tensor:
    offset = head.to(tl.int64) * heads.head_stride + index.to(tl.int64) * heads.stride
    return heads.pointer + batch.to(tl.int64) * heads.batch_stride + offset


@triton.jit(do_not_specialize=["head_count", "query_count"])
def torchweld_mask_spans(
    mask: tl.tuple,
    spans: tl.tensor,
    head_count: tl.int32,
    query_count: tl.int32,
    slot_count: tl.tensor,
    STEP: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    program = tl.program_id(0)
    row = row_of(mask, program // query_count // head_count, program // query_count % head_count, program % query_count)
    if DEPENDENT_LAUNCH:
        gdc_wait()
        gdc_launch_dependents()
    first = tl.full([STEP], PAST_ALL, tl.int32)
    last, unbiased = tl.zeros([STEP], tl.int32), tl.zeros([STEP], tl.int32)
    for start in range(0, slot_count, STEP):
        slots = start + tl.arange(0, STEP)
        entries = tl.load(row + slots, slots < slot_count, 0)
        shown = _shows(entries) & (slots < slot_count)
        first = tl.minimum(first, tl.where(shown, slots, PAST_ALL))
        last = tl.where(shown, slots + 1, last)
        unbiased += (shown & (entries.to(tl.float32) == 0) if entries.dtype.is_floating() else shown).to(tl.int32)
    end = tl.max(last)
    begin = tl.minimum(tl.min(first), end)
    spans += program.to(tl.int64) * SPAN_FIELDS
    tl.store(spans, begin)
    tl.store(spans + 1, end)
    tl.store(spans + 2, (tl.sum(unbiased) == end - begin).to(tl.int32))


@triton.jit
def apply_mask(scores: tl.tensor, pointers: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """Scores are in units of log 2."""
    entries = tl.load(pointers, inside, 0)
    if entries.dtype.is_floating():  # the least float stays finite, as it does in PyTorch
        scores += tl.maximum(entries.to(tl.float32) * LOG2_E, _LEAST_FLOAT, tl.PropagateNan.ALL)
    return tl.where(_shows(entries), scores, HIDDEN)
