"""How an experts op is split among programs. The numbers come from counts of bytes and registers, and are untimed."""

from typing import NamedTuple

from torchweld._ir.gpus import Gpu
from torchweld._kernels.common.operands import cdiv, next_power_of_2

MOST_UNSORTED = 256  # pairs; each program reads all their choices, and each pair has programs
CHANNELS = 64  # the rows of a tensor core's tile

_FEWEST_PAIRS = 16  # and its columns
_RESIDENT = 3  # programs on a multiprocessor, whose pipelines share its memory
_MOST_STAGES = 5


class Tiling(NamedTuple):
    pairs: int
    stages: int
    is_sorted: bool


def choose(pairs: int, experts: int, step_bytes: tuple[int, int], gpu: Gpu) -> Tiling:
    """`step_bytes` are those that a step of the depth reads, for one channel and for one pair."""
    is_sorted, (of_channel, of_pair) = pairs > MOST_UNSORTED, step_bytes
    most = max((128 if gpu.large_shared_memory else 64) * 128 // max(of_pair, 128), _FEWEST_PAIRS)
    # With room for twice an even share, most experts are read once.
    size = min(max(next_power_of_2(cdiv(2 * pairs, experts)), _FEWEST_PAIRS), most) if is_sorted else _FEWEST_PAIRS
    stages = gpu.shared_bytes // _RESIDENT // (CHANNELS * of_channel + size * of_pair)
    return Tiling(size, min(max(stages, 3 if gpu.large_shared_memory else 2), _MOST_STAGES), is_sorted)
