"""How a linear op is split among programs. The numbers come from counts of bytes and instructions, and are untimed."""

import math
from typing import NamedTuple

from torchweld._ir.formats import BLOCK
from torchweld._ir.gpus import Gpu
from torchweld._kernels.common.operands import cdiv, next_power_of_2

_ROWS = 64  # of a tensor core's tile
_FEWEST_COLUMNS = 16  # with fewer, Triton takes the older instructions, whose operands lie otherwise
_MOST_FOLDS = 4  # a warp has 16 rows
_MOST_FOLDED_COLUMNS = 32  # with more, the products off the diagonal take as long as the weights' bytes
_PROGRAMS_WANTED = 3  # on each multiprocessor, so that one decodes while another waits
_EARLY_BYTES = 9_000_000  # as in `matmul/tiling.py`
_MOST_RESIDENT = 4  # programs, for their registers
_USABLE = 0.9  # of shared memory, for pipelines
_MOST_STAGES = 5
_SHORTEST_SPLIT = 1024  # of the depth


class Problem(NamedTuple):
    tokens: int
    channels: int  # that programs share out: of all weights, or of one if it gates the other
    depth: int
    bits: int  # of a code or value
    scale_bits: float  # of scales and zero points, for each input
    is_gated: bool
    is_activated: bool = False


class Tiling(NamedTuple):
    tokens: int
    channels: int
    folds: int
    step: int  # of the depth, for each fold
    stages: int
    early_bytes: int  # of each channel, prefetched while the kernel before is finishing
    dots: int = 1
    splits: int = 1
    warps: int = 4
    overlaps: bool = False


def _splits(problem: Problem, programs: int, tokens: int, gpu: Gpu) -> int:
    """Folds multiply the tensor cores' work, so with more tokens programs share out the depth instead."""
    if problem.bits == 16 or problem.is_activated or tokens < _FEWEST_COLUMNS:
        return 1
    room, splits = gpu.multiprocessors * (_PROGRAMS_WANTED if tokens <= 32 else 2) // programs, 1
    while 2 * splits <= min(room, problem.depth // _SHORTEST_SPLIT) and problem.depth % (2 * splits * BLOCK) == 0:
        splits *= 2
    return splits


def choose(problem: Problem, gpu: Gpu) -> Tiling:
    most_tokens = (128 if gpu.large_shared_memory else 64) // (1 + problem.is_gated)
    tokens, folds = min(next_power_of_2(problem.tokens), most_tokens), 1

    def programs() -> int:
        return cdiv(problem.tokens, tokens) * cdiv(problem.channels, _ROWS // folds)

    splits = _splits(problem, programs(), tokens, gpu)
    while splits == 1 and tokens > _MOST_FOLDED_COLUMNS // 2 and 2 * programs() <= gpu.multiprocessors:
        tokens //= 2
    wanted = gpu.multiprocessors * (_MOST_RESIDENT if problem.bits < 16 else 0.5)  # values need no decoding
    most_folds = min(_MOST_FOLDS, _MOST_FOLDED_COLUMNS // tokens, problem.depth // BLOCK)
    if problem.bits < 16 and tokens >= _FEWEST_COLUMNS and programs() * splits > gpu.multiprocessors:
        most_folds = 1
    if problem.bits == 16:  # a fold past the end meets zeros, which would turn an infinite value into NaN
        most_folds = min(most_folds, math.gcd(problem.depth, _MOST_FOLDS * BLOCK) // BLOCK)
    while splits == 1 and 2 * folds <= most_folds and programs() <= wanted:
        folds *= 2
    if splits == 1 and not problem.is_activated:  # a narrow, deep layer
        while (
            2 * splits * programs() <= gpu.multiprocessors
            and problem.depth % (2 * splits * folds * _SHORTEST_SPLIT) == 0
        ):
            splits *= 2
    tokens = max(tokens, _FEWEST_COLUMNS // folds)

    count, resident = (
        1 + problem.is_gated,
        min(cdiv(programs() * splits, gpu.multiprocessors), _MOST_RESIDENT * (1 + (tokens <= 4))),
    )
    stage_bytes = BLOCK * (count * _ROWS * (problem.bits + problem.scale_bits) + folds * tokens * 16) / 8
    # With 4 bits, a double step makes a row's load a whole cache line, and halves the loop's own cost.
    is_double = problem.bits == 4 and folds * tokens <= 32 and problem.depth % (2 * BLOCK * folds * splits) == 0
    is_double &= not (problem.is_gated and folds > 1)
    is_double &= 3 * resident * 2 * stage_bytes <= _USABLE * gpu.shared_bytes
    step, stage_bytes = BLOCK * (1 + is_double), stage_bytes * (1 + is_double)
    while resident > 1 and 3 * resident * stage_bytes > _USABLE * gpu.shared_bytes:
        resident -= 1
    # A decoded tile that does not stay in registers passes through shared memory too.
    room = min(_USABLE * gpu.shared_bytes / resident, gpu.shared_bytes - _ROWS * step * 2)
    stages = min(max(int(room / stage_bytes), 1), _MOST_STAGES)
    row_bytes = problem.depth // splits * problem.bits // 8
    early = (
        min(_EARLY_BYTES // (count * problem.channels * splits), row_bytes) // 256 * 256 if row_bytes % 16 == 0 else 0
    )
    return Tiling(tokens, _ROWS // folds, folds, step, stages, early if problem.tokens <= tokens else 0, splits=splits)
