"""Rotary position embedding, and the write to a cache."""

import torch
from torch import Tensor

from torchweld import _reference
from torchweld._ir.specs import CacheWrite, Norm, Producer, Quantize, RopeOp, RotateOp, Rotation, RowOp


def _heads(rows: Producer[Tensor]) -> Tensor:
    return _reference.run(RowOp(rows))["value"] if isinstance(rows, Norm) else rows.x


def _rotated(x: Tensor, rotation: Rotation[Tensor]) -> Tensor:
    inner, repeats = rotation.inner_dtype, rotation.repeats
    cos, sin = (
        each.to(inner).repeat_interleave(repeats, -1) if rotation.interleaved else each.to(inner).tile(repeats)
        for each in (rotation.cos, rotation.sin)
    )
    turning, rest = x[..., : cos.shape[-1]].to(inner), x[..., cos.shape[-1] :]
    axis, pairs = (-1, (-1, 2)) if rotation.interleaved else (-2, (2, -1))
    first, second = turning.unflatten(-1, pairs).unbind(axis)
    turned = turning * cos + torch.stack([-second, first], axis).flatten(-2) * sin
    return torch.cat([turned.to(rotation.rotated_dtype), rest.to(rotation.rotated_dtype)], -1)


def _store(new: Tensor, quant: Quantize[Tensor] | None, cache: Tensor, write: CacheWrite[Tensor]) -> Tensor:
    if quant is not None:
        new = _reference.run(RowOp(Producer(new), quant))["codes"]
    cache, stored = (each.view(torch.uint8) if quant else each for each in (cache, new))
    cache = cache.transpose(1, 2) if write.is_token_major else cache
    if write.rows is None:
        cache[: len(new), :, write.slots] = stored
    else:
        cache[write.rows, :, write.slots] = stored[:, :, 0]
    return new


def rotate(op: RotateOp[Tensor]) -> dict[str, Tensor]:
    return {
        name: _rotated(torch.cat([*map(_heads, op.leads[at::2]), _heads(rows)], 2), op.rotation)
        for at, (name, rows) in enumerate([("queries", op.queries), ("keys", op.keys)])
    }


def run(op: RopeOp[Tensor]) -> dict[str, Tensor]:
    write = op.write
    return {
        "queries": _rotated(_heads(op.queries), op.rotation),
        "keys": _store(_rotated(_heads(op.keys), op.rotation), op.key_quant, write.key_cache, write),
        "values": _store(write.values, op.value_quant, write.value_cache, write),
    }
