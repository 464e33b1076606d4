"""The function that transformers' attention modules call, and what a cache hands it."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from torchweld._hf.attention import kv_codes, latent
from torchweld._ir.specs import ACTIVATION_DTYPES, FP8
from torchweld._ops import functional
from torchweld._ops.attention import HEAD_SIZES
from torchweld._reference.attention import dequantized, softmax

WITH_MASKS = "torchweld"
PAGED = "torchweld_paged"  # transformers builds no mask for it, so the cache must say what is seen
NAMES = (WITH_MASKS, PAGED)


@dataclass(frozen=True)
class Cached:
    """Keys or values with what is needed to read them. A probe has shown that the model only passes them on."""

    tensor: Tensor
    scale: Tensor | None = None  # if the tensor holds the bytes of FP8 codes
    paging: tuple[Tensor, Tensor] | None = None  # the fields of `Paging`, if the tensor is a paged cache
    window: int | None = None
    whole_prompt: Tensor | None = None  # what the step has written, if that is one long prompt from its start

    def operand(self) -> Tensor:
        return self.tensor if self.scale is None else self.tensor.view(FP8)

    def to(self, device: torch.device) -> "Cached":
        """Layers that share a cache ask for this."""
        return replace(self, tensor=self.tensor.to(device))

    def plain(self, dtype: torch.dtype) -> Tensor:
        return self.tensor if self.scale is None else kv_codes.decode(self.tensor, self.scale, dtype)


def as_cached(tensor: Tensor | Cached) -> Cached:
    return tensor if isinstance(tensor, Cached) else Cached(tensor)


@dataclass(frozen=True)
class Unexpanded:
    """What the cache gave for a latent."""

    cached: Any


def unexpanded(latents: Any, rotary: Any) -> tuple[Unexpanded, Any]:
    """Stands in for a module's `expand_kv`."""
    return Unexpanded(latents), rotary


def wants_causal(module: torch.nn.Module, is_causal: bool | None) -> bool:
    return getattr(module, "is_causal", True) if is_causal is None else is_causal


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor | Cached | Unexpanded,
    value: Tensor | Cached,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """`s_aux` is transformers' name for sinks. Only with them does it return weights, if asked."""
    if isinstance(key, Unexpanded):
        latents, rotary = as_cached(key.cached), as_cached(value)
        if latents.paging is not None:
            return _latent_attention(module, query, latents, rotary, s_aux, scaling, softcap), None
        key, value = getattr(type(module), latent.EXPAND)(module, latents.plain(query.dtype), rotary.plain(query.dtype))
    keys, values, count = as_cached(key), as_cached(value), query.shape[2]
    if keys.paging is not None:
        tensors = (query, keys.operand(), values.operand(), keys.scale, values.scale, s_aux, *keys.paging)
        rows = functional.paged_attention(tensors, scaling, keys.window, softcap)
        return rows.unflatten(-1, (query.shape[1], -1)), None
    is_beyond_the_op = dropout or query.dtype not in ACTIVATION_DTYPES or kwargs.get("position_bias") is not None
    is_beyond_the_op = is_beyond_the_op or not values.tensor.shape[3] == query.shape[3] <= HEAD_SIZES[-1]
    causal = attention_mask is None and wants_causal(module, is_causal)
    if s_aux is not None and (is_beyond_the_op or kwargs.get("output_attentions")):  # SDPA has no sinks
        scores = _scores(query, keys.plain(query.dtype), scaling, softcap, kwargs.get("position_bias"))
        return _spelled_out(scores, values.plain(query.dtype), attention_mask, causal, s_aux, dropout)
    # transformers' own function warns that it returns no weights.
    if is_beyond_the_op or (kwargs.get("output_attentions") and softcap is None):
        plain = keys.plain(query.dtype), values.plain(query.dtype)
        if softcap is not None:  # that function has no soft cap, so the scores go in as a bias, beside queries of zero
            kwargs["position_bias"] = _scores(query, plain[0], scaling, softcap, kwargs.get("position_bias"))
            query = torch.zeros_like(query)
        return sdpa_attention_forward(module, query, *plain, attention_mask, dropout, scaling, is_causal, **kwargs)

    if keys.scale is not None and not kv_codes.has_fp8(query.device):
        keys, values = (replace(each, tensor=each.plain(query.dtype), scale=None) for each in (keys, values))
    k, v, scales = keys.operand(), values.operand(), (keys.scale, values.scale)
    if torch.is_autocast_enabled(query.device.type):
        query = query.to(torch.get_autocast_dtype(query.device.type))
    if keys.scale is None:
        k, v = k.to(query.dtype), v.to(query.dtype)
    if causal and count > 1:
        # These are the first tokens, though a static cache has more slots. So many products pay for widening once.
        k, v = (dequantized(each[:, :, :count], scale, query.dtype) for each, scale in zip((k, v), scales, strict=True))
        scales = (None, None)
    dense = (query, k, v, None, attention_mask, *scales, s_aux)
    (rows,) = functional.attention(dense, None, scaling, causal, None, softcap)
    return rows.unflatten(-1, (query.shape[1], -1)), None


def _latent_attention(
    module: torch.nn.Module,
    query: Tensor,
    latents: Cached,
    rotary: Cached,
    sinks: Tensor | None,
    scaling: float | None,
    softcap: float | None,
) -> Tensor:
    """Over a long prompt, absorbed products take two or three times the arithmetic of expanded ones."""
    size, rotary_size = query.shape[3], rotary.tensor.shape[3]
    scale, own = (
        scaling or size**-0.5,
        [each.whole_prompt for each in (latents, rotary) if each.whole_prompt is not None],
    )
    if not own or size not in HEAD_SIZES or latent.value_size(module, query, rotary_size) > size:
        paged = functools.partial(_over_latents, latents, rotary, sinks, scale, softcap)
        return latent.absorbed(module, query, rotary_size, paged)

    def dense(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        tensors = (q, k, v, None, None, None, None, sinks)
        return functional.attention(tensors, None, scale, True, latents.window, softcap)[0]

    own_latents, own_rotary = Cached(own[0], latents.scale), Cached(own[1], rotary.scale)
    return latent.expanded(module, query, own_latents.plain(query.dtype), own_rotary.plain(query.dtype), dense)


def _over_latents(
    latents: Cached, rotary: Cached, sinks: Tensor | None, scale: float, softcap: float | None, query: Tensor
) -> Tensor:
    assert latents.paging is not None
    tensors = (query, rotary.operand(), latents.operand(), rotary.scale, latents.scale, sinks, *latents.paging)
    return functional.paged_attention(tensors, scale, latents.window, softcap, is_latent=True)


def _scores(query: Tensor, keys: Tensor, scaling: float | None, softcap: float | None, bias: Tensor | None) -> Tensor:
    keys = keys.repeat_interleave(query.shape[1] // keys.shape[1], 1)
    scores = query @ keys.mT * (query.shape[3] ** -0.5 if scaling is None else scaling)
    capped = scores if softcap is None else softcap * torch.tanh(scores / softcap)
    return capped if bias is None else capped + bias


def _spelled_out(
    scores: Tensor, values: Tensor, mask: Tensor | None, causal: bool, sinks: Tensor, dropout: float
) -> tuple[Tensor, Tensor]:
    """The output and the weights."""
    if causal and scores.shape[2] > 1:
        mask = scores.new_ones(scores.shape[2:], dtype=torch.bool).tril()
    if mask is not None:
        scores = scores + mask if mask.is_floating_point() else scores.masked_fill(~mask, torch.finfo(scores.dtype).min)
    weights = torch.nn.functional.dropout(softmax(scores, sinks), dropout).to(values.dtype)
    heads = weights @ values.repeat_interleave(scores.shape[1] // values.shape[1], 1)
    return heads.transpose(1, 2).contiguous(), weights


for _name in NAMES:
    AttentionInterface.register(_name, attend)
AttentionMaskInterface.register(WITH_MASKS, sdpa_mask)
