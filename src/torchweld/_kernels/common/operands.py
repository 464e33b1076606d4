"""How tensors and dtypes reach a kernel, and the part of them that a program works on."""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchweld._ir.operands import Operand
from torchweld._kernels.common.launcher import ALIGNMENT, Pointer

_DTYPES = {torch.float16: tl.float16, torch.bfloat16: tl.bfloat16, torch.float32: tl.float32}


class Rows(NamedTuple):
    """A matrix whose rows are `stride` elements apart."""

    pointer: Any
    stride: Any


class Runs(NamedTuple):
    """A matrix of `length` rows, each for an equal run of a kernel's rows."""

    pointer: Any
    stride: Any
    length: Any


class Tile(NamedTuple):
    rows: tl.tensor  # [rows, 1], or a scalar
    columns: tl.tensor  # [1, block]
    start: tl.tensor  # the first column
    inside: tl.tensor  # the columns that exist
    row_count: tl.tensor


def cdiv(count: int, size: int) -> int:
    """Triton's own takes microseconds on the host."""
    return -(-count // size)


def next_power_of_2(count: int) -> int:
    return 1 << (count - 1).bit_length()


def constant(value: Any) -> tl.constexpr:
    """A compile-time constant, with Triton's dtype for PyTorch's."""
    return tl.constexpr(_DTYPES.get(value, value))


def constants(**values: Any) -> dict[str, tl.constexpr]:
    return {name: constant(value) for name, value in values.items()}


def _aligned(tensor: Tensor) -> tuple[Tensor]:
    if tensor.is_contiguous() and tensor.data_ptr() % ALIGNMENT == 0:
        return (tensor,)
    return (tensor.clone(memory_format=torch.contiguous_format),)


def _rows(tensor: Tensor) -> tuple[Tensor, int]:
    width = tensor.shape[-1]
    if not tensor.is_contiguous():
        tensor = tensor.reshape(-1, width)
        stride, step = tensor.stride()
        same_alignment = math.gcd(stride, ALIGNMENT) == math.gcd(width, ALIGNMENT)
        if step == 1 and same_alignment and tensor.data_ptr() % ALIGNMENT == 0:
            return tensor, stride
    return _aligned(tensor)[0], width


def pointer(operand: Operand | None, dtype: torch.dtype | None = None) -> Pointer | None:
    """For a tensor of one element, or one that the plan has made."""
    return None if operand is None else Pointer(operand.index, None, dtype)


def aligned(operand: Operand | None) -> Pointer | None:
    """For a tensor that is dense and on a vector boundary, or else is copied."""
    if operand is None:
        return None
    shape, strides = operand.shape, operand.strides  # a plan knows strides only if it knows every size
    is_dense = bool(strides) and all(step == math.prod(shape[axis + 1 :]) for axis, step in enumerate(strides))
    return Pointer(operand.index, _aligned, if_dense=(), has_layout=is_dense)


def as_rows(operand: Operand) -> Rows:
    """Rows that are aligned just as dense ones of their width would be.

    Alignment decides which thread holds which column, and with it the order of summation. Copying the
    rare input that differs gives a row the same bits wherever it lies.
    """
    return Rows(rows := Pointer(operand.index, _rows, if_dense=(operand.shape[-1],)), rows.stride(0))


def _runs(tensor: Tensor) -> tuple[Tensor, int, int]:
    return *_rows(tensor), tensor.numel() // tensor.shape[-1]


def as_runs(operand: Operand) -> Runs:
    return Runs(runs := Pointer(operand.index, _runs), runs.stride(0), runs.stride(1))


@triton.jit
def load_runs(runs: tl.tuple, tile: tl.tuple) -> tl.tensor:
    rows = tile.rows // (tile.row_count // runs.length)
    return tl.load(runs.pointer + rows * runs.stride + tile.columns, tile.inside, 0.0)


@triton.jit
def load_rows(rows: tl.tuple, tile: tl.tuple) -> tl.tensor:
    """In fp32, with zeros past the end of a row."""
    return tl.load(rows.pointer + tile.rows * rows.stride + tile.columns, tile.inside, 0.0).to(tl.float32)


@triton.jit
def load_after(rows: tl.tuple, tile: tl.tuple, LEAD: tl.constexpr) -> tl.tensor:
    """As `load_rows`, for rows that start at the tile's column `LEAD`."""
    if LEAD > 0:
        value = load_rows(rows, Tile(tile.rows, tile.columns - LEAD, 0, tile.inside & (tile.columns >= LEAD), 0))
    else:
        value = load_rows(rows, tile)
    return value


@triton.jit
def store_rows(pointer: tl.tensor, value: tl.tensor, tile: tl.tuple, STRIDE: tl.constexpr) -> None:
    tl.store(pointer + tile.rows * STRIDE + tile.columns, value, tile.inside)


@triton.jit
def magnitude_bits(value: tl.tensor) -> tl.tensor:
    """Integers that order like |value|. NaN is the largest, so a maximum cannot drop it."""
    return value.to(tl.int32, bitcast=True) & 0x7FFFFFFF
