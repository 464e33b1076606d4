"""Finds zeros appended to the last axis."""

from collections.abc import Iterator

from torch.fx import Node

from torchweld._compiler.graph import facts, walk
from torchweld._compiler.graph.walk import aten
from torchweld._compiler.recognize import idioms
from torchweld._compiler.recognize.records import Consumed
from torchweld._ir.specs import Pad


def plain_pytorch(node: Node) -> Iterator[Consumed]:
    x = _padded(node) if walk.is_call(node, aten.constant_pad_nd.default, aten.cat.default) else None
    if x is None or not (idioms.is_float(node) and idioms.is_float(x) and facts.is_dense(node)):
        return
    count = facts.fixed(facts.width(node) - facts.width(x))
    if count is not None and count >= 0 and facts.same_sizes(facts.shape(node)[:-1], facts.shape(x)[:-1]):
        members = frozenset({node})
        yield Consumed(Pad(count, facts.dtype(node)), node, x, {"padded": [node]}, members, members)


def _padded(node: Node) -> Node | None:
    match list(walk.arguments(node).values()):
        case [Node() as x, [0, _, *others], fill] if not any(others) and idioms.is_zero(fill):
            return x
        case [[Node() as x, zeros], axis] if axis in (-1, len(facts.shape(node)) - 1) and idioms.is_zero(zeros):
            return x
    return None
