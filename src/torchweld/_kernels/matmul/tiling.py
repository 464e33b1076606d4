"""How a matmul is split among programs. The numbers were measured on an H100."""

from collections.abc import Callable
from typing import NamedTuple

from torchweld._ir.gpus import Gpu
from torchweld._kernels.common.operands import cdiv, next_power_of_2

_ROWS = 64  # of a tensor core's tile
_FEWEST_COLUMNS = 16
_EARLY_BYTES = 9_000_000  # of all programs; much more, and the kernel before waits behind them
_SHARED_BYTES = {True: 216_000, False: 60_000}  # for a multiprocessor's pipelines, by whether it has much
_MOST_STAGES = 10
_MOST_NARROW_STAGES = 12  # these fill over half of shared memory, so programs that start early cannot crowd together


class Problem(NamedTuple):
    tokens: int
    channels: int  # that programs share out: of all weights, or of one if it gates the other
    depth: int
    step: int  # of the depth
    is_gated: bool
    group_size: int  # of the epilogue, which a tile must hold whole
    is_exact: bool  # integer sums need no second set of registers
    is_blocked: bool = False  # so each step has scales of its own
    may_fold: bool = True  # which changes the order of a sum, as no other choice here does


class Tiling(NamedTuple):
    tokens: int
    channels: int
    folds: int
    warps: int
    stages: int
    early_bytes: int = 0  # of each channel, prefetched while the kernel before is finishing
    steps: int = 1  # that a turn of the loop takes


def choose(problem: Problem, gpu: Gpu) -> Tiling:
    tiling = _many_tokens(problem, gpu) if problem.tokens > 128 else _few_tokens(problem, gpu)
    may_spill = problem.is_gated and not gpu.is_measured  # two sums take more registers without sm_90's tensor cores
    if not problem.is_blocked or may_spill or problem.group_size or problem.tokens > 256:
        return tiling
    programs = cdiv(problem.tokens, tiling.tokens) * cdiv(problem.channels, tiling.channels)
    if problem.tokens <= _FEWEST_COLUMNS // 2 or problem.tokens > 128 or 2 * programs <= gpu.multiprocessors:
        tiling = _smallest_tiles(problem, gpu)
    # One step is too short to hide the load of the next one's scales.
    has_room = gpu.is_measured and problem.step <= 128 and not problem.is_gated
    if has_room and problem.depth % (2 * tiling.folds * problem.step) == 0:
        tiling = tiling._replace(stages=max(tiling.stages // 2, 3), steps=2)
    return tiling


def _few_tokens(problem: Problem, gpu: Gpu) -> Tiling:
    channels, folds = max(_ROWS, problem.group_size), 1
    tokens = min(max(next_power_of_2(problem.tokens), _FEWEST_COLUMNS), 64)

    def programs() -> int:
        return cdiv(problem.tokens, tokens) * cdiv(problem.channels, channels)

    # One program cannot draw twice its share of memory's speed, so no more than half the multiprocessors may idle.
    if 2 * programs() <= gpu.multiprocessors:
        if tokens <= 32 and _can_fold(problem, 2) and problem.group_size < _ROWS:
            channels, folds = _ROWS // 2, 2
            tokens = _FEWEST_COLUMNS // 2 if problem.tokens <= _FEWEST_COLUMNS // 2 else tokens
        elif tokens > _FEWEST_COLUMNS:
            tokens //= 2
    rows = folds * channels * (1 + problem.is_gated)
    resident = min(cdiv(programs(), gpu.multiprocessors), 2)
    room = _SHARED_BYTES[gpu.large_shared_memory] // resident
    most_stages = _MOST_NARROW_STAGES if tokens < _FEWEST_COLUMNS else _MOST_STAGES
    stages = min(max(room // ((rows + folds * tokens) * problem.step), 2), most_stages)
    early = min(_EARLY_BYTES // (programs() * rows // folds), problem.depth) // 256 * 256
    return Tiling(tokens, channels, folds, 4 * folds * channels // _ROWS, stages, early)


def _can_fold(problem: Problem, folds: int) -> bool:
    return problem.may_fold and problem.depth % (folds * problem.step) == 0


def _smallest_tiles(problem: Problem, gpu: Gpu) -> Tiling:
    """A second program on a multiprocessor works while the first scales a block, so tiles shrink until there is one."""
    tokens, folds = min(max(next_power_of_2(problem.tokens), _FEWEST_COLUMNS), 64), 1

    def programs() -> int:
        return cdiv(problem.tokens, tokens) * cdiv(problem.channels, _ROWS // folds)

    while programs() <= gpu.multiprocessors and tokens > _FEWEST_COLUMNS:
        tokens //= 2
    while programs() <= gpu.multiprocessors and folds < 4 and _can_fold(problem, 2 * folds):
        narrower = min(max(next_power_of_2(problem.tokens), _FEWEST_COLUMNS // (2 * folds)), 32 // (2 * folds))
        if narrower < min(tokens, problem.tokens) and 2 * programs() > gpu.multiprocessors:
            break  # each weight would be read twice as often
        tokens, folds = narrower, 2 * folds
    rows = _ROWS * (1 + problem.is_gated)
    room = _SHARED_BYTES[gpu.large_shared_memory] // ((rows + folds * tokens) * problem.step)
    stages = min(max(room, 2), 8 if programs() <= gpu.multiprocessors else 4)
    early = min(_EARLY_BYTES // (programs() * rows // folds), problem.depth) // 256 * 256
    return Tiling(tokens, _ROWS // folds, folds, 4, stages, early)


def _many_tokens(problem: Problem, gpu: Gpu) -> Tiling:
    stages = 4 if gpu.large_shared_memory else 2
    tiles = cdiv(problem.tokens, 256) * cdiv(problem.channels, 128)
    if problem.is_exact and gpu.large_shared_memory and tiles >= gpu.multiprocessors:
        return Tiling(256, 128, 1, 8, stages)
    return Tiling(128, _ROWS, 1, 4, stages)


class PersistentTiling(NamedTuple):
    tokens: int
    columns: int
    stages: int
    band: int  # tiles of tokens that go through the channels together
    warpgroups: int  # that multiply
    registers: int  # of their threads. With fewer than all, a program can start while a row kernel runs.


MOST_PERSISTENT_WEIGHTS = 4  # its kernel has parameters for so many
# Each with the time of one wave of its tiles when all multiprocessors work.
# That follows the bytes that a step moves through shared memory.
PERSISTENT = {
    PersistentTiling(256, 128, 4, 8, 2, 232): 1.0,
    PersistentTiling(192, 128, 4, 8, 3, 152): 0.79,
    PersistentTiling(128, 128, 6, 16, 2, 168): 0.55,
    PersistentTiling(128, 64, 8, 16, 2, 104): 0.43,
    PersistentTiling(64, 128, 8, 16, 1, 168): 0.5,
    PersistentTiling(64, 64, 12, 16, 1, 104): 0.35,
    PersistentTiling(64, 32, 14, 16, 1, 104): 0.3,
}
_LAUNCH_DEPTH = 600  # a second launch costs as much as a wave of the largest tiles through this depth


def choose_persistent(
    tokens: int, depth: int, channel_tiles: Callable[[int], int], gpu: Gpu
) -> list[tuple[PersistentTiling, int]]:
    """The launches that end first, each with its tokens. `channel_tiles` gives their count for a tile's columns.

    Where the last wave of large tiles would leave most multiprocessors idle, small ones take its tokens.
    """
    if tokens <= 2 * _ROWS:
        tilings = [each for each in PERSISTENT if each.tokens < tokens + _ROWS]
    else:
        tilings = [each for each in PERSISTENT if _ROWS < each.tokens <= tokens]

    def time(launches: list[tuple[PersistentTiling, int]]) -> float:
        return sum(
            PERSISTENT[each] * cdiv(cdiv(count, each.tokens) * channel_tiles(each.columns), gpu.multiprocessors) * depth
            + _LAUNCH_DEPTH
            for each, count in launches
        )

    large, choices = tilings[0], [[(each, tokens)] for each in tilings]
    across = channel_tiles(large.columns)
    in_waves = tokens // large.tokens * across // gpu.multiprocessors * gpu.multiprocessors // across * large.tokens
    if 0 < in_waves < tokens:
        choices += [[(large, in_waves), (each, tokens - in_waves)] for each in tilings[1:]]
    return min(choices, key=time)
