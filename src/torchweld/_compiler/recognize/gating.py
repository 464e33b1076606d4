"""Finds the activation between two experts ops: steps, a function and steps of one product, times steps of another."""

import operator
from typing import Any, NamedTuple

from torch.fx import Node

from torchweld._compiler.graph import calls, facts, walk
from torchweld._compiler.graph.walk import aten
from torchweld._compiler.recognize import activation, chains, idioms
from torchweld._compiler.recognize.records import Declined
from torchweld._ir.specs import Gating
from torchweld._ir.steps import Program
from torchweld._ops.experts import EXPERTS


class Gated(NamedTuple):
    gating: Gating
    call: Node  # of the experts op whose products it reads
    products: list[int]  # the gate's, and then any other's


class _Function(NamedTuple):
    name: str
    x: Node
    slope: float | None = None


def find(value: Node) -> Gated:
    pair = idioms.factors(value)
    is_product = pair and all(idioms.is_float(each) and facts.same_shape(each, value) for each in pair)
    for gate, up in [(value, None), *([pair, pair[::-1]] if pair and is_product else [])]:
        after = chains.with_constants(gate, stop=_function)
        if (function := _function(after.start)) is None:
            continue
        before, of_up = chains.with_constants(function.x), up and chains.with_constants(up)
        products = [_product(chain.start) for chain in (before, of_up) if chain]
        if all(products) and len(sources := {each.args[0] for each in filter(None, products)}) == 1:
            programs = Program(before.steps), Program(after.steps), Program(of_up.steps if of_up else ())
            gating = Gating(function.name, facts.dtype(after.start), facts.dtype(value), *programs, function.slope)
            return Gated(gating, sources.pop(), [walk.operand(each, 1) for each in filter(None, products)])  # type: ignore[arg-type]
    raise Declined("the experts' activation is not a known function of the products of one launch")


def _function(node: Node) -> _Function | None:
    """The function of one tensor, of the same dtype, that gives `node`."""
    chain: Any = activation.ending_at(node)
    if chain and chain.spec.up is None and facts.dtype(chain.spec.x) == facts.dtype(node):
        return _Function(chain.spec.function, chain.spec.x) if facts.same_shape(chain.spec.x, node) else None
    pair = idioms.factors(node)
    for x, curve in [pair, pair[::-1]] if pair else []:
        scaled = idioms.factors(walk.operand(curve)) if walk.is_call(curve, aten.sigmoid.default) else None
        if scaled and scaled[0] is x and isinstance(scaled[1], int | float) and idioms.is_float(x):
            return _Function("silu", x, float(scaled[1]))
    return None


def _product(node: Node) -> Node | None:
    """The result of an experts op that `node` holds, perhaps after it was joined to another and taken out again."""
    node = _taken_from_a_join(node) or node
    return node if walk.is_call(node, operator.getitem) and calls.family_of(walk.operand(node)) is EXPERTS else None


def _taken_from_a_join(node: Node) -> Node | None:
    if walk.is_call(node, operator.getitem) and walk.is_call(split := walk.operand(node), aten.split.Tensor):
        joined, size, axis = walk.arguments(split).values()
        halves = _halves(joined, 1)
        is_half = halves and axis in (1, -1) and facts.equal(facts.size(size), facts.width(halves[0]))
        return halves[walk.operand(node, 1)] if is_half else None
    if not walk.is_call(node, aten.slice.Tensor):
        return None
    joined, axis, start, _, step = walk.arguments(node).values()
    if axis not in (1, -1) or start not in (0, 1, None) or step != 2 or not walk.is_reshaping(joined):
        return None
    halves = _halves(walk.operand(joined), 2)
    if not halves or facts.width(halves[0]) != 1 or not walk.is_reshaping(half := halves[start or 0]):
        return None
    whole = [*facts.shape(node)[:1], 2 * facts.width(node)]
    fits = facts.same_shape(walk.operand(half), node) and facts.same_sizes(facts.shape(joined), whole)
    return walk.operand(half) if fits else None


def _halves(joined: Node, axis: int) -> list[Node]:
    """The two like tensors that `joined` holds side by side, along its last `axis`."""
    if not walk.is_call(joined, aten.cat.default) or len(facts.shape(joined)) != axis + 1:
        return []
    parts, along = walk.arguments(joined).values()
    return parts if along in (axis, -1) and len(parts) == 2 and facts.same_shape(*parts) else []
