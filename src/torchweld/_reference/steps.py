"""Runs programs of `torchweld._ir.steps`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchweld._ir.steps import COMPARISONS, OPERAND, Program


def rounded(value: Tensor, dtype: torch.dtype) -> Tensor:
    return value.to(dtype).float()


def _like(value: Tensor, argument: Tensor | float) -> Tensor:
    return argument if isinstance(argument, Tensor) else value.new_full((), argument)


def _up_to_power_of_two(value: Tensor) -> Tensor:
    power = ((value.view(torch.int32) + 0x7FFFFF) & 0x7F800000).view(torch.float32)
    return torch.where(value.isnan(), value, power)


ARITHMETIC: dict[str, Callable[[Tensor, Any], Tensor]] = {
    "add": lambda value, argument: value + argument,
    "mul": lambda value, argument: value * argument,
    "div": lambda value, argument: value / argument,
    "min": lambda value, argument: value.clamp(max=argument),
    "max": lambda value, argument: value.clamp(min=argument),
    "true_div": lambda value, argument: value / _like(value, argument),
    "over": lambda value, argument: _like(value, argument) / value,
    "pow2": lambda value, _: _up_to_power_of_two(value),
    "rint": lambda value, _: value.round(),
    "float16": lambda value, _: rounded(value, torch.float16),
    "bfloat16": lambda value, _: rounded(value, torch.bfloat16),
}
_FUNCTIONS = ("square", "sqrt", "rsqrt", "log2", "exp2", "ceil", "floor")


def follow(program: Program, value: Tensor, operand: Tensor | float | None = None) -> Tensor:
    answer: Any = None
    for name, written in program.steps:
        argument: Any = operand if written == OPERAND else written
        if name in _FUNCTIONS:
            value = getattr(torch, name)(value)
        elif name in COMPARISONS:
            answer = getattr(torch, name)(value, argument)
        elif name in ("keep_if", "keep_unless"):
            value = torch.where(answer if name == "keep_if" else ~answer, value, argument)
        else:
            value = ARITHMETIC[name](value, argument)
    return value
