"""How attention is split among programs. The numbers were measured on an H100.

No choice that orders a sum looks at the epilogue, so fusing one changes no bit.
"""

from typing import NamedTuple

from torchweld._ir.gpus import Gpu
from torchweld._kernels.common.operands import cdiv, next_power_of_2

FEW_ROWS = 16
LONGEST_SHARE = 4096  # slots; a longer sequence takes more splits, so that it does not hold up a batch of short ones
_MOST_PACKED_AS_FEW = 64
_MOST_SPLITS = 64
_MOST_SHORT_LATENT_SPLITS = 16  # each stores nearly as much as a step reads
_LONG_PAST = 1024  # slots that are worth splitting for a few dozen queries
_MOST_PROGRAMS_WITH_SPARES = 512  # splits that short sequences leave idle still take time to start
_MOST_PARTIALS_FOR_ONE_PROGRAM = 16384


class Problem(NamedTuple):
    key_heads: int  # in the whole batch
    rows: int  # for each of those: queries times the heads that share it
    slots: int
    block: int  # the head size, rounded up to a power of two
    itemsize: int  # of the operands of the products
    is_fp8: bool
    is_masked: bool  # so a step must fit in a word
    is_plain: bool  # no mask, cap or scale takes up registers
    is_latent: bool = False  # so one tile serves as keys and values

    @property
    def is_wide(self) -> bool:
        return self.is_latent or self.block > 256


class Tiling(NamedTuple):
    rows: int
    step: int  # slots
    warps: int
    stages: int
    registers: int | None = None
    splits: int = 1
    wanted_splits: int = 1  # those that a short sequence uses


PERSISTENT = Tiling(128, 128, 4, 2)


def fills_persistent(tokens: int, heads: int, gpu: Gpu) -> bool:
    """Whether so many tokens of prompts give that kernel's programs enough tiles. It was not timed with fewer."""
    return tokens * heads >= 0.45 * PERSISTENT.rows * gpu.multiprocessors


def choose(problem: Problem, gpu: Gpu) -> Tiling:
    if problem.is_wide:
        return _wide(problem, gpu)
    tiling = _few_queries(problem, gpu) if problem.rows <= _MOST_PACKED_AS_FEW else _many_queries(problem, gpu)
    return tiling if gpu.large_shared_memory else tiling._replace(stages=2 if gpu.warp_size == 32 else 1)


def choose_decode(problem: Problem, gpu: Gpu) -> Tiling:
    """For the decode tokens of a paged cache. Half of the stages go to the block table."""
    tiling = choose(problem, gpu)
    if tiling.rows > FEW_ROWS or problem.is_wide:
        return tiling
    stages, programs = 5 if gpu.large_shared_memory else tiling.stages, problem.key_heads * cdiv(problem.rows, FEW_ROWS)
    if programs <= gpu.multiprocessors < 2 * programs:
        return tiling._replace(stages=stages)
    if gpu.is_measured and problem.itemsize == 2 and not problem.is_fp8:
        if 2 <= tiling.wanted_splits <= 4:  # shares this long gain more from a second program than it costs to merge
            tiling = _split(tiling, programs, problem.slots, gpu, resident=2)
        elif problem.block <= 64 and programs > 2 * gpu.multiprocessors:
            tiling = tiling._replace(warps=2)
    # Short steps waste little on the ends of ragged sequences, and let several programs share a multiprocessor.
    return tiling._replace(step=min(tiling.step, 64 if problem.is_fp8 else 32), stages=stages)


def choose_prefill(problem: Problem, gpu: Gpu) -> Tiling:
    """For the chunks of a paged cache. One tiling serves every batch, so no batch waits for a build."""
    return choose(problem._replace(key_heads=4 * gpu.multiprocessors, rows=128), gpu)


def choose_prefix(problem: Problem, gpu: Gpu) -> Tiling:
    """For a prefix that decode tokens share. They are few, so smaller tiles keep more multiprocessors busy."""
    tiling = choose_prefill(problem, gpu)
    return Tiling(64, 64, 4, 3) if tiling.rows > 64 else tiling


def choose_invariant(problem: Problem, gpu: Gpu) -> Tiling:
    """For decode tokens and chunks alike, so it lies between their own."""
    tiling, is_timed = choose_prefix(problem, gpu), gpu.is_measured and problem.itemsize == 2 and problem.block <= 128
    return tiling._replace(step=32, stages=5) if is_timed else tiling


def _few_queries(problem: Problem, gpu: Gpu) -> Tiling:
    """One program on each multiprocessor is enough to keep memory busy, and does so best with much in flight."""
    programs = problem.key_heads * cdiv(problem.rows, FEW_ROWS)
    is_one_wave = programs <= gpu.multiprocessors
    step = min(16384 // (problem.block * problem.itemsize), 64 if problem.is_masked else 128)
    stages = 4 if problem.is_fp8 and is_one_wave else 3
    if gpu.large_shared_memory and problem.itemsize == 2 and not problem.is_fp8:
        if 2 * programs > gpu.multiprocessors and not problem.is_masked and step <= 64:
            step, stages = 2 * step, 3 if is_one_wave else 2
        elif is_one_wave:
            stages = 5
    return _split(Tiling(FEW_ROWS, step, 4, stages), programs, problem.slots, gpu)


def _split(tiling: Tiling, programs: int, slots: int, gpu: Gpu, resident: int = 1) -> Tiling:
    wanted = min(max(round(gpu.multiprocessors / programs), 1) * resident, _MOST_SPLITS)
    spares = min(cdiv(slots, LONGEST_SHARE), _MOST_PROGRAMS_WITH_SPARES // programs, _MOST_SPLITS)
    return tiling._replace(splits=max(min(max(wanted, spares), cdiv(slots, tiling.step)), 1), wanted_splits=wanted)


def _wide(problem: Problem, gpu: Gpu) -> Tiling:
    if problem.itemsize == 4 or not gpu.is_measured:  # on sm_100 the larger tiles take too much shared memory
        tiling = Tiling(FEW_ROWS, 16, 4, 1 if problem.itemsize == 4 else 2)
    elif problem.is_latent and problem.rows <= 2 * FEW_ROWS:
        tiling = Tiling(max(next_power_of_2(problem.rows), FEW_ROWS), 64, 8, 5)
    else:
        tiling = Tiling(FEW_ROWS, 32, 4, 5) if problem.rows <= FEW_ROWS else Tiling(64, 16 << problem.is_latent, 8, 5)
    programs = problem.key_heads * cdiv(problem.rows, tiling.rows)
    tiling = _split(tiling, programs, problem.slots, gpu)
    if problem.is_latent and problem.slots <= LONGEST_SHARE and tiling.splits > _MOST_SHORT_LATENT_SPLITS:
        return tiling._replace(splits=_MOST_SHORT_LATENT_SPLITS, wanted_splits=_MOST_SHORT_LATENT_SPLITS)
    return tiling


def _many_queries(problem: Problem, gpu: Gpu) -> Tiling:
    if problem.itemsize == 4:
        # The queries take two tiles, as tf32x3 splits them. With 32 rows of 256, all tiles take up to 102 KB.
        return (
            Tiling(32, 16, 4, 2) if problem.block <= 128 or gpu.shared_bytes > 128 << 10 else Tiling(FEW_ROWS, 16, 4, 2)
        )
    if problem.block > 128 or not gpu.large_shared_memory:
        return Tiling(64, 32, 4, 3)
    waves = problem.key_heads * cdiv(problem.rows, 128) / gpu.multiprocessors
    if waves < 0.75 and problem.slots >= max(_LONG_PAST, 2 * problem.rows):
        splits = min(round(1 / waves), problem.slots // 256, _MOST_SPLITS)
        return Tiling(128, 64, 8, 3, None, splits, splits)
    # With small heads and few slots, a mask often leaves a tile only a few steps, so many programs should be resident.
    if waves < 0.75 or (problem.is_masked and problem.block <= 64 and problem.slots <= _LONG_PAST):
        return Tiling(64, 32, 4, 3)
    if waves > 3 and problem.is_plain:
        return Tiling(128, 64, 8, 2, registers=128)  # two fit, so one multiplies while the other exponentiates
    return Tiling(128, 64, 8, 3)


class MergeTiling(NamedTuple):
    splits: int  # a power of two, so that few builds serve every batch
    block: int  # columns of a program
    vector: int  # of a thread, all in one head
    warps: int


def choose_merge(splits: int, width: int, needs_amax: bool, gpu: Gpu) -> MergeTiling:
    splits, whole_row = next_power_of_2(splits), max(next_power_of_2(width), 128)
    if needs_amax and splits * whole_row <= _MOST_PARTIALS_FOR_ONE_PROGRAM:
        return MergeTiling(splits, whole_row, 4, min(max(whole_row // 256, 4), 512 // gpu.warp_size))
    return MergeTiling(splits, 512, 4, 4) if splits <= 16 else MergeTiling(splits, 128, 1, 4)
