"""Brings a step's table to the device, at one address, so that a CUDA graph can replay the step."""

import warnings
from collections.abc import Callable, Hashable

import numpy as np
import torch
from torch import Tensor

from torchweld._compat.compiler import maybe_mark_dynamic
from torchweld._engine import cuda_graph

_FIRST_SIZE = 1 << 20


def send(rows: np.ndarray, target: Tensor) -> None:
    """Copies to the start of `target`, and does not wait for the device."""
    on_host = torch.from_numpy(rows)
    target[: len(rows)].copy_(on_host.pin_memory() if target.is_cuda else on_host, non_blocking=True)


class Staging:
    def __init__(self, device: torch.device, cuda_graphs: bool) -> None:
        self._device = device
        self.graphs = cuda_graph.CudaGraphs(device) if cuda_graphs else None
        self._reserve(_FIRST_SIZE)

    def run(self, table: np.ndarray, step: Callable[[Tensor], Tensor], key: Hashable | None = None) -> Tensor:
        """`step` of a tensor that starts with the int32s of `table`. Steps with one `key` must launch the same work."""
        if table.size > len(self._table):
            self._reserve(2 * table.size)
        send(table.ravel(), self._table)
        if self.graphs is None or key is None:
            return step(self._table)
        return self.graphs.run(key, lambda: step(self._table))

    def check_recordable(self, run: Callable[[], object]) -> None:
        """Does without graphs from now on if `run`, which is compiled already, waits for the GPU."""
        if self.graphs and cuda_graph.waits_for_gpu(run):
            warnings.warn("this model reads GPU values on the host, so it runs without CUDA graphs", stacklevel=2)
            self.graphs = None

    def drop_graphs(self) -> None:
        if self.graphs:
            self.graphs.clear()

    def _reserve(self, size: int) -> None:
        self.drop_graphs()
        self._table = torch.empty(size, dtype=torch.int32, device=self._device)
        maybe_mark_dynamic(self._table, 0)
