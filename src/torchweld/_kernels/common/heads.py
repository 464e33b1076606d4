"""How a tensor of [batch, heads, rows, columns] reaches a kernel."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

_WIDEST_STRIDE = 2**23  # offsets within a step have 32 bits


class Heads(NamedTuple):
    pointer: Tensor
    batch_stride: int
    head_stride: int
    stride: int


def as_heads(tensor: Tensor) -> Heads:
    """Its columns must be dense. An axis of one element broadcasts."""
    batch, heads, rows, _ = tensor.shape
    batch_stride, head_stride, stride, _ = tensor.stride()
    return Heads(tensor, batch_stride * (batch > 1), head_stride * (heads > 1), stride * (rows > 1))


def with_plain_rows(tensor: Tensor) -> Tensor:
    """Dense rows that start on two bytes, so that FP8 can be read in pairs."""
    *strides, step = tensor.stride()
    is_aligned = tensor.itemsize > 1 or not any(each % 2 for each in (tensor.storage_offset(), *strides))
    if step == 1 and is_aligned and (strides[2] < _WIDEST_STRIDE or tensor.shape[2] == 1):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def distinct_rows(mask: Tensor, slots: int) -> Tensor:
    """A mask with four axes, dense along the last, and of one element along those that repeat."""
    mask = mask[(None,) * (4 - mask.dim())]
    mask = mask[tuple(slice(None) if stride else slice(1) for stride in mask.stride()[:3])].expand(-1, -1, -1, slots)
    return mask if mask.stride(3) == 1 else mask.contiguous()


@triton.jit
def row_of(heads: tl.tuple, batch: tl.tensor, head: tl.tensor, index: tl.tensor) -> tl.tensor:
    offset = head.to(tl.int64) * heads.head_stride + index.to(tl.int64) * heads.stride
    return heads.pointer + batch.to(tl.int64) * heads.batch_stride + offset
