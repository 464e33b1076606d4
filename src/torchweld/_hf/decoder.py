"""Learns how a decoder is built by watching one short forward, so that no model needs code of its own."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from transformers import DynamicCache, PreTrainedModel
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer, LinearAttentionLayer

from torchweld._compat import hf
from torchweld._hf import architectures


@dataclass(frozen=True)
class Decoder:
    names: list[str]
    layers: list[Module]
    cache_samples: list[tuple[Tensor, Tensor]]  # of the layers with keys and values
    chained: bool  # each layer's output goes to the next layer, and nothing else looks at it
    counts_slots: bool  # it takes positions from the cache's length, which padding would add to
    states: dict[int, LinearAttentionLayer]  # by index, of the layers that keep recurrent state and no keys


class NotPlain(ValueError):
    """The model is no stack of layers that each cache their own keys and values. The message says how."""


class LayerOutput:
    """A layer's output on its way to the next layer. It is of no use as a tensor, so a model that peeks fails."""

    __slots__ = ("is_partial", "terms")

    def __init__(self, *terms: Tensor, is_partial: bool = False) -> None:
        self.terms = terms
        self.is_partial = is_partial  # the last term is yet to be summed over the ranks


@contextlib.contextmanager
def rerouted(layers: Sequence[Module], forward: Callable[..., Any]) -> Iterator[None]:
    """Inside the block, calling layer i runs `forward(i, ...)`."""
    for index, layer in enumerate(layers):
        vars(layer)["forward"] = functools.partial(forward, index)
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["forward"]


class _WatchedCache(DynamicCache):
    in_layer = asked_by_layer = False

    def get_seq_length(self, *args: Any, **kwargs: Any) -> int:
        self.asked_by_layer |= self.in_layer
        return super().get_seq_length(*args, **kwargs)


class _WatchedLayers(list[Any]):
    def __init__(self, layers: Sequence[Any]) -> None:
        super().__init__(layers)
        self.reached: set[object] = set()

    def __getitem__(self, index: Any) -> Any:
        self.reached.add(index)
        return super().__getitem__(index)


def inspect_decoder(model: PreTrainedModel, for_steps: bool = False) -> Decoder:
    """Raises `NotPlain` unless each layer keeps plain keys and values.

    With `for_steps`, a layer may keep recurrent state instead, and the last ones may be handed an earlier one's.
    """
    depth = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    if depth is None:
        raise NotPlain("its config does not count its layers")
    if depth < 1:
        raise ValueError(f"num_hidden_layers must be 1 or more, but is {depth}")
    (text,) = architectures.text_stacks(model)  # a vision tower may be as deep
    lists = {module for module in text.modules() if isinstance(module, torch.nn.ModuleList)}
    stacks = [(n, m) for n, m in model.named_modules() if m in lists and len(m) == depth]
    if not stacks or not hf.compiles_whole(model):
        raise NotPlain("transformers cannot compile it with a cache of fixed size")
    name, stack = max(stacks, key=lambda named: _size(named[1]))
    layers, cached = list(stack), hf.own_layers(DynamicCache(config=model.config))
    kinds = set(map(type, cached))
    has_state = for_steps and LinearAttentionLayer in kinds
    if len(cached) < depth and (has_state or not for_steps):
        raise NotPlain("its layers do not each write their own keys and values once")
    if kinds - {DynamicLayer, LinearAttentionLayer if has_state else DynamicSlidingWindowLayer}:
        raise NotPlain("it keeps state other than attention's keys and values")
    try:
        cache, chained = _watch(model, layers, opaque=True), True
    except (AttributeError, TypeError):
        try:
            cache, chained = _watch(model, layers, opaque=False), False
        except (AttributeError, TypeError) as error:
            raise NotPlain(f"it does not run on a plain cache ({error})") from error
    states = {index: layer for index, layer in enumerate(cache.layers) if isinstance(layer, LinearAttentionLayer)}
    samples = [(layer.keys, layer.values) for index, layer in enumerate(cache.layers) if index not in states]
    counts_slots = cache.asked_by_layer or (bool(samples) and not accepts(model, "position_ids"))
    return Decoder([f"{name}.{index}" for index in range(depth)], layers, samples, chained, counts_slots, states)


def _watch(model: PreTrainedModel, layers: list[Module], opaque: bool) -> _WatchedCache:
    cache = _WatchedCache(config=model.config)
    cache.layers = hf.own_layers(cache)
    attending = [index for index, layer in enumerate(cache.layers) if not isinstance(layer, LinearAttentionLayer)]
    if has_state := len(attending) < len(cache.layers):
        cache.layers = _WatchedLayers(cache.layers)
    calls: list[int] = []
    passed_on = LayerOutput()

    def forward(index: int, hidden_states: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal passed_on
        if opaque and index:
            if hidden_states is not passed_on:
                raise TypeError("a layer's input is not the output of the layer before it")
            (hidden_states,) = hidden_states.terms
        cache.in_layer = True
        if has_state:
            cache.layers.reached.clear()
        output = type(layers[index]).forward(layers[index], hidden_states, *args, **kwargs)
        cache.in_layer = False
        calls.append(index)
        if has_state and cache.layers.reached - {index}:
            raise NotPlain("its layers read one another's state")
        written = [cache.get_seq_length(other) for other in attending]
        given_cache = any(argument is cache for argument in (*args, *kwargs.values()))
        if not given_cache or written != [int(other <= index) for other in attending]:
            raise NotPlain("its layers do not each write their own keys and values once")
        if opaque and not isinstance(output, Tensor):
            raise TypeError("a layer returns more than its hidden states")
        passed_on = LayerOutput(output)
        return passed_on if opaque and index < len(layers) - 1 else output

    with torch.no_grad(), rerouted(layers, forward):
        token = torch.zeros(1, 1, dtype=torch.long, device=model.device)
        model(input_ids=token, use_cache=True, **{hf.cache_keyword(model): cache})
    if calls != list(range(len(layers))):
        raise NotPlain("its layers do not run once each, in order")
    return cache


def has_recurrent_state(model: PreTrainedModel) -> bool:
    return any(isinstance(layer, LinearAttentionLayer) for layer in DynamicCache(config=model.config).layers)


def accepts(model: PreTrainedModel, keyword: str) -> bool:
    return keyword in inspect.signature(model.forward).parameters


def layer_names(model: PreTrainedModel) -> list[str]:
    """Of the largest stack of layers in any model."""
    stacks = [(name, each) for name, each in model.named_modules() if isinstance(each, torch.nn.ModuleList)]
    name, stack = max(stacks, key=lambda named: _size(named[1]), default=("", []))
    return [f"{name}.{index}" for index in range(len(stack))]


def _size(module: Module) -> int:
    return sum(each.numel() for each in module.state_dict().values())
