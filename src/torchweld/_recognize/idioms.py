"""One helper for each idea that can be spelled in several ways."""

from typing import Any

import torch
from torch.fx import Node

from torchweld._graph import facts, walk
from torchweld._graph.walk import aten


def addends(node: Node) -> tuple[Any, Any] | None:
    if not walk.is_call(node, aten.add.Tensor, aten.add.Scalar):
        return None
    named = walk.arguments(node)
    return (named["self"], named["other"]) if named["alpha"] == 1 else None


def plus_constant(node: Node) -> tuple[Node, float] | None:
    """(a, c) if `node` is a + c in fp32."""
    terms = addends(node)
    if terms and isinstance(terms[1], int | float) and facts.dtype(node) == torch.float32:
        return terms[0], float(terms[1])
    return None


def other_factor(node: Node, factor: Node) -> Node | None:
    """b if `node` is factor * b or b * factor, for a tensor b."""
    if not walk.is_call(node, aten.mul.Tensor):
        return None
    other = walk.operand(node, 1 if walk.operand(node) is factor else 0)
    return other if facts.is_tensor(other) else None


def squared(node: Node) -> Node | None:
    """a if `node` is a * a."""
    if walk.is_call(node, aten.pow.Tensor_Scalar) and walk.operand(node, 1) == 2:
        return walk.operand(node)
    if walk.is_call(node, aten.mul.Tensor) and walk.operand(node) is walk.operand(node, 1):
        return walk.operand(node)
    return None


def averaged(node: Node) -> Node | None:
    """a if `node` is a mean of a."""
    return walk.operand(node) if walk.is_call(node, aten.mean.dim) else None


def reduces_last_axis(node: Node) -> bool:
    """The reduction `node` runs over the last axis alone, and keeps it."""
    named = walk.arguments(node)
    rank = len(facts.shape(named["self"]))
    return rank > 0 and named["keepdim"] and list(named["dim"] or ()) in ([-1], [rank - 1])
