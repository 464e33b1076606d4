"""Finds rotary embeddings by what they compute for each column of a head."""

import itertools
from typing import Any, NamedTuple

from torch.fx import Graph, Node

from torchweld._compiler.graph import facts, walk
from torchweld._compiler.graph.walk import aten
from torchweld._compiler.recognize.columns import Column, Sum, Tracer, head_of, starts_a_sum
from torchweld._compiler.recognize.idioms import is_float
from torchweld._compiler.recognize.notes import Notes
from torchweld._ir.specs import Rotation


class Rotated(NamedTuple):
    """`output` is the rotation of `x`. It has four axes, with the heads before or after the tokens."""

    spec: Rotation[Node]
    parts: tuple[int | None, ...]  # of the cos and the sin, if those are complex
    x: Node  # has the same first three axes
    output: Node


def rotations(graph: Graph, notes: Notes) -> list[Rotated]:
    """Each goes as far as only one node reads it: over a rounding, and the columns that were not rotated."""
    trace, holders, found = Tracer(), dict[Node, Node | None](), dict[Node, Rotated]()
    for node in graph.nodes:
        with notes.attempt("rope_cache", node):
            sources = [each for each in node.all_input_nodes if each in holders]
            if (sources or starts_a_sum(node)) and head_of(node) and any(isinstance(each, Sum) for each in trace(node)):
                earlier = holders[node] = next(filter(None, map(holders.get, sources)), None)
                # A copy adds nothing, and may stand for a part of the cache that it writes to.
                is_copy = node.target == aten.copy.default or (earlier and walk.keeps_order(node))
                is_only_reader = all(len(each.users) == 1 for each in sources if holders[each])
                if is_only_reader and not is_copy and len(facts.shape(node)) == 4 and (own := _rotation(node, trace)):
                    found.pop(earlier, None)  # type: ignore[arg-type]
                    holders[node], found[node] = node, own
                elif earlier:
                    del holders[node]
    return list(found.values())


def _rotation(node: Node, trace: Tracer) -> Rotated | None:
    columns = trace(node)
    count = sum(isinstance(each, Sum) for each in columns)
    dtypes = {each[1:] if isinstance(each, Sum) else None for each in columns[:count]}
    if count % 2 or len(dtypes) > 1 or not isinstance(columns[0], Sum) or columns[0].dtype != facts.dtype(node):
        return None
    for x in [x for term in columns[0].terms for column, _ in term for x in trace.starting_with.get(column, ())]:
        is_alike = is_float(x) and len(own := trace(x)) == len(columns) and own[count:] == columns[count:]
        if is_alike and (facts.same_shape(x, node) or facts.is_dense(x)):
            for interleaved, repeats in itertools.product((False, True), (1, 2)):
                angles = _angles(own[:count], columns[:count], interleaved, repeats)
                if angles and all(facts.equal(facts.width(each) * repeats, count) for each, _ in angles):
                    (cos, sin), parts = zip(*angles, strict=True)
                    return Rotated(Rotation(cos, sin, *columns[0][1:], repeats, interleaved), parts, x, node)
    return None


def _angles(x: list[Any], sums: list[Sum], interleaved: bool, repeats: int) -> Any:
    """(cos, sin), if each sum is its column times the cos, and its partner times the sin: negated in a pair's first."""
    half, found = len(x) // 2, []
    for at, each in enumerate(sums):
        pair, is_second = divmod(at, 2) if interleaved else divmod(at, half)[::-1]
        partner, place = x[at ^ 1 if interleaved else (at + half) % len(x)], at if repeats == 1 else pair
        if not (isinstance(x[at], Column) and isinstance(partner, Column) and partner.sign == 1):
            return None
        straight, turned = (x[at], place), (partner.times(1 if is_second else -1), place)
        found.append(
            {(a[straight], b[turned]) for a, b in (each.terms, each.terms[::-1]) if straight in a and turned in b}
        )
        if not found[-1]:
            return None
    return next(iter(set.intersection(*found)), None)
