"""Specs apart from their tensors, and as the text that a graph holds."""

import dataclasses
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import Node

from torchweld._ir import recurrent, specs, steps


@dataclasses.dataclass(frozen=True)
class Operand:
    """A tensor in a spec, by its place among a call's tensors. In a plan it has all that is the same on each call."""

    index: int
    dtype: torch.dtype = torch.float32
    shape: tuple[Any, ...] = ()  # None for a size that varies
    strides: tuple[int, ...] = ()  # if no size varies


_TENSORS = (torch.Tensor, Node, Operand)


def walk(spec: Any) -> Iterator[tuple[Any, str, Any]]:
    """Each field of `spec` and of the specs within it, as (its spec, its name, its value). A list gives each item."""
    for name, value in vars(spec).items():
        for item in value if isinstance(value, list | tuple) else [value]:
            yield spec, name, item
            if dataclasses.is_dataclass(item) and not isinstance(item, Operand):
                yield from walk(item)


def tensors_of(spec: Any) -> list[tuple[Any, str, Any]]:
    """Those of `walk` that stand for tensors."""
    return [each for each in walk(spec) if isinstance(each[2], _TENSORS)]


def mapped(spec: Any, function: Callable[[Any], Any]) -> Any:
    """`spec` with `function` of each tensor in its place. It is called in the order of `tensors_of`."""
    if isinstance(spec, _TENSORS):
        return function(spec)
    if isinstance(spec, list | tuple):
        return tuple(mapped(item, function) for item in spec)
    if dataclasses.is_dataclass(spec):
        kind: Any = type(spec)
        return kind(**{name: mapped(value, function) for name, value in vars(spec).items()})
    return spec


def split(spec: Any, first: Sequence[str] = ()) -> tuple[Any, list[Any]]:
    """`spec` with operands, and the tensors that they stand for. Those in the fields named `first` come first."""
    found = tensors_of(spec)
    order = sorted(range(len(found)), key=lambda place: found[place][1] not in first)
    indices = map(order.index, range(len(found)))
    return mapped(spec, lambda _: Operand(next(indices))), [found[place][2] for place in order]


def bind(spec: Any, tensors: Sequence[Any]) -> Any:
    """The inverse of `split`."""
    return mapped(spec, lambda operand: tensors[operand.index])


def _to_json(value: Any) -> dict[str, Any]:
    if isinstance(value, Operand):
        return {"Operand": value.index}
    if isinstance(value, steps.Program | torch.dtype):
        return {type(value).__name__: str(value).removeprefix("torch.")}
    changed = (field.name for field in dataclasses.fields(value) if getattr(value, field.name) is not field.default)
    return {type(value).__name__: [[name, getattr(value, name)] for name in changed]}


def _from_json(tagged: dict[str, Any]) -> Any:
    ((kind, content),) = tagged.items()
    leaves: dict[str, Any] = {"Operand": Operand, "Program": steps.parse, "dtype": vars(torch).get}
    return leaves[kind](content) if kind in leaves else (vars(recurrent) | vars(specs))[kind](**dict(content))


def to_text(spec: Any) -> str:
    """JSON with single quotes, since Inductor's C++ wrapper does not escape a string."""
    return json.dumps(spec, default=_to_json).replace('"', "'")


def from_text(text: str) -> Any:
    return json.loads(text.replace("'", '"'), object_hook=_from_json)
