"""Rounds an attention module's keys and values to FP8, as an FP8 cache would, with or without a cache.

Every transformers attention hands its keys, after RoPE, to the cache that it is given. So a hook gives it
a cache that rounds them first, and no model needs code of its own.
"""

import inspect
from typing import Any

import torch
from torch import Tensor

from torchweld import ops
from torchweld._fixed_buffers import FixedBuffers

_CACHE_KEYWORDS = ("cache", "past_key_values", "past_key_value", "layer_past")


class KVRounding(FixedBuffers):
    k_scale: Tensor | None
    v_scale: Tensor | None

    def __init__(self, k_scale: Tensor | None, v_scale: Tensor | None, keyword: str, position: int) -> None:
        """`keyword` and `position` locate the cache among the attention's arguments."""
        super().__init__()
        self.keyword, self.position = keyword, position
        self.register_buffer("k_scale", k_scale)
        self.register_buffer("v_scale", v_scale)

    def forward(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        return _rounded(keys, self.k_scale), _rounded(values, self.v_scale)


def _rounded(x: Tensor, scale: Tensor | None) -> Tensor:
    """Saturates, since some tools calibrate keys before RoPE."""
    if scale is None:
        return x
    rounded = (ops.quantize(x, ops.Quant(scale=scale))[0].float() * scale).to(x.dtype)
    return rounded + (x - x.detach()) if x.requires_grad else rounded


class _RoundingCache:
    def __init__(self, rounding: KVRounding, inner: Any) -> None:
        self.rounding, self.inner, self.was_updated = rounding, inner, False

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self.was_updated = True
        rounded = self.rounding(keys, values)
        return rounded if self.inner is None else self.inner.update(*rounded, *args, **kwargs)

    def get_seq_length(self, *args: Any) -> Any:
        return 0 if self.inner is None else self.inner.get_seq_length(*args)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name)


def cache_keyword(module: torch.nn.Module) -> str | None:
    return next((name for name in inspect.signature(module.forward).parameters if name in _CACHE_KEYWORDS), None)


def install(attention: torch.nn.Module, k_scale: Tensor | None, v_scale: Tensor | None) -> None:
    """A layer with no scales needs this too: Dynamo does not tell layers apart by their hooks."""
    keyword = cache_keyword(attention)
    if keyword is None or hasattr(attention, "kv_lora_rank"):
        kind = type(attention).__name__
        raise ValueError(f"the checkpoint has a k_scale and a v_scale for {kind}, which caches no keys and values")
    position = list(inspect.signature(attention.forward).parameters).index(keyword)
    attention.kv_rounding = KVRounding(k_scale, v_scale, keyword, position).eval()
    attention.register_forward_pre_hook(_wrap_cache, with_kwargs=True)
    attention.register_forward_hook(_check_updated, with_kwargs=True)


def _wrap_cache(attention: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    rounding = attention.kv_rounding
    if (position := rounding.position) < len(args):
        return (*args[:position], _RoundingCache(rounding, args[position]), *args[position + 1 :]), kwargs
    return args, {**kwargs, rounding.keyword: _RoundingCache(rounding, kwargs.get(rounding.keyword))}


def _check_updated(attention: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
    rounding = attention.kv_rounding
    cache = args[rounding.position] if rounding.position < len(args) else kwargs[rounding.keyword]
    if rounding.k_scale is not None and not cache.was_updated:
        raise ValueError(f"{type(attention).__name__} does not write to its cache, so its KV-cache scales do nothing")
