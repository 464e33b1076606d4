"""Calls of torchweld's own ops in a graph: their specs and their results."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch.fx import Node

from torchweld import _compat
from torchweld._compiler.graph import edit, walk
from torchweld._ir import operands
from torchweld._ir.specs import Op
from torchweld._ops import registry
from torchweld._ops.family import Family


class Call(NamedTuple):
    op: Any  # its spec, with nodes for tensors
    results: dict[str, list[Node]]  # the nodes that pick each output


def family_of(node: Node) -> Family | None:
    return registry.family_of(walk.op_of(node))


def _bare_spec(node: Node) -> Any:
    return registry.planner_of(str(node.kwargs["spec"])).op


def read(node: Node, family: Family | None = None) -> Call | None:
    """None unless `node` calls an op of ours, and of `family` if that is given."""
    if (own := family_of(node)) is None or family not in (None, own):
        return None
    if walk.is_call(node, walk.FUNCTIONAL_FORM):
        named: Any = node.kwargs
        written = [named["_all_bases"][named[f"_{name}_base_index"]] for name in own.written]
        tensors = written + [
            named.get(each.name) for each in _compat.schema_of(walk.op_of(node)).arguments[len(written) :]
        ]
    else:
        tensors = list(walk.arguments(node).values())
    op = operands.bind(_bare_spec(node), tensors)
    return Call(op, {name: walk.results(node, index) for index, name in enumerate(own.output_names(op))})


def insert(before: Node, op: Op, copies: Mapping[Node, Node], like: Node | None = None) -> tuple[Node, list[Node]]:
    """Adds a call of `op` that reads the `copies` of its nodes, and a node for each result.

    An op that writes is added in its functional form, where the new values of what it writes follow its own results.
    Inductor has it write in place again wherever nothing reads the old values afterwards. Elsewhere it copies the
    tensor from the start of its storage, and so would count a view's offset twice.
    """
    target, arguments, keywords = registry.encode(op)
    arguments = [copies.get(each, each) for each in arguments]
    parameters = _compat.schema_of(target).arguments
    if written := [each for each, parameter in zip(arguments, parameters, strict=False) if parameter.is_write]:
        assert all(map(walk.starts_its_memory, written)), "Inductor would copy the wrong part of a written view"
        named: dict[str, Any] = {parameter.name: None for parameter in parameters[len(written) :]}
        named |= {
            parameter.name: each
            for parameter, each in zip(parameters, arguments, strict=False)
            if not parameter.is_write
        }
        named |= {f"_{parameter.name}_base_index": index for index, parameter in enumerate(parameters[: len(written)])}
        call = edit.insert(before, walk.FUNCTIONAL_FORM, target, like=like, **named | keywords, _all_bases=written)
    else:
        call = edit.insert(before, target, *arguments, like=like, **keywords)
    return call, edit.insert_results(before, call)


def respecify(node: Node, stage: str | None = None, **changes: Any) -> None:
    """Changes constants of the spec that `node` calls, or of one of its stages."""
    op = _bare_spec(node)
    changes = {stage: dataclasses.replace(getattr(op, stage), **changes)} if stage else changes
    edit.set_keyword(node, "spec", operands.to_text(dataclasses.replace(op, **changes)))
