"""Calls an op from Python: through its plan if nothing is watching, or else as a registered op."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchweld import _compat
from torchweld._ir import operands
from torchweld._ops import registry
from torchweld._ops.family import Family

Build = Callable[..., Any]  # makes a spec from tensors, of which it reads only the dtypes, and then constants

_PLAIN = (Tensor, torch.nn.Parameter)


@functools.lru_cache(maxsize=4096)
def _planner(build: Build, dtypes: tuple[torch.dtype | None, ...], constants: tuple[Any, ...]) -> registry.Planner:
    index = itertools.count()
    op = build(*(dtype and operands.Operand(next(index), dtype) for dtype in dtypes), *constants)
    return registry.planner_of(operands.to_text(op))


@_compat.constant_while_tracing
def _encoded(build: Build, dtypes: tuple[torch.dtype | None, ...], constants: tuple[Any, ...]) -> str:
    """The registered op's name, its outputs' names and its spec. Dynamo would be slow to trace the making of them."""
    planner = _planner(build, dtypes, constants)
    name, outputs = planner.family.name_of(planner.op), planner.family.output_names(planner.op)
    return "|".join([name, " ".join(outputs), operands.to_text(planner.op)])


def unwatched(
    build: Build, tensors: Sequence[Tensor | None], constants: tuple[Any, ...]
) -> tuple[registry.Planner, list[Tensor]] | None:
    """A call's planner and its arguments, unless something must see the registered op."""
    if torch.compiler.is_compiling() or _compat.is_watched():
        return None
    dtypes: list[torch.dtype | None] = []
    present, records = [], torch.is_grad_enabled()
    for each in tensors:
        if each is None:
            dtypes.append(None)
        elif type(each) not in _PLAIN or each.is_neg() or each.is_meta or (records and each.requires_grad):
            return None
        else:
            present.append(each)
            dtypes.append(each.dtype)
    return _planner(build, tuple(dtypes), constants), present


def call(family: Family, build: Build, tensors: Sequence[Tensor | None], *constants: Any) -> list[Tensor]:
    """The outputs of `build(*tensors, *constants)`, which must use each tensor once. The first is not None."""
    if (direct := unwatched(build, tensors, constants)) is not None:
        return direct[0](*direct[1])
    present = [each for each in tensors if each is not None]
    dtypes = tuple([None if each is None else each.dtype for each in tensors])
    has_derivative = _compat.in_function_transform() or (
        torch.is_grad_enabled() and any([each.requires_grad for each in present])  # noqa: C419
    )
    if torch.compiler.is_compiling():
        from torch.fx.experimental.symbolic_shapes import guard_scalar  # it is slow to import

        constants = tuple([guard_scalar(each) if isinstance(each, int | float) else each for each in constants])
    name, outputs, spec = _encoded(build, dtypes, constants).split("|", 2)
    results = family.differentiable(build(*tensors, *constants)) if has_derivative else {}
    if any(output not in results for output in outputs.split()):
        arguments = [each.detach() for each in present] if has_derivative else present
        results = (
            dict(zip(outputs.split(), getattr(torch.ops.torchweld, name)(*arguments, spec=spec), strict=False))
            | results
        )
    return [results[output] for output in outputs.split()]
