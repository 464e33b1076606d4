"""The cache of a hybrid: pages for its attention layers, and a slot for each sequence's recurrent state."""

import contextlib
import copy
from array import array
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from transformers import Cache
from transformers.cache_utils import LinearAttentionLayer

from torchweld._hf.cache import PackedLayerCache, PagedCache
from torchweld._hf.decoder import Decoder
from torchweld._ir.recurrent import LOG_ROWS, log_row_size
from torchweld._reference import recurrent as reference

_KINDS = ("conv_states", "recurrent_states")
LOG = -1  # where a layer's recurrent states have the log of torchweld's op


class OneLayer:
    """Stands in for the whole cache inside a recurrent layer. It never looks at the index, so one graph serves all."""

    def __init__(self, layer: LinearAttentionLayer) -> None:
        self._layer = layer

    @property
    def layers(self) -> "OneLayer":
        return self

    def __getitem__(self, layer_idx: int) -> LinearAttentionLayer:
        return self._layer

    def has_previous_state(self, *args: Any, **kwargs: Any) -> bool:
        return True

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self._layer.conv_states[state_idx]

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self._layer.recurrent_states[state_idx]

    def is_recording_past(self, layer_idx: int) -> bool:
        return False

    def get_recurrent_states_to_keep(self, layer_idx: int) -> int:
        return 0

    def increase_count(self, *args: Any, **kwargs: Any) -> None:
        """The rows have no one length, and each is given its position."""

    def update_conv_state(self, conv_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Tensor:
        return self._layer.update_conv_state(conv_states, *args, **kwargs)

    def update_recurrent_state(self, recurrent_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Tensor:
        return self._layer.update_recurrent_state(recurrent_states, *args, **kwargs)


class _OwnIndex:
    """Of no use as a number, so a layer that does more than pass its index to the cache fails."""

    def __eq__(self, other: object = None) -> bool:
        raise TypeError("a recurrent layer computes with its index")

    __bool__, __hash__ = __eq__, None  # type: ignore[assignment]


@contextlib.contextmanager
def without_index(layer: Module) -> Iterator[None]:
    """Dynamo would compile a graph for each index that goes into brackets."""
    indices = {module: module.layer_idx for module in layer.modules() if "layer_idx" in vars(module)}
    for module in indices:
        vars(module)["layer_idx"] = _OwnIndex()
    try:
        yield
    finally:
        for module, index in indices.items():
            vars(module)["layer_idx"] = index


def _states(layers: dict[int, Any]) -> Iterator[tuple[tuple[int, str, int], Tensor]]:
    """Each tensor, after its layer, its kind and its number there."""
    for index, layer in layers.items():
        for kind in _KINDS:
            yield from (((index, kind, at), each) for at, each in getattr(layer, kind).items() if each is not None)


def _with_own_tables(layer: LinearAttentionLayer) -> LinearAttentionLayer:
    """A copy that can be given slots, while `layer` keeps its sample of a state."""
    own = copy.copy(layer)
    vars(own).update({kind: dict(getattr(layer, kind)) for kind in _KINDS})
    return own


class SlotCache(PagedCache):
    """A decode step's rows are the first slots, in order. So the model's own code updates them where they lie."""

    def __init__(self, parts: Decoder, device: torch.device) -> None:
        # With no attention, pages still tell sequences apart.
        samples = parts.cache_samples or [(torch.empty(1, 1, 1, 1, device=device),) * 2]
        super().__init__(PackedLayerCache, samples, [None] * len(samples))
        self.layers: list[Any]
        attending, self._first = iter(self.layers), dict(_states(parts.states))
        self._recurrent = {index: _with_own_tables(layer) for index, layer in parts.states.items()}
        self.layers = [self._recurrent.get(index) or next(attending) for index in range(len(parts.layers))]
        self.has_keys = bool(parts.cache_samples)
        self.slot_bytes = sum(each.nbytes for each in self._first.values())
        self.step_bytes = 2 * self.slot_bytes  # that a decode token moves, at least
        self.tokens: dict[int, array[int]] = {}  # of each sequence, by its first page
        self._pools: dict[tuple[int, str, int], Tensor] = {}

    def reserve_slots(self, count: int) -> None:
        """Unless it has them."""
        if not self._pools:
            self._pools = {key: each.new_zeros(count, *each.shape[1:]) for key, each in self._first.items()}

    def keep_only(self, first_pages: Collection[int]) -> None:
        self.tokens = {page: tokens for page, tokens in self.tokens.items() if page in first_pages}

    def release(self) -> None:
        super().release()
        for index, kind, at in self._pools:
            getattr(self.layers[index], kind)[at] = None
        self._pools = {}

    def clear_null_page(self) -> None:
        """Padding rows write to it from free slots. Every sequence starts anew after this."""
        super().clear_null_page()
        for pool in self._pools.values():
            pool.zero_()

    def show(self, rows: int) -> None:
        """The next forward gets this many slots."""
        for (index, kind, at), pool in self._pools.items():
            getattr(self.layers[index], kind)[at] = pool[:rows].detach()

    def move(self, source: int, slot: int) -> None:
        for pool in self._pools.values():
            pool[slot] = pool[source]

    def adopt(self, own: Cache, slot: int, pages: Tensor, slots: Tensor) -> None:
        """Copies the model's `own` cache of one sequence. `pages` and `slots` place each of its tokens."""
        states = dict(_states({index: own.layers[index] for index, _, _ in self._pools}))
        for key, pool in self._pools.items():
            if (states[key].shape, states[key].dtype) != (pool[:1].shape, pool.dtype):
                raise ValueError(f"the state of layer {key[0]} does not keep its shape and dtype")
            pool[slot] = states[key][0]
        self.direct(0, pages=pages, slots=slots)
        for layer, held in zip(self.layers, own.layers, strict=True):
            if isinstance(layer, PackedLayerCache):
                layer.write(held.keys, held.values)


def empty_log(states: Tensor) -> Tensor:
    return states.new_zeros(*states.shape[:2], LOG_ROWS, log_row_size(*states.shape[2:]))


class PackedSlotCache(SlotCache):
    """For torchweld's recurrent op, which finds each sequence's slot in a table."""

    def __init__(self, parts: Decoder, device: torch.device) -> None:
        super().__init__(parts, device)
        # The op has a row of channels for each tap.
        self._first = {key: each.mT if key[1] == "conv_states" else each for key, each in self._first.items()}
        self.step_bytes = self.slot_bytes + self.slot_bytes // (LOG_ROWS + 1)
        for index in parts.states:
            self._first[index, "recurrent_states", LOG] = log = empty_log(self._first[index, "recurrent_states", 0])
            self.slot_bytes += log.nbytes

    def apply_log(self, slot: int, rows: int) -> None:
        """Brings the slot's states up to date, in every layer."""
        for index in self._recurrent:
            state, log = (self._pools[index, "recurrent_states", at][slot] for at in (0, LOG))
            reference.apply_log(state, log[:, :rows])

    def direct_slots(self, spans: Tensor, counts: Tensor) -> None:
        """Tells the recurrent layers whose tokens the next forward has."""
        for (index, kind, at), pool in self._pools.items():
            getattr(self.layers[index], kind)[at] = pool
            vars(self.layers[index]).update(spans=spans, counts=counts)

    def clear_null_page(self) -> None:
        """Padding has no slot."""
        PagedCache.clear_null_page(self)
