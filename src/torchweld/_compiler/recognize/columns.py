"""Follows each column of a head through the ops that cut, join and reorder it, up to a sum of two products.

A head is all that follows a tensor's first three axes. Each of its columns gets a value that says where it comes from.
"""

import operator
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from torchweld._compat.compiler import unset_fake_temporarily
from torchweld._compiler.graph import facts, walk
from torchweld._compiler.graph.walk import aten
from torchweld._compiler.recognize import idioms

_LARGEST_HEAD = 1024
_SPLITS = (aten.split.Tensor, aten.split_with_sizes.default, aten.unbind.int)
_MOVES = (aten.slice.Tensor, aten.select.int, aten.cat.default, aten.slice_scatter.default, *_SPLITS)


class Column(NamedTuple):
    source: Node
    place: int
    sign: int = 1

    def times(self, sign: int) -> "Column":
        return Column(self.source, self.place, self.sign * sign)


Factor = tuple[Node, int | None]  # a real tensor, or part 0 or 1 of a complex one


class Sum(NamedTuple):
    """Each term maps the ways to read it, as a column and a place in the other factor, to that factor."""

    terms: tuple[dict[tuple[Column, int], Factor], ...]
    inner_dtype: torch.dtype
    dtype: torch.dtype


def head_of(node: Any, like: Node | None = None) -> list[int] | None:
    """The sizes of a head, if they are fixed and the first three axes are those of `like`."""
    sizes: Any = [facts.fixed(size) for size in facts.shape(node)[3:]] if facts.is_tensor(node) else []
    fits = sizes and all(sizes) and facts.product(sizes) <= _LARGEST_HEAD
    return sizes if fits and (like is None or facts.same_sizes(facts.shape(node)[:3], facts.shape(like)[:3])) else None


def starts_a_sum(node: Node) -> bool:
    if walk.is_call(node, aten.add.Tensor, aten.sub.Tensor) and not node.kwargs and len(node.args) == 2:
        return all(walk.is_call(each, aten.mul.Tensor) for each in node.args)
    return walk.is_call(node, aten.view_as_real.default) and walk.is_call(node.args[0], aten.mul.Tensor)


class Tracer:
    def __init__(self) -> None:
        self.starting_with: dict[Column, list[Node]] = {}  # operands come before their readers
        self._known: dict[Node, list[Any]] = {}
        self._factors: dict[object, Node] = {}

    def __call__(self, node: Node) -> list[Any]:
        """A `Column` or a `Sum` for each column."""
        if node not in self._known:
            count = int(facts.product(facts.shape(node)[3:]))
            found = self._read(node) if node.op == "call_function" and node.args else None
            self._known[node] = found = found or [Column(node, place) for place in range(count)]
            if isinstance(found[0], Column):
                self.starting_with.setdefault(found[0], []).append(node)
        return self._known[node]

    def _read(self, node: Node) -> list[Any] | None:
        if starts_a_sum(node):
            return self._complex(node) if node.target == aten.view_as_real.default else self._sum(node)
        first = walk.operand(node, int(node.target == aten.copy.default))
        if walk.keeps_order(node) and head_of(first, node):
            return self(first)
        if (walk.is_cast(node) or node.target == aten.copy.default) and head_of(first, node) == head_of(node):
            rounded = [_rounded(each, facts.dtype(node)) for each in self(first)]
            return (
                rounded
                if all(rounded) and idioms.is_float(node) and facts.device(first) == facts.device(node)
                else None
            )
        if node.target == aten.neg.default and all(isinstance(each, Column) for each in self(first)):
            return [each.times(-1) for each in self(first)]
        return self._moved(first if node.target is operator.getitem and first.target in _SPLITS else node, node)

    def _moved(self, call: Any, node: Node) -> list[Any] | None:
        """Runs the op itself, on the numbers of its operands' columns."""
        tensors, pool = [each for each in call.all_input_nodes if facts.is_tensor(each)], list[Any]()
        if call.target not in _MOVES or not all(head_of(each, node) for each in tensors):
            return None
        if not all(facts.holds(facts.dtype(node), facts.dtype(each)) for each in tensors):
            return None  # a scatter or a join would round it
        sizes = {each: facts.fixed(facts.value(each)) for each in call.all_input_nodes if each not in tensors}
        if walk.arguments(call)["dim"] % len(facts.shape(tensors[0])) < 3 or None in sizes.values():
            return None
        columns = {each: self(each) for each in tensors}
        with unset_fake_temporarily():
            given: dict[Node, Any] = dict(sizes)
            for each in tensors:
                numbers = torch.arange(len(pool), len(pool) + len(columns[each]), device="cpu")
                given[each], pool = numbers.view(1, 1, 1, *head_of(each) or ()), pool + columns[each]
            result = call.target(*map_arg(call.args, given.get), **map_arg(call.kwargs, given.get))
            return [pool[at] for at in (result if call is node else result[node.args[1]]).flatten().tolist()]

    def _readings(self, product: Node, like: Node) -> list[tuple[Node, Node]]:
        """Of a product as (heads, a factor that has their columns and broadcasts over the other axes)."""
        is_plain = facts.same_shape(product, like) and len(facts.shape(like)) == 4
        if not (is_plain and facts.dtype(product) == facts.dtype(like) and all(map(facts.is_tensor, product.args))):
            return []
        orders: Any = product.args, product.args[::-1]
        fitting = [(x, f) for x, f in orders if facts.shape(f) and facts.equal(facts.width(f), facts.width(like))]
        return [(x, self._first_equal(walk.before_widening(f))) for x, f in fitting if facts.same_shape(x, like)]

    def _first_equal(self, node: Node) -> Any:
        """Code often takes the same view of its angles again and again."""
        if not facts.is_tensor(node):
            return facts.expression(facts.value(node)) if isinstance(facts.value(node), torch.SymInt) else node
        if not (walk.is_view(node) or walk.is_cast(node)):
            return node
        return self._factors.setdefault(str((node.target, map_arg((node.args, node.kwargs), self._first_equal))), node)

    def _sum(self, node: Node) -> list[Any] | None:
        terms = []
        for sign, product in zip((1, -1 if node.target == aten.sub.Tensor else 1), node.args, strict=True):
            readings = [(self(x), f) for x, f in self._readings(product, node) if idioms.is_float(f)]  # type: ignore[arg-type]
            readings = [(x, f) for x, f in readings if all(isinstance(each, Column) for each in x)]
            terms.append([{(x[at].times(sign), at): (f, None) for x, f in readings} for at in range(facts.width(node))])
        is_sum = idioms.is_float(node) and len(facts.shape(node)) == 4
        return (
            [Sum(pair, facts.dtype(node), facts.dtype(node)) for pair in zip(*terms, strict=True)] if is_sum else None
        )

    def _complex(self, node: Node) -> list[Any] | None:
        """(a + bi)(c + si) has the parts ac - bs and bc + as."""
        for x, f in self._readings(product := walk.operand(node), product):
            is_plain = facts.dtype(x) == facts.dtype(f) == torch.complex64 and not facts.value(f).is_conj()
            parts = self(walk.operand(x)) if is_plain and x.target == aten.view_as_complex.default else []
            if parts and all(isinstance(each, Column) for each in parts):
                partners = [parts[at ^ 1].times(1 if at % 2 else -1) for at in range(len(parts))]
                pairs = enumerate(zip(parts, partners, strict=True))
                terms = [({(a, at // 2): (f, 0)}, {(b, at // 2): (f, 1)}) for at, (a, b) in pairs]
                return [Sum(each, torch.float32, torch.float32) for each in terms]  # type: ignore[arg-type]
        return None


def _rounded(column: Column | Sum, dtype: torch.dtype) -> Column | Sum | None:
    if isinstance(column, Column):
        return column if facts.dtype(column.source) == dtype else None
    return column._replace(dtype=dtype) if column.dtype in (dtype, torch.float32) else None
