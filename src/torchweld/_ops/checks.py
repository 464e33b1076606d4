"""Checks of operands that all ops share."""

from collections.abc import Sequence

import torch
from torch import Tensor


def check_dtype(name: str, dtype: torch.dtype, allowed: Sequence[torch.dtype]) -> None:
    if dtype not in allowed:
        raise TypeError(f"{name} must be {' or '.join(map(str, allowed))}, but is {dtype}")


def check_operand(name: str, operand: Tensor, dtypes: Sequence[torch.dtype], beside: Tensor) -> None:
    check_dtype(name, operand.dtype, dtypes)
    if operand.device != beside.device:
        raise ValueError(f"{name} is on {operand.device}, but the input is on {beside.device}")


def check_shape(name: str, operand: Tensor, shape: Sequence[int]) -> None:
    if tuple(operand.shape) != tuple(shape):
        raise ValueError(f"{name} must have shape {list(shape)}, but has {list(operand.shape)}")
