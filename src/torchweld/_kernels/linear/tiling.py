"""How a linear op is split among programs. The numbers were measured on an H100, at Llama-3.1-8B's widths."""

import math
from typing import NamedTuple

from torchweld._ir.formats import BLOCK
from torchweld._ir.gpus import Gpu
from torchweld._kernels.common.operands import cdiv, next_power_of_2

_ROWS = 64  # of a tensor core's tile
_FEWEST_COLUMNS = 16  # with fewer, Triton takes the older instructions, whose operands lie otherwise
_MOST_FOLDS = 4  # a warp has 16 rows
_MOST_FOLDED_COLUMNS = 32  # with more, the products off the diagonal take as long as the weights' bytes
_EARLY_BYTES = 9_000_000  # as in `matmul/tiling.py`
_MOST_RESIDENT = 4  # programs, for their registers; twice as many with a few tokens
_USABLE = 0.9  # of shared memory, for pipelines
_MOST_EARLY_CODES = 512  # bytes of a channel
_SHORTEST_SPLIT = 1024  # of the depth


class Problem(NamedTuple):
    tokens: int
    channels: int  # that programs share out: of all weights, or of one if it gates the other
    depth: int
    bits: int  # of a code or value
    scale_bits: float  # of scales and zero points, for each input
    is_gated: bool
    is_activated: bool = False
    sums_in_order: bool = False  # step by step for any token count: no folds, splits or double steps


class Tiling(NamedTuple):
    tokens: int
    channels: int
    folds: int
    step: int  # of the depth, for each fold
    stages: int
    early_bytes: int  # of each channel, prefetched while the kernel before is finishing
    splits: int = 1  # of the depth, among programs; a second kernel sums them


# Only a batch-invariant op brings fp32 here. It has no tensor cores, and a larger tile would spill.
IN_FP32 = Tiling(_FEWEST_COLUMNS, _ROWS, 1, BLOCK, 1, 0)


def choose(problem: Problem, gpu: Gpu) -> Tiling:
    tokens, folds, splits = _shape(problem, gpu)
    resident = cdiv(_programs(problem, tokens, folds) * splits, gpu.multiprocessors)
    resident, count = min(resident, _MOST_RESIDENT * (1 + (tokens <= 4))), 1 + problem.is_gated
    stage_bytes = BLOCK * (count * _ROWS * (problem.bits + problem.scale_bits) + folds * tokens * 16) / 8
    # With 4 bits, a double step makes a row's load a whole cache line, and halves the loop's own cost.
    is_double = problem.bits == 4 and folds * tokens <= 32 and problem.depth % (2 * BLOCK * folds * splits) == 0
    is_double &= not (problem.is_gated and folds > 1) and 3 * resident * 2 * stage_bytes <= _USABLE * gpu.shared_bytes
    is_double &= not problem.sums_in_order
    step, stage_bytes = BLOCK * (1 + is_double), stage_bytes * (1 + is_double)
    while resident > 1 and 3 * resident * stage_bytes > _USABLE * gpu.shared_bytes:
        resident -= 1
    # A decoded tile that does not stay in registers passes through shared memory too.
    room = min(_USABLE * gpu.shared_bytes / resident, gpu.shared_bytes - _ROWS * step * 2)
    most_stages = 4 if problem.bits < 16 else 7 if folds == _MOST_FOLDS else 5
    stages = min(max(int(room / stage_bytes), 1), most_stages)
    row_bytes = problem.depth // splits * problem.bits // 8
    share = _EARLY_BYTES // (count * problem.channels * splits)
    early = min(share, row_bytes // 2) if problem.bits == 16 else min(share, row_bytes, _MOST_EARLY_CODES)
    prefetches = problem.tokens <= tokens and row_bytes % 16 == 0
    return Tiling(tokens, _ROWS // folds, folds, step, stages, early // 256 * 256 * prefetches, splits)


def _programs(problem: Problem, tokens: int, folds: int) -> int:
    return cdiv(problem.tokens, tokens) * cdiv(problem.channels, _ROWS // folds)


def _shape(problem: Problem, gpu: Gpu) -> tuple[int, int, int]:
    """The tokens, folds and splits that give every multiprocessor work."""
    most_tokens = (128 if gpu.large_shared_memory else 64) // (1 + problem.is_gated)
    tokens, folds, full = min(next_power_of_2(problem.tokens), most_tokens), 1, gpu.multiprocessors
    # Folds would multiply the tensor cores' work.
    if problem.bits < 16 and tokens >= _FEWEST_COLUMNS and not problem.sums_in_order:
        splits = _splits(problem, tokens, folds, full * (_MOST_RESIDENT if tokens <= 32 else 2))
        if splits > 1 or _programs(problem, tokens, folds) > full:
            return tokens, folds, splits
    while tokens > _MOST_FOLDED_COLUMNS // 2 and 2 * _programs(problem, tokens, folds) <= full:
        tokens //= 2
    if problem.sums_in_order:
        return max(tokens, _FEWEST_COLUMNS), folds, 1
    most_folds, wanted = min(_MOST_FOLDS, _MOST_FOLDED_COLUMNS // tokens, problem.depth // BLOCK), _MOST_RESIDENT * full
    if problem.bits == 16:  # they need no decoding
        wanted = full // 2
        if problem.depth % BLOCK == 0:  # so their loads have no mask, and no fold may pass the end
            most_folds = min(most_folds, math.gcd(problem.depth // BLOCK, _MOST_FOLDS))
    while 2 * folds <= most_folds and _programs(problem, tokens, folds) <= wanted:
        folds *= 2
    return max(tokens, _FEWEST_COLUMNS // folds), folds, _splits(problem, tokens, folds, full)


def _splits(problem: Problem, tokens: int, folds: int, most_programs: int) -> int:
    most = min(most_programs // _programs(problem, tokens, folds), problem.depth // folds // _SHORTEST_SPLIT)
    splits = 1
    while not problem.is_activated and 2 * splits <= most and problem.depth % (2 * splits * folds * BLOCK) == 0:
        splits *= 2
    return splits
