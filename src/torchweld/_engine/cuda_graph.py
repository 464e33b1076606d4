"""Records steps once and replays them."""

import warnings
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from torchweld import _compat


class CudaGraphs:
    """They share their memory, so an output lasts only until the next step."""

    def __init__(self, device: torch.device) -> None:
        # Only recordings use it, so its cuBLAS workspace comes from their memory, and no other code can free that.
        self._stream = torch.cuda.Stream(device)
        self._seen: set[Hashable] = set()
        self._graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, Tensor]] = {}

    def run(self, key: Hashable, step: Callable[[], Tensor]) -> Tensor:
        """The first step of a key runs as it is, since compiling must not be recorded. The second is recorded."""
        if key not in self._seen:
            output = step()
            self._seen.add(key)
            return output
        if key not in self._graphs:
            self._graphs[key] = self._record(step)
        graph, output = self._graphs[key]
        graph.replay()
        return output

    def clear(self) -> None:
        if self._graphs:
            torch.cuda.current_stream().synchronize()
            self._graphs.clear()

    def forget(self) -> None:
        """For when a step may have to compile again."""
        self.clear()
        self._seen.clear()

    def _record(self, step: Callable[[], Tensor]) -> tuple[torch.cuda.CUDAGraph, Tensor]:
        graph, pool = torch.cuda.CUDAGraph(), next((other.pool() for other, _ in self._graphs.values()), None)
        torch.cuda.current_blas_handle()  # each thread has its own, and a recording cannot make one
        with torch.cuda.stream(self._stream):
            graph.capture_begin(pool, capture_error_mode="thread_local")  # other threads may go on using the GPU
            try:
                output = step()
            finally:
                graph.capture_end()
        return graph, _compat.unowned(output)  # or each graph would keep logits of its own


def waits_for_gpu(step: Callable[[], object]) -> bool:
    previous = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            step()
        finally:
            torch.cuda.set_sync_debug_mode(previous)
    return any("called a synchronizing" in str(warning.message) for warning in caught)
