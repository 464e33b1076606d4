"""How tensors and dtypes reach a kernel."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

_VECTOR = 16  # the alignment that Triton specialises on

_DTYPES = {
    torch.float16: tl.constexpr(tl.float16),
    torch.bfloat16: tl.constexpr(tl.bfloat16),
    torch.float32: tl.constexpr(tl.float32),
}


class Rows(NamedTuple):
    """A matrix whose rows are `stride` elements apart."""

    pointer: Tensor
    stride: int


def triton_dtype(dtype: torch.dtype) -> tl.constexpr:
    return _DTYPES[dtype]


def aligned(tensor: Tensor) -> Tensor:
    """`tensor`, dense and on a vector boundary."""
    if tensor.is_contiguous() and tensor.data_ptr() % _VECTOR == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def as_rows(tensor: Tensor) -> Rows:
    """Rows that are aligned just as dense ones of their width would be.

    Alignment decides which thread holds which column, and with it the order of summation. Copying the
    rare input that differs gives a row the same bits wherever it lies.
    """
    width = tensor.shape[-1]
    if not tensor.is_contiguous():
        tensor = tensor.reshape(-1, width)
        stride, step = tensor.stride()
        same_alignment = math.gcd(stride, _VECTOR) == math.gcd(width, _VECTOR)
        if step == 1 and same_alignment and tensor.data_ptr() % _VECTOR == 0:
            return Rows(tensor, stride)
    return Rows(aligned(tensor), width)


@triton.jit
def load_row(rows: tl.tuple, row: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Columns of one row in fp32, with zeros past its end."""
    return tl.load(rows.pointer + row * rows.stride + columns, columns < WIDTH, 0.0).to(tl.float32)


@triton.jit
def round_to(value: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return value.to(DTYPE).to(tl.float32)
