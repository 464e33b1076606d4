"""Registration, and the checks that all ops share."""

import functools
import importlib.util
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

# The low-level API: a call costs a quarter of what it does through `torch.library.custom_op`.
_LIBRARY = torch.library.Library("torchweld", "DEF")


def define(name: str, signature: str, run: Callable[..., Any], fake: Callable[..., Any]) -> OpOverload:
    """Registers a functional op that has no derivative."""
    _LIBRARY.define(name + signature, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_fixed_stride_order))
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"torchweld::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.torchweld, name).default


@functools.cache
def runs_kernels(device: torch.device) -> bool:
    """Whether ops on `device` run as GPU kernels. If not, they run as their reference."""
    if device.type != "cuda":
        return False
    if torch.version.hip:
        obstacle = "AMD GPUs are not supported"
    elif torch.cuda.get_device_capability(device) < (8, 9):
        obstacle = f"{torch.cuda.get_device_name(device)} has no FP8"
    elif importlib.util.find_spec("triton") is None:
        obstacle = "Triton is not installed"
    else:
        return True
    warnings.warn(f"torchweld's ops run as plain, slow PyTorch on {device}: {obstacle}", stacklevel=2)
    return False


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
