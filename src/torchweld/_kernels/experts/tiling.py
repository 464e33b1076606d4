"""How an experts op is split among programs. The numbers were measured on sm_90, in block FP8 and MXFP4."""

from typing import NamedTuple

from torchweld._ir.gpus import Gpu
from torchweld._kernels.common.operands import cdiv, next_power_of_2

_ROWS = 64  # of a tensor core's tile
COLUMNS = 16  # and the fewest of its columns
LARGE = 128  # the pairs and the channels of a large tile
_LEAST_DEPTH = 1024  # for large tiles; with less, memory idles too long while one is stored
_MOST_STAGES = 5
_RESIDENT = 3  # programs on a multiprocessor, so that one's start and end overlap another's loads
_USABLE = 0.85  # of shared memory, since scales need some too


class Problem(NamedTuple):
    experts: int
    choices: int
    width: int
    depth: int
    step: int  # of the depth
    stacks: int
    bits: int  # of a weight
    input_bits: int
    group_size: int  # of the epilogue, which a tile must hold whole
    is_summed: bool
    suits_large_tiles: bool
    has_one_step: bool = False  # for all token counts


class Tiling(NamedTuple):
    pairs: int
    channels: int
    warps: int
    stages: int
    folds: int = 1
    tail: int = 0  # the pairs of a narrower tile, for what is left of an expert's
    steps: int = 1  # that a turn of the loop takes at once


def are_few(tokens: int, choices: int, experts: int) -> bool:
    """Whether so few pairs share an expert that a sort would cost more than it saves."""
    return tokens == 1 or 2 * tokens * choices <= experts


def _stages(problem: Problem, rows: int, columns: int, gpu: Gpu, resident: int = _RESIDENT, steps: int = 1) -> int:
    """Three stages come before room for the `resident` programs, where one program can have that many."""
    stage_bytes = steps * problem.step * (problem.stacks * rows * problem.bits + columns * problem.input_bits) // 8
    fitting = int(_USABLE * gpu.shared_bytes) // stage_bytes
    most = 3 if problem.bits == 4 else 4 if resident == 1 else _MOST_STAGES  # decoding gains more from programs
    return min(max(fitting // resident, min(fitting, 3), 2), most)


def for_few(problem: Problem, tokens: int, gpu: Gpu) -> Tiling:
    slots = next_power_of_2(problem.choices) if problem.is_summed and problem.choices <= COLUMNS else 1
    rows, folds = tokens * (1 if slots > 1 else problem.choices), 1
    wanted = gpu.multiprocessors * (4 if problem.bits == 4 else 2)

    def can_fold(count: int) -> bool:
        stride = count * problem.step
        fits = problem.depth >= stride if problem.bits < problem.input_bits else problem.depth % stride == 0
        return fits and slots * count <= COLUMNS

    while can_fold(2 * folds) and rows * cdiv(problem.width, _ROWS // slots // folds) < wanted:
        folds *= 2
    return Tiling(slots, _ROWS // slots // folds, 4, _stages(problem, _ROWS, COLUMNS, gpu), folds)


def for_many(problem: Problem, tokens: int, gpu: Gpu) -> Tiling:
    share, is_alone = cdiv(tokens * problem.choices, problem.experts), problem.stacks == 1
    least = LARGE if is_alone or problem.bits == 4 else 48
    is_shallow = is_alone and problem.input_bits == 8 and problem.depth < _LEAST_DEPTH
    if share > least and problem.suits_large_tiles and gpu.large_shared_memory and not is_shallow:
        return _large(problem, gpu)
    # With room for twice an even share, most experts are read once. fp32 has no tensor cores, and would spill.
    pairs = min(max(next_power_of_2(2 * share), COLUMNS), COLUMNS if problem.input_bits == 32 else _ROWS)
    is_wide = pairs == _ROWS and is_alone and gpu.large_shared_memory
    channels, has_codes = max(LARGE if is_wide else _ROWS, problem.group_size), problem.input_bits == 8
    if pairs == _ROWS and channels >= LARGE and has_codes:
        warps = channels * problem.stacks // 32
        return Tiling(pairs, channels, warps, _stages(problem, channels, pairs, gpu, resident=1))
    # With 4 bits, a double step makes a row's load a whole cache line, and halves the loop's own cost.
    is_double = (problem.bits, problem.input_bits, pairs) == (4, 16, COLUMNS) and gpu.large_shared_memory
    steps = 2 if is_double and not problem.has_one_step else 1
    warps = channels // 32 if has_codes and channels >= LARGE else channels // 16
    stages = _stages(problem, channels, pairs, gpu, steps=steps)
    return Tiling(
        pairs, channels, warps, stages, tail=pairs // 2 * (pairs > COLUMNS and problem.bits == 4), steps=steps
    )


def _large(problem: Problem, gpu: Gpu) -> Tiling:
    if problem.bits > 4:
        return Tiling(LARGE, LARGE, 8, _stages(problem, LARGE, LARGE, gpu, resident=1), tail=_ROWS)
    if problem.stacks == 1:  # a decoded tile serves twice as many pairs
        return Tiling(2 * LARGE, LARGE, 8, 3, tail=_ROWS)
    channels = max(_ROWS, problem.group_size)  # of two programs on a multiprocessor, one decodes while one multiplies
    return Tiling(LARGE, channels, channels // 16, 2, tail=32)
