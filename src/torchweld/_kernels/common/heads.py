"""How a tensor of [batch, heads, rows, columns] reaches a kernel."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchweld._kernels.common.launcher import Pointer, View

_WIDEST_STRIDE = 2**23  # offsets within a step have 32 bits


class Heads(NamedTuple):
    pointer: Any
    batch_stride: Any
    head_stride: Any
    stride: Any


def in_place(tensor: Tensor) -> tuple[Tensor, int, int, int]:
    """A view for a tensor whose columns are dense. An axis of one element broadcasts."""
    batch, heads, rows, _ = tensor.shape
    batch_stride, head_stride, stride, _ = tensor.stride()
    return tensor, batch_stride if batch > 1 else 0, head_stride if heads > 1 else 0, stride if rows > 1 else 0


def plain_rows(tensor: Tensor) -> tuple[Tensor, int, int, int]:
    """A view of dense rows that start on two bytes, so that FP8 can be read in pairs. Missing axes broadcast."""
    if len(shape := tensor.shape) < 4:
        return plain_rows(tensor[(None,) * (4 - len(shape))])
    batch, heads, rows, _ = shape
    batch_stride, head_stride, stride, step = tensor.stride()
    is_odd = tensor.itemsize == 1 and (tensor.storage_offset() | batch_stride | head_stride | stride) % 2
    if step != 1 or is_odd or (stride >= _WIDEST_STRIDE and rows > 1):
        return in_place(tensor.clone(memory_format=torch.contiguous_format))
    return tensor, batch_stride if batch > 1 else 0, head_stride if heads > 1 else 0, stride if rows > 1 else 0


def as_heads(index: int, view: View = plain_rows, dtype: torch.dtype | None = None) -> Heads:
    heads = Pointer(index, view, dtype)
    return Heads(heads, *map(heads.stride, range(3)))


@triton.jit
def row_of(heads: tl.tuple, batch: tl.tensor, head: tl.tensor, index: tl.tensor) -> tl.tensor:
    offset = head.to(tl.int64) * heads.head_stride + index.to(tl.int64) * heads.stride
    return heads.pointer + batch.to(tl.int64) * heads.batch_stride + offset
