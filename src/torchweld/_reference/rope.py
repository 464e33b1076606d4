"""Rotary position embedding, and the write to a cache."""

import torch
from torch import Tensor

from torchweld import _reference
from torchweld._ir.specs import CacheWrite, Norm, Producer, Quantize, RopeOp, Rotation, RowOp


def _rotated(rows: Producer[Tensor], rotation: Rotation[Tensor]) -> Tensor:
    x = _reference.run(RowOp(rows))["value"] if isinstance(rows, Norm) else rows.x
    cos, sin = (each.to(rotation.inner_dtype).tile(rotation.repeats) for each in (rotation.cos, rotation.sin))
    width, inner = cos.shape[-1], rotation.inner_dtype
    turning, first, second = x[..., :width].to(inner), x[..., : width // 2], x[..., width // 2 : width]
    turned = turning * cos + torch.cat([-second, first], -1).to(inner) * sin
    return torch.cat([turned.to(rotation.rotated_dtype), x[..., width:].to(rotation.rotated_dtype)], -1)


def _store(new: Tensor, quant: Quantize[Tensor] | None, cache: Tensor, write: CacheWrite[Tensor]) -> Tensor:
    if quant is not None:
        new = _reference.run(RowOp(Producer(new), quant))["codes"]
    cache, stored = (each.view(torch.uint8) if quant else each for each in (cache, new))
    if write.rows is None:
        cache[:, :, write.slots] = stored
    else:
        cache[write.rows, :, write.slots] = stored[:, :, 0]
    return new


def run(op: RopeOp[Tensor]) -> dict[str, Tensor]:
    write = op.write
    return {
        "queries": _rotated(op.queries, op.rotation),
        "keys": _store(_rotated(op.keys, op.rotation), op.key_quant, write.key_cache, write),
        "values": _store(write.values, op.value_quant, write.value_cache, write),
    }
