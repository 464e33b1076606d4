"""Registration, and the checks that all ops share."""

import contextvars
import functools
import importlib.util
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from torchweld import _compat
from torchweld._compat import OpOverload
from torchweld._ir import gpus
from torchweld._ir.context import holding
from torchweld._ir.gpus import Needs
from torchweld._ir.shortcuts import Shortcuts
from torchweld._ir.specs import FP8
from torchweld._kernels.common.target import may_launch_early

# The low-level API: a call costs a quarter of what it does through `torch.library.custom_op`.
_LIBRARY = torch.library.Library("torchweld", "DEF")

LAUNCH_FLAG = "dependent_launch"  # every op takes it, as a keyword

_only_references = contextvars.ContextVar("torchweld_only_references", default=False)


def as_references(is_on: bool = True) -> AbstractContextManager[None]:
    """Inside the block no op runs a kernel of ours, so that its result can be held against one's."""
    return holding(_only_references, is_on)


def only_references() -> bool:
    return _only_references.get()


def define(
    name: str, parameters: str, results: str, run: Callable[..., Any], fake: Callable[..., Any], *, replays: bool = True
) -> OpOverload:
    """Registers an op that has no derivative. Its first argument is a tensor on the device where it runs."""
    shortcuts = Shortcuts(run) if replays else lambda arguments, _: run(*arguments)

    def on_any_device(*arguments: Any, dependent_launch: bool = True) -> Any:
        if not arguments[0].is_cuda or only_references():
            return run(*arguments)
        starts_early = dependent_launch and may_launch_early.get()  # the op that calls this one has a say too
        token = may_launch_early.set(starts_early)  # `holding` would add to every call's time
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


@functools.cache
def runs_kernels(device: torch.device, needs_fp8: bool) -> bool:
    """Whether an op on `device` runs as a GPU kernel. If not, it runs as its reference."""
    if (gpu := gpus.installed(device)) is None:
        return False
    if importlib.util.find_spec("triton") is None:
        return fall_back(device, "ops", "Triton is not installed")
    lack = gpu.lack(Needs.FP8 if needs_fp8 else Needs.KERNELS)
    return lack is None or fall_back(device, "FP8 ops" if needs_fp8 else "ops", lack)


def is_measured(device: torch.device) -> bool:
    gpu = gpus.installed(device)
    return gpu is not None and gpu.is_measured


def native_fp8(device: torch.device) -> torch.dtype:
    gpu = gpus.installed(device)
    return FP8 if gpu is None else gpu.native_fp8


@functools.cache
def fall_back(device: torch.device, what: str, reason: str) -> bool:
    """Warns once, and answers that no kernel runs."""
    warnings.warn(f"torchweld's {what} run as plain, slow PyTorch on {device}: {reason}", stacklevel=2)
    return False


def needs_derivative(arguments: Iterable[Any]) -> bool:
    """In either direction, or under a function transform. A registered op would drop it."""
    if torch.is_grad_enabled() and any(isinstance(each, Tensor) and each.requires_grad for each in arguments):
        return True
    return _compat.in_function_transform()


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
