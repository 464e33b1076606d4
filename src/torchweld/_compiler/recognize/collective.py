"""Finds all-reduces, and the other nodes that ranks must run in one order.

Functional, in-place and DTensor collectives all arrive as the functional op, followed by a wait.
"""

from collections.abc import Iterator

import torch
from torch.fx import Node

from torchweld import _compat
from torchweld._compiler.graph import calls, facts, walk
from torchweld._compiler.recognize.records import Declined, Reduced
from torchweld._ir.specs import ACTIVATION_DTYPES

_NAMESPACES = ("_c10d_functional", "_c10d_functional_autograd", "c10d_functional", "c10d", "_dtensor", "symm_mem")


def _name(node: Node) -> str:
    """By name, since PyTorch may be built without these ops."""
    return _compat.schema_of(node.target).name if isinstance(node.target, _compat.OpOverload) else ""


def is_wait(node: Node) -> bool:
    return _name(node) == "_c10d_functional::wait_tensor"


def may_communicate(node: Node) -> bool:
    """A collective, or a call that could hide one: of a subgraph, or of an op with effects."""
    target = walk.op_of(node)
    if isinstance(target, _compat.HigherOrderOperator):
        return not target.name().startswith("triton_kernel_wrapper")
    if (family := calls.family_of(node)) is not None:
        return family.communicates
    return getattr(target, "namespace", None) in _NAMESPACES and not is_wait(node)


def plain_pytorch(node: Node) -> Iterator[Reduced]:
    if _name(node) != "_c10d_functional::all_reduce":
        return
    x, reduction, group, *settings = walk.arguments(node).values()
    if any(settings):
        raise Declined("the all-reduce has settings of its own")
    if reduction != "sum":
        raise Declined(f"the all-reduce is not a sum, but {reduction}")
    if facts.dtype(x) not in ACTIVATION_DTYPES:
        raise Declined(f"the all-reduce is of {facts.dtype(x)}")
    if not isinstance(group, str):
        raise Declined("the process group is not a constant of the graph")
    if not all(map(is_wait, node.users)):
        raise Declined("the sum is passed on before the all-reduce has been waited for")
    yield Reduced(node, x, group, frozenset(_holders(node)))


def _holders(node: Node) -> Iterator[Node]:
    for user in node.users:
        if is_wait(user) or _is_copy_of(user, node) or (walk.keeps_order(user) and walk.operand(user) is node):
            yield user
            yield from _holders(user)


def _is_copy_of(node: Node, source: Node) -> bool:
    """What is left of the write in an in-place all-reduce."""
    if not (walk.is_call(node, walk.aten.copy.default) and walk.operand(node, 1) is source):
        return False
    is_alike = (facts.dtype(node), facts.device(node)) == (facts.dtype(source), facts.device(source))
    return is_alike and facts.same_shape(node, source)


def needs(nodes: list[Node], earlier: Node, position: dict[Node, int]) -> bool:
    """Whether the values of `nodes`, and not just their sizes, come from `earlier`."""

    def sources(node: Node) -> list[Node]:
        if position[node] <= position[earlier] or isinstance(facts.value(node), int | torch.SymInt):
            return []
        return [walk.operand(node, 1)] if walk.is_call(node, walk.aten.copy.default) else node.all_input_nodes

    return earlier in walk.search(nodes, sources)
