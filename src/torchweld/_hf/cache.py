"""Key-value caches of fixed capacity for a batch, with no state on the host between decode steps."""

from typing import Any

from torch import Tensor
from transformers.cache_utils import Cache, CacheLayerMixin

from torchweld._hf.attention.interface import Cached


class LayerCache(CacheLayerMixin):
    """One layer's keys and values, [rows, heads, capacity, head size], for a model's own attention.

    It can stand in for the whole cache inside its layer. `update` never looks at the layer's index, so
    one traced graph serves every layer.
    """

    is_compileable = True
    is_sliding = False  # a sliding window is left to the mask

    slots: Tensor  # where the next update writes, in every row
    start: Tensor | int  # the first of them

    def __init__(self, keys: Tensor, values: Tensor) -> None:
        super().__init__()
        self.keys, self.values = keys, values
        self.is_initialized = True

    def lazy_initialization(self, *args: Any, **kwargs: Any) -> None:
        """Nothing is left to set up."""

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        return self.keys.index_copy_(2, self.slots, keys), self.values.index_copy_(2, self.slots, values)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_max_length(), 0

    def get_seq_length(self, layer_index: int = 0) -> Tensor | int:
        return self.start

    def get_max_length(self) -> int:
        return self.keys.shape[2]


class RaggedLayerCache(LayerCache):
    """For torchweld's attention. Each row starts at its first slot, and has a length of its own."""

    def __init__(self, keys: Tensor, values: Tensor, window: int | None) -> None:
        super().__init__(keys, values)
        self.window = window
        self.rows: Tensor | None = None  # at decode, their indices; `slots` then has one for each
        self.lengths: Tensor | None = None

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        if self.rows is None:  # a prompt, which attends only to itself
            super().update(keys, values)
            return Cached(keys, window=self.window), Cached(values)
        self.keys[self.rows, :, self.slots] = keys[:, :, 0]
        self.values[self.rows, :, self.slots] = values[:, :, 0]
        return Cached(self.keys, lengths=self.lengths, window=self.window), Cached(self.values)


class BatchCache(Cache):
    def set_slots(self, **fields: Tensor | int | None) -> "BatchCache":
        """Tells each layer where the next forward writes."""
        for layer in self.layers:
            vars(layer).update(fields)
        return self

    def tensors(self) -> list[Tensor]:
        return [tensor for layer in self.layers for tensor in (layer.keys, layer.values)]
