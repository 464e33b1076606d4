"""Finds writes of keys or values, or of their codes, to a cache of fixed size."""

import contextlib
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from torchweld._compiler.graph import facts, walk
from torchweld._compiler.graph.walk import aten
from torchweld._compiler.recognize import idioms, quantize
from torchweld._compiler.recognize.records import Consumed, Declined
from torchweld._ir.specs import Quantize


@dataclass(frozen=True)
class Write:
    """`root` is `cache` with `new`, or with codes of that, at `slots`. Both have their tokens on `axis`, 1 or 2."""

    root: Node
    cache: Node
    axis: int
    slots: Any  # a tensor of indices, or the first slot of a slice
    rows: Node | None
    new: Node
    stored: list[Node]  # `new` or its codes, and the views of that on the way to `root`
    members: frozenset[Node]  # the nodes that write
    quant: Quantize[Node] | None = None
    quantizer: frozenset[Node] = frozenset()

    @property
    def other_readers(self) -> list[Node]:
        """Of what is stored."""
        return [user for node in self.stored for user in node.users if user not in (*self.stored, *self.members)]


def write(node: Node) -> Write | None:
    if not (walk.is_call(node, aten.index_put.default, aten.slice_scatter.default) and len(facts.shape(node)) == 4):
        return None
    if (found := _by_index(node) if node.target == aten.index_put.default else _by_slice(node)) is None:
        return None
    cache, new, strides = found.cache, found.new, facts.value(found.cache).stride()
    if not (
        facts.has_strides(node, strides) and facts.equal(strides[3], 1) and facts.device(new) == facts.device(cache)
    ):
        return None
    if idioms.is_float(new) and facts.dtype(new) == facts.dtype(cache):
        return found
    for each in _quantizations(new):
        values, quant = walk.before_widening(each.input), each.spec
        holds_codes = facts.same_shape(values, new) and facts.dtype(cache) in (facts.dtype(new), torch.uint8)
        if isinstance(quant, Quantize) and quant.granularity == "static" and holds_codes:
            return replace(found, new=values, quant=quant, quantizer=each.members.union(walk.widenings(each.input)))
    return None


def _by_index(node: Node) -> Write | None:
    """cache[:, slots] = new, cache[:, :, slots] = new, or cache[rows, :, slots] = new[:, :, 0]."""
    cache, (*others, slots), update, accumulates = walk.arguments(node).values()
    rows, axis = others[0] if others else None, len(others)
    if accumulates or slots is None or axis not in (1, 2) or others[-1] is not None:
        return None
    if not all(
        _is_index(each, cache) and _fits(facts.shape(each), facts.shape(slots)) for each in (rows or slots, slots)
    ):
        return None
    sizes, (count,) = list(facts.shape(cache)), facts.shape(slots)
    sizes[0], sizes[axis] = (sizes[0], count) if rows is None else (count, 1)
    if not _fits(facts.shape(update), sizes if rows is None else [count, sizes[1], sizes[3]]):
        return None
    own = _padded(facts.shape(update), 4)
    stored = _stored(update, own if rows is None else [own[1], own[2], 1, own[3]])
    return Write(node, cache, axis, slots, rows, stored[0], stored, frozenset({node})) if stored else None


def _by_slice(node: Node) -> Write | None:
    """cache[:batch, start:end] = new, or cache[:batch, :, start:end] = new."""
    cache, update, axis, start, _, step = walk.arguments(node).values()
    if step != 1 or not facts.is_positive(facts.size(start or 0) + 1):
        return None
    if axis % 4 == 0:
        inner = None if start or not walk.is_call(update, aten.slice_scatter.default) else _by_slice(update)
        if not (inner and walk.is_call(inner.cache, aten.slice.Tensor)):
            return None
        whole, axis, start, _, step = walk.arguments(inner.cache).values()
        are_first_rows = whole is cache and axis % 4 == 0 and not start and step == 1
        return replace(inner, root=node, cache=cache, members=inner.members | {node}) if are_first_rows else None
    members = {node}
    if walk.is_call(update, aten.copy.default) and facts.dtype(walk.operand(update, 1)) == facts.dtype(update):
        members, update = {node, update}, walk.operand(update, 1)
    fits = axis % 4 < 3 and _fits(facts.shape(update), facts.shape(walk.operand(node, 1)))
    stored = _stored(update, _padded(facts.shape(update), 4)) if fits else []
    return Write(node, cache, axis % 4, start or 0, None, stored[0], stored, frozenset(members)) if stored else None


def _stored(update: Node, sizes: Sequence[int]) -> list[Node]:
    """The nodes that hold the bits of `update`, from the first that has `sizes`."""
    path = walk.lineage(update, _keeps_bits)
    fitting = (at for at, each in enumerate(path) if facts.same_sizes(facts.shape(each), sizes))
    return path[next(fitting, len(path)) :]


def _is_index(node: Node, cache: Node) -> bool:
    is_vector = len(facts.shape(node)) == 1 and facts.dtype(node) in (torch.int32, torch.int64)
    return is_vector and facts.device(node) == facts.device(cache)


def _fits(sizes: Sequence[int], places: Sequence[int]) -> bool:
    """Nothing is broadcast. Tracing does not tie varying sizes together here, but code that runs has them equal."""

    def agree(a: int, b: int) -> bool:
        fixed = facts.fixed(a), facts.fixed(b)
        return facts.equal(a, b) or (None in fixed and 1 not in fixed)

    return len(sizes) <= len(places) and all(map(agree, _padded(sizes, len(places)), places))


def _padded(sizes: Sequence[int], axes: int) -> list[int]:
    return [*[1] * (axes - len(sizes)), *sizes]


def _is_view_of_bytes(node: Node) -> bool:
    return (
        walk.is_call(node, aten.view.dtype)
        and facts.dtype(node).itemsize == 1 == facts.dtype(walk.operand(node)).itemsize
    )


def _keeps_bits(node: Node) -> bool:
    if walk.is_call(node, aten.select.int):
        return facts.same_count(node, walk.operand(node))
    return _is_view_of_bytes(node) or (walk.keeps_order(node) and not walk.is_cast(node))


def _quantizations(codes: Node) -> Iterator[Consumed]:
    if walk.is_call(codes, operator.getitem):
        yield from quantize.own_op(walk.operand(codes))
    else:
        with contextlib.suppress(Declined):
            yield from quantize.plain_pytorch(codes, in_any_layout=True)
