"""How tensors and dtypes reach a kernel, and the part of them that a program works on."""

import functools
import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

ALIGNMENT = 16  # what Triton specialises addresses and integers on

_DTYPES = {torch.float16: tl.float16, torch.bfloat16: tl.bfloat16, torch.float32: tl.float32}


class Rows(NamedTuple):
    """A matrix whose rows are `stride` elements apart."""

    pointer: Tensor
    stride: int


class Tile(NamedTuple):
    rows: tl.tensor  # [rows, 1], or a scalar
    columns: tl.tensor  # [1, block]
    start: tl.tensor  # the first column
    inside: tl.tensor  # the columns that exist
    row_count: tl.tensor


@functools.lru_cache(maxsize=None, typed=True)
def constexprs(*values: Any) -> tuple[tl.constexpr, ...]:
    """Compile-time constants, with Triton's dtypes for PyTorch's."""
    return tuple(tl.constexpr(_DTYPES.get(value, value)) for value in values)


def aligned(tensor: Tensor | None) -> Tensor | None:
    """`tensor`, dense and on a vector boundary."""
    if tensor is None or (tensor.is_contiguous() and tensor.data_ptr() % ALIGNMENT == 0):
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
        same_alignment = math.gcd(stride, ALIGNMENT) == math.gcd(width, ALIGNMENT)
        if step == 1 and same_alignment and tensor.data_ptr() % ALIGNMENT == 0:
            return Rows(tensor, stride)
    dense = aligned(tensor)
    assert dense is not None
    return Rows(dense, width)


@triton.jit
def load_rows(rows: tl.tuple, tile: tl.tuple) -> tl.tensor:
    """In fp32, with zeros past the end of a row."""
    return tl.load(rows.pointer + tile.rows * rows.stride + tile.columns, tile.inside, 0.0).to(tl.float32)


@triton.jit
def store_rows(pointer: tl.tensor, value: tl.tensor, tile: tl.tuple, STRIDE: tl.constexpr) -> None:
    tl.store(pointer + tile.rows * STRIDE + tile.columns, value, tile.inside)


@triton.jit
def magnitude_bits(value: tl.tensor) -> tl.tensor:
    """Integers that order like |value|. NaN is the largest, so a maximum cannot drop it."""
    return value.to(tl.int32, bitcast=True) & 0x7FFFFFFF
