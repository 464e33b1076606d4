"""Attention ops for tests, and a float64 oracle that shares no code with the product."""

import dataclasses

import torch
import torch.nn.functional as F

from support.checks import relative_error
from torchweld._ir.specs import FP8, Attention


def make_attention(
    device="cpu",
    lengths=None,
    batch=2,
    heads=(4, 2),
    queries=1,
    slots=150,
    size=64,
    dtype=torch.float16,
    fp8=False,
    mask=None,
    causal=True,
    sinks=False,
    **fields,
):
    """Slots that no query may see hold NaN. Queries lie token by token, as they do in a model."""
    batch = batch if lengths is None else len(lengths)
    q = (1.5 * torch.randn(batch, queries, heads[0], size, device=device)).to(dtype).transpose(1, 2)
    k, v = (torch.randn(batch, heads[1], slots, size, device=device) for _ in "kv")
    if fp8:
        fields |= {"key_scale": torch.tensor([0.023], device=device), "value_scale": torch.tensor(0.031, device=device)}
        k, v = k / 0.023, v / 0.031
    if sinks:  # from one that hardly counts to one that takes most of the weight
        fields |= {"sinks": torch.linspace(7, -1, heads[0], device=device).to(dtype)}
    lengths = None if lengths is None else torch.tensor(lengths, device=device)
    mask = None if mask is None else MASKS[mask](batch, heads[0], queries, slots, dtype).to(device)
    spec = Attention(q, k, v, causal=causal, lengths=lengths, mask=mask, **fields)
    if mask is None or mask.dtype == torch.bool:
        used = (bias_of(spec) > -torch.inf).any(2).any(1)
        outside = (used.cumsum(1) == 0) | (used.flip(1).cumsum(1).flip(1) == 0)
        k, v = (each.masked_fill(outside[:, None, :, None], torch.nan) for each in (k, v))
    return dataclasses.replace(spec, keys=k.to(FP8 if fp8 else dtype), values=v.to(FP8 if fp8 else dtype))


def _padded(batch, heads, queries, slots, dtype):
    """As in a static cache with left padding. With many queries, the first of a padded row see nothing."""
    positions, slot = slots - 9 - queries + torch.arange(queries)[:, None], torch.arange(slots)
    return (slot <= positions) & (slot >= 13 * torch.arange(batch).view(-1, 1, 1, 1))


def _least_float(*sizes):
    seen = _padded(*sizes)
    seen[0, :, 0] = False  # PyTorch does not give that query zeros
    return torch.zeros(seen.shape, dtype=sizes[-1]).masked_fill(~seen, torch.finfo(sizes[-1]).min)


MASKS = {
    "padded": _padded,
    "holes": lambda batch, heads, queries, slots, dtype: torch.rand(batch, heads, queries, slots) < 0.6,
    "shared": lambda batch, heads, queries, slots, dtype: torch.arange(slots) % 7 != 3,
    "bias": lambda batch, heads, queries, slots, dtype: torch.randn(heads, queries, slots).to(dtype),
    "infinite": lambda *sizes: torch.where(_padded(*sizes), 0, -torch.inf).to(sizes[-1]),
    "least": _least_float,
}


def bias_of(spec):
    """[batch, heads or 1, queries, slots], in float64."""
    (batch, _, count, _), slots = spec.queries.shape, spec.keys.shape[2]
    bias = torch.zeros(batch, 1, count, slots, dtype=torch.float64, device=spec.queries.device)
    for row, length in enumerate([slots] * batch if spec.lengths is None else spec.lengths.tolist()):
        seen = torch.zeros_like(bias[0, 0], dtype=torch.bool)
        seen[:, :length] = True
        seen = seen.tril(length - count) if spec.causal else seen
        seen = seen.triu(length - count - spec.window + 1) if spec.window else seen
        bias[row, 0].masked_fill_(~seen, -torch.inf)
    if spec.mask is None:
        return bias
    return bias + spec.mask if spec.mask.is_floating_point() else torch.where(spec.mask, bias, -torch.inf)


def _operands(spec, dtype):
    """Codes are exact in any dtype, so their scales are left to the caller."""
    group = spec.queries.shape[1] // spec.keys.shape[1]
    k, v = (each.to(dtype).nan_to_num(0).repeat_interleave(group, 1) for each in (spec.keys, spec.values))
    scale = (spec.scale or k.shape[3] ** -0.5) * (1 if spec.key_scale is None else float(spec.key_scale))
    return spec.queries.to(dtype), k, v, scale, 1 if spec.value_scale is None else float(spec.value_scale)


def exact(spec):
    """One sequence at a time, to save memory."""
    (batch, heads, count, size), bias = spec.queries.shape, bias_of(spec)
    rows = [bias.new_zeros(0, count, heads * size)]
    for row in range(batch):
        own = {name: getattr(spec, name)[row : row + 1] for name in ("queries", "keys", "values")}
        q, k, v, scale, gain = _operands(dataclasses.replace(spec, **own), torch.float64)
        scores = q @ k.mT * scale
        scores = spec.softcap * torch.tanh(scores / spec.softcap) if spec.softcap else scores
        scores = scores + bias[row]
        kept = 1 if spec.sinks is None else (scores.logsumexp(-1, True) - spec.sinks.view(-1, 1, 1)).sigmoid()
        rows.append(((scores.softmax(-1) * kept).nan_to_num(0) @ v * gain).transpose(1, 2).flatten(2))
    return torch.cat(rows)


def assert_within_contract(rows, spec):
    """At most twice the error of PyTorch's own kernel. That has no soft cap, so its error is taken without one."""
    q, k, v, scale, gain = _operands(spec, spec.queries.dtype)
    bias = bias_of(spec)
    sees = (bias > torch.finfo(q.dtype).min).any(-1, keepdim=True)  # PyTorch's kernels differ on the other queries
    if spec.sinks is not None:  # as one more slot, of zeros
        k, v = (F.pad(each, (0, 0, 0, 1)) for each in (k, v))
        bias = F.pad(bias.to(q.dtype).expand(-1, q.shape[1], -1, -1), (0, 1))
        bias[..., -1] = spec.sinks[:, None]
    theirs = F.scaled_dot_product_attention(q, k, v, bias.to(q.dtype), scale=scale).where(sees, 0)
    sees = sees.expand_as(theirs).transpose(1, 2).flatten(2)
    uncapped = exact(dataclasses.replace(spec, softcap=None)).where(sees, 0)
    allowed = 2 * relative_error((theirs * gain).transpose(1, 2).flatten(2), uncapped)
    assert allowed < 4 * max(torch.finfo(q.dtype).eps, 1e-6)
    expected = exact(spec)
    assert (rows.shape, rows.dtype) == (expected.shape, q.dtype)
    assert relative_error(rows.where(sees, 0), expected.where(sees, 0)) <= allowed
    # Beside fp16's least float, a score in fp32 keeps 7 bits after the point.
    assert (rows - expected).where(~sees, 0).norm() <= 2**-6 * expected.where(~sees, 0).norm()
