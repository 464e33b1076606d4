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
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from torchweld._compat import hf
from torchweld._hf import architectures


@dataclass(frozen=True)
class Decoder:
    names: list[str]
    layers: list[Module]
    cache_samples: list[tuple[Tensor, Tensor]]
    chained: bool  # each layer's output goes to the next layer, and nothing else looks at it
    counts_slots: bool  # it takes positions from the cache's length, which padding would add to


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


def inspect_decoder(model: PreTrainedModel) -> Decoder:
    """Raises `NotPlain` if the model does not keep plain keys and values, once for each layer."""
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
    layers = list(stack)
    try:
        cache, chained = _watch(model, layers, opaque=True), True
    except (AttributeError, TypeError):
        try:
            cache, chained = _watch(model, layers, opaque=False), False
        except (AttributeError, TypeError) as error:
            raise NotPlain(f"it does not run on a plain cache ({error})") from error
    samples = [(layer.keys, layer.values) for layer in cache.layers]
    counts_slots = cache.asked_by_layer or not accepts(model, "position_ids")
    return Decoder([f"{name}.{index}" for index in range(depth)], layers, samples, chained, counts_slots)


def _watch(model: PreTrainedModel, layers: list[Module], opaque: bool) -> _WatchedCache:
    cache = _WatchedCache(config=model.config)
    if any(type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer) for layer in cache.layers):
        raise NotPlain("it keeps state other than attention's keys and values")
    calls: list[int] = []
    passed_on = LayerOutput()

    def forward(index: int, hidden_states: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal passed_on
        if opaque and index:
            if hidden_states is not passed_on:
                raise TypeError("a layer's input is not the output of the layer before it")
            (hidden_states,) = hidden_states.terms
        cache.in_layer = True
        output = type(layers[index]).forward(layers[index], hidden_states, *args, **kwargs)
        cache.in_layer = False
        calls.append(index)
        written = [cache.get_seq_length(other) for other in range(len(layers))]
        given_cache = any(argument is cache for argument in (*args, *kwargs.values()))
        if not given_cache or written != [int(other <= index) for other in range(len(layers))]:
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


def accepts(model: PreTrainedModel, keyword: str) -> bool:
    return keyword in inspect.signature(model.forward).parameters


def layer_names(model: PreTrainedModel) -> list[str]:
    """Of the largest stack of layers in any model."""
    stacks = [(name, each) for name, each in model.named_modules() if isinstance(each, torch.nn.ModuleList)]
    name, stack = max(stacks, key=lambda named: _size(named[1]), default=("", []))
    return [f"{name}.{index}" for index in range(len(stack))]


def _size(module: Module) -> int:
    return sum(each.numel() for each in module.state_dict().values())
