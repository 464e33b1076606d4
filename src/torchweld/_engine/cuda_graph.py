"""Records a step once and replays it."""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    output: Tensor  # each replay overwrites it

    def replay(self) -> Tensor:
        self.graph.replay()
        return self.output


def record(step: Callable[[], Tensor], device: torch.device, beside: Recording | None = None) -> Recording | None:
    """`step` runs a few times. If it depends on the host, there is a warning and no recording.

    It shares the memory of `beside`, so a replay of either may overwrite the output of the other.
    """
    with torch.cuda.device(device):
        step()  # compiling and tuning must not be recorded
        if _waits_for_gpu(step):
            warnings.warn("this model reads GPU values on the host, so it runs without CUDA graphs", stacklevel=2)
            return None
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=None if beside is None else beside.graph.pool()):
            output = step()
    return Recording(graph, output)


def _waits_for_gpu(step: Callable[[], Tensor]) -> bool:
    previous = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            step()
        finally:
            torch.cuda.set_sync_debug_mode(previous)
    return any("called a synchronizing" in str(warning.message) for warning in caught)
