"""A key-value cache of fixed capacity for a batch, with no state on the host between decode steps."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, CacheLayerMixin


class LayerCache(CacheLayerMixin):
    """One layer's keys and values, [rows, heads, capacity, head size].

    It can stand in for the whole cache inside its layer. `update` never looks at the layer's index, so
    one traced graph serves every layer.
    """

    is_compileable = True
    is_sliding = False  # a sliding window is left to the mask

    slots: Tensor  # where the next update writes
    start: Tensor | int

    def __init__(self, keys: Tensor, values: Tensor) -> None:
        super().__init__()
        self.keys, self.values = keys, values
        self.is_initialized = True

    def lazy_initialization(self, *args: Any, **kwargs: Any) -> None:
        """Nothing is left to set up."""

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        return self.keys.index_copy_(2, self.slots, keys), self.values.index_copy_(2, self.slots, values)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_max_length(), 0

    def get_seq_length(self, layer_index: int = 0) -> Tensor | int:
        return self.start

    def get_max_length(self) -> int:
        return self.keys.shape[2]


class BatchCache(Cache):
    def __init__(self, samples: Sequence[tuple[Tensor, Tensor]], rows: int, capacity: int) -> None:
        """`samples` holds keys and values of any length for each layer."""

        def allocate(sample: Tensor) -> Tensor:
            return sample.new_zeros(rows, sample.shape[1], capacity, sample.shape[3])

        super().__init__(layers=[LayerCache(allocate(keys), allocate(values)) for keys, values in samples])
        self.capacity = capacity

    def aim(self, slots: Tensor, start: Tensor | int) -> None:
        """The next forward writes to `slots`, the first of which is `start`."""
        for layer in self.layers:
            layer.slots, layer.start = slots, start

    def clear(self) -> None:
        """Unused slots are masked, but a NaN left in one would still spread."""
        torch._foreach_zero_(self._tensors())

    def take(self, source: "BatchCache", count: int, row: int, start: int) -> None:
        """Copies the first `count` slots of a cache with one row into `row`, from slot `start` on."""
        for own, given in zip(self._tensors(), source._tensors(), strict=True):
            own[row, :, start : start + count] = given[0, :, :count]

    def _tensors(self) -> list[Tensor]:
        return [tensor for layer in self.layers for tensor in (layer.keys, layer.values)]
