"""Runs formulas of `torchweld._ir.formulas`."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchweld._ir.formulas import parse
from torchweld._reference.steps import ARITHMETIC


def _where(answer: Tensor, *choices: Tensor | float) -> Tensor:
    """Two numbers would take the default dtype."""
    first, second = (
        each if isinstance(each, Tensor) else answer.new_full((), each, dtype=torch.float32) for each in choices
    )
    return torch.where(answer, first, second)


_OPS: dict[str, Callable[..., Tensor]] = {"silu": F.silu, "sub": lambda value, other: value - other, "where": _where}


def evaluate(formula: str, x: Tensor, up: Tensor | None = None) -> Tensor:
    """In fp32."""
    values: dict[Any, Any] = {"x": x.float(), "up": None if up is None else up.float()}
    for index, (op, operands) in enumerate(parse(formula)):
        given: list[Any] = [values[each] if isinstance(each, str) else each for each in operands]
        if op in ARITHMETIC:
            result = ARITHMETIC[op](given[0], given[1] if len(given) > 1 else None)
        else:
            result = (_OPS.get(op) or getattr(torch, op))(*given)
        values[f"v{index}"] = result
    return result
