"""Has Inductor's generated code hold the plans of our ops, so that a call passes tensors and nothing else."""

import collections
import contextlib
import hashlib
from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Graph

from torchweld._compat.compiler import Argument, inductor_config, store_once, writing_calls
from torchweld._ops import registry
from torchweld._ops.family import ALL_AXES


def _layouts(spec: str, tensors: list[Argument]) -> list[tuple[Any, ...]] | None:
    """All that a plan depends on, or None if some of it is symbolic."""
    layouts = [
        (x.dtype, x.device, len(x.shape), *x.shape[axes], *(x.strides if axes == ALL_AXES else ()))
        for x, axes in zip(tensors, registry.planner_of(spec).fixed_axes, strict=True)
    ]
    return None if any(None in layout for layout in layouts) else layouts


def _call(op_name: str, spec: str, tensors: list[Argument], device: torch.device | None) -> tuple[list[str], str]:
    layouts = _layouts(spec, tensors) if device == tensors[0].device else None
    name = f"{op_name}_{hashlib.sha256(f'{spec}{layouts}'.encode()).hexdigest()[:12]}"
    maker, function = ("planner_of", name) if layouts is None else ("CallSite", f"{name}.run")
    preamble = [f"from {registry.__name__} import {maker}", f"{name} = {maker}({spec!r})"]
    planner, arguments = registry.planner_of(spec), [each.code for each in tensors]
    if layouts and (digested := planner.family.digested(planner.op)):
        mask = tensors[digested.index]
        if mask.dtype == torch.bool and (memo := mask.memo()):
            arguments.append(f"digests={memo}")
    return preamble, f"{function}({', '.join(arguments)})"


def share_masks(graph: Graph) -> None:
    """Ops can share the digest of a mask only if they read it from one buffer."""
    readers: collections.Counter[Any] = collections.Counter()
    for node in graph.nodes:
        if family := registry.family_of(node.target):
            operand = family.digested(registry.planner_of(node.kwargs["spec"]).op)
            readers.update([node.args[operand.index]] if operand else [])
    for mask, count in readers.items():
        if count > 1 and mask.op == "call_function":
            store_once(mask)


def calling_plans(options: Mapping[str, Any]) -> contextlib.AbstractContextManager[None]:
    """Only for graphs whose cache key covers our source, since the code that is stored imports from it."""
    writes_python = not options.get("fx_wrapper", inductor_config.fx_wrapper)
    return writing_calls(registry.targets() if writes_python else [], _call)
