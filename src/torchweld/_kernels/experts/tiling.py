"""How an experts op is split among programs. The numbers come from counts of bytes and registers."""

from typing import NamedTuple

from torchweld._ir.gpus import Gpu
from torchweld._kernels.common.operands import cdiv, next_power_of_2

_ROWS = 64  # of a tensor core's tile
COLUMNS = 16  # and the fewest of its columns
LARGE = 128  # the pairs and the channels of the largest tile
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


class Tiling(NamedTuple):
    pairs: int
    channels: int
    warps: int
    stages: int
    folds: int = 1
    tail: int = 0  # the pairs of a narrower tile, for what is left of an expert's
    overlaps: bool = True


def are_few(tokens: int, choices: int, experts: int) -> bool:
    """Whether so few pairs share an expert that a sort would cost more than it saves."""
    return tokens == 1 or 4 * tokens * choices <= experts


def _stages(problem: Problem, rows: int, columns: int, gpu: Gpu, resident: int = _RESIDENT) -> int:
    """Three stages come before room for the `resident` programs, where one program can have that many."""
    stage_bytes = problem.step * (problem.stacks * rows * problem.bits + columns * problem.input_bits) // 8
    fitting = int(_USABLE * gpu.shared_bytes) // stage_bytes
    return min(max(fitting // resident, min(fitting, 3), 2), _MOST_STAGES)


def for_few(problem: Problem, tokens: int, gpu: Gpu) -> Tiling:
    slots = next_power_of_2(problem.choices) if problem.is_summed and problem.choices <= COLUMNS else 1
    rows, folds = tokens * (1 if slots > 1 else problem.choices), 1

    def can_fold(count: int) -> bool:
        stride = count * problem.step
        fits = problem.depth >= stride if problem.input_bits > 8 else problem.depth % stride == 0
        return fits and slots * count <= COLUMNS

    while can_fold(2 * folds) and rows * cdiv(problem.width, _ROWS // slots // folds) < 2 * gpu.multiprocessors:
        folds *= 2
    return Tiling(slots, _ROWS // slots // folds, 4, _stages(problem, _ROWS, COLUMNS, gpu), folds)


def for_many(problem: Problem, tokens: int, gpu: Gpu) -> Tiling:
    share = cdiv(tokens * problem.choices, problem.experts)
    if share > 48 and problem.suits_large_tiles and gpu.large_shared_memory:
        return Tiling(LARGE, LARGE, 8, min(_stages(problem, LARGE, LARGE, gpu, resident=1), 4), tail=32)
    # With room for twice an even share, most experts are read once. fp32 has no tensor cores, and would spill.
    pairs = min(max(next_power_of_2(2 * share), COLUMNS), COLUMNS if problem.input_bits == 32 else 64)
    channels = max(_ROWS, problem.group_size)
    return Tiling(pairs, channels, channels // 16, _stages(problem, channels, pairs, gpu))
