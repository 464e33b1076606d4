"""A first kernel digests each row of a boolean mask, so that attention skips what it hides and reads a word a step."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from torchweld._kernels.common.heads import row_of

PAST_ALL = tl.constexpr(2**31 - 1)
SPAN_FIELDS = tl.constexpr(3)  # the first slot seen, the one after the last, and whether all between are seen
SLOTS_OF_A_WARP = 512  # at once


@triton.jit
def bit_of_each_slot(STEP: tl.constexpr, WORD: tl.constexpr) -> tl.tensor:
    return tl.full([1, STEP], 1, WORD) << tl.arange(0, STEP).to(WORD)[None, :]


@triton.jit(do_not_specialize=["head_count", "query_count"])
def torchweld_digest_mask(
    mask: tl.tuple,
    spans: tl.tensor,
    words: tl.tensor,  # a bit for each slot, a word for each step
    head_count: tl.int32,
    query_count: tl.int32,
    slot_count: tl.tensor,
    STEP: tl.constexpr,
    STEPS: tl.constexpr,  # at once
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    program, step_count = tl.program_id(0), tl.cdiv(slot_count, STEP)
    row = row_of(mask, program // query_count // head_count, program // query_count % head_count, program % query_count)
    spans += program.to(tl.int64) * SPAN_FIELDS
    words += program.to(tl.int64) * step_count
    if DEPENDENT_LAUNCH:
        gdc_wait()
        gdc_launch_dependents()
    first = tl.full([STEPS, STEP], PAST_ALL, tl.int32)
    last, count = tl.zeros([STEPS, STEP], tl.int32), tl.zeros([STEPS, STEP], tl.int32)
    for start in range(0, step_count, STEPS):
        steps = start + tl.arange(0, STEPS)
        slots = steps[:, None] * STEP + tl.arange(0, STEP)[None, :]
        shown = tl.load(row + slots, slots < slot_count, 0) != 0
        bits = tl.where(shown, bit_of_each_slot(STEP, words.dtype.element_ty), 0)
        tl.store(words + steps, tl.sum(bits, 1), steps < step_count)
        first = tl.minimum(first, tl.where(shown, slots, PAST_ALL))
        last = tl.where(shown, slots + 1, last)
        count += shown.to(tl.int32)
    end = tl.max(last)
    begin = tl.minimum(tl.min(first), end)
    tl.store(spans, begin)
    tl.store(spans + 1, end)
    tl.store(spans + 2, (tl.sum(count) == end - begin).to(tl.int32))
