"""Registration, and the checks that all ops share."""

import functools
import importlib.util
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from torchweld._kernels.target import may_launch_early, target_of
from torchweld._shortcuts import Shortcuts

# The low-level API: a call costs a quarter of what it does through `torch.library.custom_op`.
_LIBRARY = torch.library.Library("torchweld", "DEF")

LAUNCH_FLAG = "dependent_launch"  # every op takes it, as a keyword


def define(
    name: str, parameters: str, results: str, run: Callable[..., Any], fake: Callable[..., Any], *, replays: bool = True
) -> OpOverload:
    """Registers an op that has no derivative. Its first argument is a tensor on the device where it runs."""
    shortcuts = Shortcuts(run) if replays else lambda arguments, _: run(*arguments)

    def on_any_device(*arguments: Any, dependent_launch: bool = True) -> Any:
        if not arguments[0].is_cuda:
            return run(*arguments)
        starts_early = dependent_launch and may_launch_early.get()  # the op that calls this one has a say too
        token = may_launch_early.set(starts_early)
        try:
            with torch.cuda.device(arguments[0].get_device()):  # Triton launches there, wherever the tensors are
                return shortcuts(arguments, starts_early)
        finally:
            may_launch_early.reset(token)

    schema = f"{name}({parameters}, *, bool {LAUNCH_FLAG}=True) -> {results}"
    _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_fixed_stride_order))
    _LIBRARY.impl(name, on_any_device, "CompositeExplicitAutograd")
    torch.library.register_fake(f"torchweld::{name}", lambda *arguments, **_: fake(*arguments), lib=_LIBRARY)
    return getattr(torch.ops.torchweld, name).default


_capability = torch.cuda.get_device_capability


@functools.cache
def runs_kernels(device: torch.device, needs_fp8: bool) -> bool:
    """Whether an op on `device` runs as a GPU kernel. If not, it runs as its reference."""
    if device.type != "cuda":
        return False
    if importlib.util.find_spec("triton") is None:
        return fall_back(device, "ops", "Triton is not installed")
    capability = _capability(device)
    if needs_fp8 and capability < ((9, 4) if torch.version.hip else (8, 9)):
        return fall_back(device, "FP8 ops", "it has no FP8")
    return capability >= (8, 0) or fall_back(device, "ops", "it is older than sm_80")


def launches_early(device: torch.device) -> bool:
    """Whether a kernel on `device` can start up while the one before it drains."""
    return device.type == "cuda" and torch.cuda.is_available() and target_of(device).dependent_launch


@functools.cache
def is_measured(device: torch.device) -> bool:
    """Whether it is of the kind that the choices between our kernels and PyTorch's were timed on."""
    return not torch.version.hip and torch.cuda.get_device_capability(device) == (9, 0)


@functools.cache
def fall_back(device: torch.device, what: str, reason: str) -> bool:
    """Warns once, and answers that no kernel runs."""
    warnings.warn(f"torchweld's {what} run as plain, slow PyTorch on {device}: {reason}", stacklevel=2)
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
