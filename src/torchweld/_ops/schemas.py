"""An op's arguments are the fields of its specs, in order, and then `store_value`."""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from torchweld._ir.specs import T, Written

Absent = type(None)  # the kind of a stage that an op does not have

_TYPES: dict[object, str] = {
    T: "Tensor",
    T | None: "Tensor?",
    Sequence[T]: "Tensor[]",  # type: ignore[valid-type]
    Written[T]: "Tensor({name}!)",  # type: ignore[misc, valid-type]
    Sequence[int] | None: "int[]?",
    bool: "bool",
    float: "float",
    float | None: "float?",
    int: "int",
    int | None: "int?",
    str: "str",
    torch.dtype: "ScalarType",
}


_NAMES: dict[type, tuple[str, ...]] = {Absent: ()}  # a table, since Dynamo cannot trace `dataclasses.fields`


def declare(kinds: Iterable[type], prefixes: Iterable[str] = ()) -> str:
    """The parameters of an op with these stages. `prefixes` tell stages of one kind apart."""
    parameters = []
    for kind, prefix in itertools.zip_longest(kinds, prefixes, fillvalue=""):
        fields = () if kind is Absent else dataclasses.fields(kind)  # type: ignore[arg-type]
        _NAMES[kind] = tuple(field.name for field in fields)  # type: ignore[index]
        parameters += [f"{_TYPES[field.type].format(name=field.name)} {prefix}{field.name}" for field in fields]
    names = [parameter.split()[-1] for parameter in parameters]
    if shared := sorted({name for name in names if names.count(name) > 1}):  # PyTorch would accept the schema
        raise TypeError(f"the stages of an op cannot share the names of fields, but share {', '.join(shared)}")
    return ", ".join([*parameters, "bool store_value"])


def flatten(stages: Iterable[object], store_value: bool) -> list[Any]:
    return [*[getattr(stage, name) for stage in stages for name in _NAMES[type(stage)]], store_value]


def unflatten(kinds: Iterable[type], arguments: Sequence[Any]) -> list[Any]:
    """The stages, and then `store_value`."""
    stages, start = [], 0
    for kind in kinds:
        end = start + len(_NAMES[kind])
        stages.append(kind(*arguments[start:end]))
        start = end
    return [*stages, arguments[start]]
