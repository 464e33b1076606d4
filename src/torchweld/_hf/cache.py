"""The paged KV cache, and the faces that it shows a transformers model."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, CacheLayerMixin

from torchweld._compat.compiler import maybe_mark_dynamic
from torchweld._hf.attention.interface import Cached
from torchweld._ir.paging import NULL_PAGE, PAGE_SIZE

Samples = Sequence[tuple[Tensor, Tensor]]  # keys and values of any length, for each layer


class LayerCache(CacheLayerMixin):
    """One layer's keys and values, as pages.

    It can stand in for the whole cache inside its layer. `update` never looks at the layer's index, so
    one traced graph serves every layer.
    """

    is_compileable = True
    is_sliding = False  # a sliding window is left to the mask

    pages: Tensor  # [new tokens], where the next update writes
    slots: Tensor  # within those pages
    start: Tensor | int = 0  # tokens before the new ones

    def __init__(self, window: int | None) -> None:
        super().__init__()
        self.window, self.is_initialized = window, True

    def lazy_initialization(self, *args: Any, **kwargs: Any) -> None:
        """Nothing is left to set up."""

    def write(self, keys: Tensor, values: Tensor) -> None:
        """Of one token in each row, or of several in one row."""
        for cache, new in ((self.keys, keys), (self.values, values)):
            cache[self.pages, :, self.slots] = new[:, :, 0] if new.shape[2] == 1 else new[0].transpose(0, 1)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_max_length(), 0

    def get_seq_length(self, layer_index: int = 0) -> Tensor | int:
        return self.start


class PackedLayerCache(LayerCache):
    """For torchweld's attention, which reads the pages where they lie. Each token of the batch is a row."""

    table: Tensor
    sizes: Tensor
    expands = False  # the step is one prompt whose latents are worth expanding. It has a graph of its own.

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        self.write(keys, values)
        own_keys, own_values = (keys, values) if self.expands else (None, None)
        paged = Cached(self.keys, paging=(self.table, self.sizes), window=self.window, whole_prompt=own_keys)
        return paged, Cached(self.values, whole_prompt=own_values)

    def get_max_length(self) -> int:
        return 1


class PaddedLayerCache(LayerCache):
    """For a model's own attention, which gets a dense copy of each row's slots."""

    read_pages: Tensor  # [rows, slots]
    read_slots: Tensor

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        self.write(keys, values)
        return self._read(self.keys), self._read(self.values)

    def _read(self, cache: Tensor) -> Tensor:
        """[rows, heads, slots, size], contiguous as in transformers' caches, since some models `view` it."""
        heads = torch.arange(cache.shape[1], device=cache.device)
        return cache[self.read_pages[:, None], heads[:, None], self.read_slots[:, None]].contiguous()

    def get_max_length(self) -> int:
        return self.read_pages.shape[1]


class WholeLayerCache(LayerCache):
    """For one forward from an empty cache, which leaves its keys and values in tensors that were made for them."""

    is_compileable = False  # or transformers would build a mask where none is needed

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        self.keys.copy_(keys)
        self.values.copy_(values)
        return keys, values

    def get_max_length(self) -> int:
        return self.keys.shape[2]


def _group_layers(samples: Samples, windows: Sequence[int | None]) -> list[list[int]]:
    """Layers with one window, in groups of about one size. All groups draw on one pool, so layers must be alike."""
    kinds: dict[int | None, list[int]] = {}
    for layer, window in enumerate(windows):
        kinds.setdefault(window, []).append(layer)
    if len({(keys.shape, values.shape, keys.dtype) for keys, values in samples}) > 1:
        return [list(range(len(samples)))]
    size = min(map(len, kinds.values()))
    return [layers[first : first + size] for layers in kinds.values() for first in range(0, len(layers), size)]


class PagedCache(Cache):
    """A page holds PAGE_SIZE tokens of one group of layers, so a group with a window can give its pages back early."""

    def __init__(self, kind: type[LayerCache], samples: Samples, windows: Sequence[int | None]) -> None:
        super().__init__(layers=[kind(window) for window in windows])
        groups = _group_layers(samples, windows)
        self._groups = [[self.layers[index] for index in group] for group in groups]
        self.windows = tuple(
            windows[group[0]] if len({windows[index] for index in group}) == 1 else None for group in groups
        )
        self._samples = [samples[index] for index in groups[0]]
        self.page_bytes = PAGE_SIZE * sum(each[0, :, 0].nbytes for pair in self._samples for each in pair)
        self.page_count, self.tensor_count = 0, 2 * len(self._samples)

    def reserve(self, count: int) -> None:
        """Grows to `count` pages, one tensor at a time, and keeps what they hold."""
        for place, pair in enumerate(self._samples):
            sharers = [group[place] for group in self._groups if place < len(group)]
            for name, sample in zip(("keys", "values"), pair, strict=True):
                pages = sample.new_empty(count, sample.shape[1], PAGE_SIZE, sample.shape[3])
                if self.page_count:
                    pages[: self.page_count] = getattr(sharers[0], name)[: self.page_count]
                pages[NULL_PAGE] = 0  # masked slots are read from it, and a NaN there would spread
                maybe_mark_dynamic(pages, 0)
                for layer in sharers:
                    setattr(layer, name, pages)
            if pages.is_cuda and self.page_count * self.page_bytes > 1 << 30:
                torch.cuda.empty_cache()  # the allocator could not reuse the smaller tensors
        self.page_count = count

    def release(self) -> None:
        for layer in itertools.chain(*self._groups):
            layer.keys = layer.values = None
        self.page_count = 0

    def clear_null_page(self) -> None:
        for layer in self._groups[0] if self.page_count else ():
            layer.keys[NULL_PAGE], layer.values[NULL_PAGE] = 0, 0

    def read(self, block_tables: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Each layer's keys and values as [rows, heads, slots, size]. `block_tables` is [rows, blocks, groups]."""
        groups = {id(layer): index for index, group in enumerate(self._groups) for layer in group}
        for layer in self.layers:
            pages = block_tables[:, :, groups[id(layer)]]
            yield layer.keys[pages].transpose(1, 2).flatten(2, 3), layer.values[pages].transpose(1, 2).flatten(2, 3)

    def direct(self, group: int, **fields: Tensor | int) -> None:
        """Tells the layers of `group` where the next forward writes and reads."""
        for layer in self._groups[group]:
            vars(layer).update(fields)
