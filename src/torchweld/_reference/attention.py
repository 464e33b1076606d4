"""Attention. Where PyTorch's own can compute it, that is used, so that a CPU gives the same bits with either."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchweld._ir.specs import Attention


def dequantized(tensor: Tensor, scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    return tensor if scale is None else (tensor.float() * scale.reshape(())).to(dtype)


def has_plain_softmax(spec: Attention[Any]) -> bool:
    """As PyTorch's attention has."""
    return spec.softcap is None and spec.sinks is None


def through_pytorch(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float | None) -> Tensor:
    grouped = q.shape[1] != k.shape[1]
    with torch.autocast(q.device.type, enabled=False):
        heads = F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, scale=scale, enable_gqa=grouped)
    return heads.transpose(1, 2).flatten(2)


def attend(spec: Attention[Tensor], may_look: bool = False) -> Tensor:
    """`may_look` lets it save work by reading values on the host, which a GPU or a tracer could not bear."""
    (batch, heads, count, head_size), capacity = spec.queries.shape, spec.keys.shape[2]
    slots = capacity
    if spec.lengths is not None and may_look and batch:
        slots = int(spec.lengths.max().clamp(0, capacity))
    keys = dequantized(spec.keys[:, :, :slots], spec.key_scale, spec.queries.dtype)
    values = dequantized(spec.values[:, :, :slots], spec.value_scale, spec.queries.dtype)
    hides_nothing_else = spec.lengths is None and spec.mask is None and spec.window is None
    if 0 in (slots, spec.queries.numel()):
        rows = spec.queries.new_zeros(batch, count, heads * head_size)
    elif hides_nothing_else and has_plain_softmax(spec) and (not spec.causal or count in (1, slots)):
        rows = through_pytorch(spec.queries, keys, values, None, spec.causal and count > 1, spec.scale)
    else:
        rows = _masked(spec, keys, values, may_look)
    if spec.lengths is None:
        return rows
    return rows.masked_fill(((spec.lengths < 0) | (spec.lengths > capacity)).view(-1, 1, 1), torch.nan)


def _masked(spec: Attention[Tensor], keys: Tensor, values: Tensor, may_look: bool) -> Tensor:
    slots = keys.shape[2]
    seen, bias = _within_reach(spec, slots), spec.queries.new_zeros(())
    if spec.mask is not None:
        mask = torch.atleast_1d(spec.mask)[..., :slots]
        seen, bias = (seen, mask) if mask.is_floating_point() else (seen & mask, bias)
    bias = torch.where(seen, bias, -torch.inf)

    def compute(keys: Tensor, values: Tensor) -> Tensor:
        if has_plain_softmax(spec) and (bias.dtype == keys.dtype or (bias.is_cpu and bias.dtype == torch.float32)):
            return through_pytorch(spec.queries, keys, values, bias, False, spec.scale)
        return _spelled_out(spec, keys, values, bias)

    if may_look and (rows := compute(keys, values)).isfinite().all():
        return rows
    # The kernels read from the first slot that is seen to the last. A NaN outside would spread, even with no weight.
    count = seen.any(1, keepdim=True).any(2).cumsum(-1)
    is_last_or_later = count == count[..., -1:]
    unread = ((count == 0) | (is_last_or_later.cumsum(-1) > 1))[..., None]
    return compute(keys.masked_fill(unread, 0), values.masked_fill(unread, 0))


def _within_reach(spec: Attention[Tensor], slot_count: int) -> Tensor:
    """[batch or 1, 1, queries or 1, slots]."""
    count, device = spec.queries.shape[2], spec.queries.device
    slots = torch.arange(slot_count, device=device).view(1, 1, 1, -1)
    length = slot_count if spec.lengths is None else spec.lengths.view(-1, 1, 1, 1)
    if not spec.causal:
        return slots < length
    behind = length - count + torch.arange(count, device=device)[:, None] - slots
    return behind >= 0 if spec.window is None else (behind >= 0) & (behind < spec.window)


def softmax(scores: Tensor, sinks: Tensor | None) -> Tensor:
    """Of [batch, heads, queries, slots]. What a sink takes is missing from the sum of the weights."""
    if sinks is None:
        return scores.softmax(-1)
    column = sinks.to(scores.dtype)[:, None, None].expand(*scores.shape[:3], 1)
    return torch.cat([scores, column], -1).softmax(-1)[..., :-1]


def _spelled_out(spec: Attention[Tensor], keys: Tensor, values: Tensor, bias: Tensor) -> Tensor:
    queries = spec.queries.float().unflatten(1, (keys.shape[1], -1))
    scale = queries.shape[-1] ** -0.5 if spec.scale is None else spec.scale
    with torch.autocast(keys.device.type, enabled=False):
        scores = (queries @ keys.float()[:, :, None].mT).flatten(1, 2) * scale
        if spec.softcap is not None:
            scores = spec.softcap * torch.tanh(scores / spec.softcap)
        blind = (bias == -torch.inf).all(-1, keepdim=True)
        weights = softmax((scores + bias).masked_fill(blind, 0), spec.sinks).masked_fill(blind, 0)
        heads = (weights.unflatten(1, (keys.shape[1], -1)) @ values.float()[:, :, None]).flatten(1, 2)
    return heads.transpose(1, 2).flatten(2).to(spec.queries.dtype)
