"""Rounds an attention module's keys and values to FP8, with or without a cache, and can cache the codes.

Every transformers attention hands its keys, after RoPE, to the cache that it is given. So a hook gives it
a cache that quantizes them first, and no model needs code of its own.
"""

import dataclasses
import inspect
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import (
    Cache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    StaticLayer,
    StaticSlidingWindowLayer,
)

from torchweld._compat import hf
from torchweld._hf.attention import kv_codes, latent
from torchweld._hf.attention.interface import NAMES, as_cached
from torchweld._ops.fixed_buffers import FixedBuffers

# These take their dtype from the first keys, and do no arithmetic.
_PLAIN_LAYERS = (DynamicLayer, DynamicSlidingWindowLayer, StaticLayer, StaticSlidingWindowLayer)
_CACHE_KEYWORDS = ("cache", "past_key_values", "past_key_value", "layer_past")


class KVRounding(FixedBuffers):
    k_scale: Tensor | None
    v_scale: Tensor | None
    caches_codes = False  # a cache that others read must hold the values themselves

    def __init__(self, k_scale: Tensor | None, v_scale: Tensor | None, keyword: str, position: int) -> None:
        """`keyword` and `position` locate the cache among the attention's arguments."""
        super().__init__()
        self.keyword, self.position = keyword, position
        self.register_buffer("k_scale", k_scale)
        self.register_buffer("v_scale", v_scale)

    def forward(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        return _rounded(keys, self.k_scale), _rounded(values, self.v_scale)


def _rounded(x: Tensor, scale: Tensor | None) -> Tensor:
    if scale is None:
        return x
    rounded = kv_codes.rounded(x, scale)
    return rounded + (x - x.detach()) if x.requires_grad else rounded


def _takes_codes(cache: Any, args: tuple[Any, ...], kwargs: dict[str, Any], may_start: bool) -> bool:
    """A layer keeps the dtype that it started with. The arguments are those of `update`, after the values."""
    layer = cache
    if isinstance(cache, Cache):  # else the index goes unread, so that all layers can share a graph
        index = args[0] if args else kwargs["layer_idx"]
        if index >= len(cache.layers):
            return may_start and cache.layer_class_to_replicate in _PLAIN_LAYERS
        layer = cache.layers[index]
    if getattr(layer, "is_initialized", False):
        return getattr(layer.keys, "dtype", None) == kv_codes.CODE_BYTES
    return may_start and type(layer) in _PLAIN_LAYERS


class _RoundingCache:
    def __init__(self, attention: Any, inner: Any) -> None:
        self.rounding, self.inner, self.was_updated = attention.kv_rounding, inner, False
        self.reads_codes = hf.attention_name(getattr(attention, "config", None)) in NAMES

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        self.was_updated = True
        scales = self.rounding.k_scale, self.rounding.v_scale
        needs_gradient = keys.requires_grad or values.requires_grad
        may_start = self.rounding.caches_codes and self.reads_codes and not needs_gradient
        if scales[0] is None or not _takes_codes(self.inner, args, kwargs, may_start):
            rounded = self.rounding(keys, values)
            return rounded if self.inner is None else self.inner.update(*rounded, *args, **kwargs)
        if needs_gradient:
            raise ValueError("this cache holds FP8 codes, which carry no gradient; load without fp8_cache=True")
        codes = kv_codes.encode(keys, scales[0]), kv_codes.encode(values, scales[1])
        stored = zip(self.inner.update(*codes, *args, **kwargs), scales, strict=True)
        cached = [dataclasses.replace(as_cached(each), scale=scale) for each, scale in stored]
        return tuple(cached) if self.reads_codes else tuple(each.plain(keys.dtype) for each in cached)

    def get_seq_length(self, *args: Any) -> Any:
        return 0 if self.inner is None else self.inner.get_seq_length(*args)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name)


def cache_codes(model: torch.nn.Module) -> bool:
    """Has new caches hold codes from now on. Returns whether any layer has the scales for that."""
    roundings = [each for each in model.modules() if isinstance(each, KVRounding) and each.k_scale is not None]
    for rounding in roundings:
        rounding.caches_codes = True
    return bool(roundings)


def cache_parameter(module: torch.nn.Module) -> str | None:
    return next((name for name in inspect.signature(module.forward).parameters if name in _CACHE_KEYWORDS), None)


def install(attention: torch.nn.Module, k_scale: Tensor | None, v_scale: Tensor | None) -> None:
    """A layer with no scales needs this too: Dynamo does not tell layers apart by their hooks."""
    keyword = cache_parameter(attention)
    if keyword is None or (hasattr(attention, "kv_lora_rank") and latent.EXPAND not in vars(attention)):
        kind = type(attention).__name__
        raise ValueError(f"the checkpoint has a k_scale and a v_scale for {kind}, which caches no keys and values")
    attention.kv_rounding = KVRounding(k_scale, v_scale, keyword, _position(attention, keyword)).eval()
    attention.register_forward_pre_hook(_wrap_cache, with_kwargs=True)
    attention.register_forward_hook(_check_updated, with_kwargs=True)


def find_caches_again(model: torch.nn.Module) -> None:
    """For a model that another transformers built, whose attention may have named its cache otherwise."""
    for attention in model.modules():
        rounding = getattr(attention, "kv_rounding", None)
        if isinstance(rounding, KVRounding) and (keyword := cache_parameter(attention)):
            rounding.keyword, rounding.position = keyword, _position(attention, keyword)


def _position(attention: torch.nn.Module, keyword: str) -> int:
    return list(inspect.signature(attention.forward).parameters).index(keyword)


def _wrap_cache(attention: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    rounding = attention.kv_rounding
    if (position := rounding.position) < len(args):
        return (*args[:position], _RoundingCache(attention, args[position]), *args[position + 1 :]), kwargs
    return args, {**kwargs, rounding.keyword: _RoundingCache(attention, kwargs.get(rounding.keyword))}


def _check_updated(attention: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
    rounding = attention.kv_rounding
    cache = args[rounding.position] if rounding.position < len(args) else kwargs[rounding.keyword]
    if rounding.k_scale is not None and not cache.was_updated:
        raise ValueError(f"{type(attention).__name__} does not write to its cache, so its KV-cache scales do nothing")
