"""Finds SiLU, GELU and squared ReLU, plain or gated, by the formulas that they decompose to."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch.fx import Node

from torchweld._compiler.graph import facts, walk
from torchweld._compiler.graph.walk import aten
from torchweld._compiler.recognize import idioms, stages
from torchweld._compiler.recognize.records import Produced
from torchweld._ir.specs import Activation

# A formula is X, a number, (op, *operands), or a list of formulas that are the same.
X = "x"
_OPS = {
    "+": (aten.add.Tensor, aten.add.Scalar),
    "*": (aten.mul.Tensor, aten.mul.Scalar),
    "/": (aten.div.Tensor, aten.div.Scalar),
    "^": (aten.pow.Tensor_Scalar,),
}


def _targets(op: str) -> tuple[object, ...]:
    """An op is one of the signs above, or has its name in ATen."""
    return _OPS.get(op) or (getattr(aten, op).default,)


def _last_ops(formula: Any) -> set[object]:
    return set().union(*map(_last_ops, formula)) if isinstance(formula, list) else set(_targets(formula[0]))


def _halved(formula: Any) -> Any:
    return [("*", formula, 0.5), ("/", formula, 2)]


def _gelu(curve: Any) -> Any:
    """x * (1 + curve) / 2. Halving is exact, so it may come anywhere."""
    rise = ("+", curve, 1)
    return [("*", _halved(X), rise), ("*", X, _halved(rise)), *_halved(("*", X, rise))]


_A, _B = math.sqrt(2 / math.pi), 0.044715
_CUBE = [("*", ("*", X, X), X), ("^", X, 3)]
_B_X_X = [("*", ("*", X, _B), X), ("*", ("*", X, X), _B), ("*", ("^", X, 2), _B)]
_RELU = [("relu", X), ("clamp_min", X, 0)]

# The function, its formula, and whether the kernel can round after each op of it as 16-bit code does.
_FORMULAS: list[tuple[str, Any, bool]] = [
    ("silu", ("/", X, ("+", ("exp", ("neg", X)), 1)), False),
    ("silu", ("*", X, ("sigmoid", X)), True),
    ("gelu", _gelu(("erf", [("*", X, math.sqrt(0.5)), ("/", X, math.sqrt(2))])), True),
    ("gelu_tanh", _gelu(("tanh", ("*", ("+", X, ("*", _CUBE, _B)), _A))), True),
    ("gelu_tanh", _gelu(("tanh", ("*", ("+", X, ("*", _B_X_X, X)), _A))), False),
    ("gelu_tanh", _gelu(("tanh", ("*", ("*", X, _A), ("+", _B_X_X, 1)))), False),
    ("relu2", [("^", _RELU, 2), ("*", _RELU, _RELU)], True),
]
_LAST_OPS = _last_ops([formula for _, formula, _ in _FORMULAS])


def plain_pytorch(node: Node) -> Iterator[Produced]:
    if not (walk.is_call(node, *_LAST_OPS) and idioms.is_float(node) and facts.shape(node)):
        return
    dtype = facts.dtype(node)
    for function, formula, rounds_op_by_op in _FORMULAS:
        x = next(_matches(formula, node, None, []), None)
        if x and (rounds_op_by_op or dtype.itemsize == 4) and all(facts.dtype(step) == dtype for step in x[1]):
            source = walk.cheapest_to_read(walk.lineage(x[0]))
            spec = Activation(source, function, inner_dtype=dtype, activated_dtype=dtype, dtype=dtype)
            yield from stages.following(Produced(spec, node, node, frozenset(x[1])), _gated)
            return


def _matches(formula: Any, node: Any, x: Node | None, members: list[Node]) -> Iterator[tuple[Any, list[Node]]]:
    """Each way in which `node` is `formula`: what X is, and the nodes that took part."""
    if isinstance(formula, list):
        for alternative in formula:
            yield from _matches(alternative, node, x, members)
    elif formula == X:
        if idioms.is_float(node) and x in (None, walk.before_widening(node)):
            yield walk.before_widening(node), members
    elif not isinstance(formula, tuple):
        if isinstance(node, int | float) and math.isclose(node, formula, rel_tol=1e-8):
            yield x, members
    elif walk.is_call(node, *_targets(formula[0])) and not node.kwargs and len(node.args) == len(formula) - 1:
        if len(node.args) == 1:
            yield from _matches(formula[1], node.args[0], x, [*members, node])
            return
        for first, second in [node.args, node.args[::-1]] if formula[0] in "+*" else [node.args]:
            for found in _matches(formula[1], first, x, [*members, node]):
                yield from _matches(formula[2], second, *found)


def _gated(spec: Activation[Node], held: Node, user: Node) -> Activation[Node] | None:
    up = idioms.other(idioms.factors(user), held)
    if up is None or spec.up is not None or not facts.same_shape(up, held):
        return None
    # The kernel takes both in one shape.
    for x in [spec.x, *walk.descendants(spec.x)]:
        if matching := [node for node in walk.lineage(up) if facts.same_shape(node, x)]:
            return replace(spec, x=x, up=walk.cheapest_to_read(matching), activated_dtype=spec.dtype)
    return None
