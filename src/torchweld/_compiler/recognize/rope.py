"""Finds rotary embeddings of queries and keys, and the writes of those keys and their values to a cache."""

import contextlib
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch.fx import Node

from torchweld._compiler.graph import facts, walk
from torchweld._compiler.graph.walk import aten
from torchweld._compiler.recognize import idioms, norm, quantize
from torchweld._compiler.recognize.attention import TOKEN_MAJOR
from torchweld._compiler.recognize.records import Consumed, Declined
from torchweld._ir.specs import Quantize, RMSNorm, Rotation

_LONGEST_NORM = 6  # nodes, from the one that scales by the root to the last


@dataclass(frozen=True)
class Rotated:
    """The last of `outputs` is the rotation of `x` [batch, heads, tokens, head size]. The others lead to it."""

    spec: Rotation[Node]
    x: Node
    outputs: list[Node]


@dataclass(frozen=True)
class Write:
    """`root` is `cache` with `new` [batch, heads, tokens, head size], or with `codes` of that, at `slots`."""

    root: Node
    cache: Node
    slots: Node
    rows: Node | None
    new: Node
    quant: Quantize[Node] | None
    stored: list[Node]  # `new` or its codes, and the views of that on the way to `root`
    quantizer: frozenset[Node] = frozenset()

    @property
    def other_readers(self) -> list[Node]:
        """Of what is stored."""
        return [user for node in self.stored for user in node.users if user not in (*self.stored, self.root)]


class Normed(NamedTuple):
    spec: RMSNorm[Node]
    is_token_major: bool  # its x is [batch, tokens, heads, head size]


def _is_copy(node: Node) -> bool:
    return walk.keeps_order(node) and facts.same_shape(node, walk.operand(node))


def _origin(node: Node) -> Node:
    return walk.lineage(node, _is_copy)[0]


def _columns(node: Node) -> tuple[Node, int, int] | None:
    """(x, start, end) if `node` is x[..., start:end]."""
    node = _origin(node)
    if walk.is_call(node, aten.slice.Tensor):
        cut = walk.arguments(node)
        whole, axis, start, step = cut["self"], cut["dim"], cut["start"] or 0, cut["step"]
    elif walk.is_view(node) and walk.is_call(split := walk.operand(node), aten.split.Tensor):  # as `chunk` gives
        cut = walk.arguments(split)
        whole, axis, start, step = cut["self"], cut["dim"], facts.size(cut["split_size"]) * walk.operand(node, 1), 1
    else:
        return None
    start, count = facts.fixed(facts.size(start)), facts.fixed(facts.width(node))
    if start is None or count is None or start < 0 or step != 1 or axis not in (-1, len(facts.shape(whole)) - 1):
        return None
    return _origin(whole), start, start + count


def _joined(node: Node) -> tuple[Node, Node] | None:
    """(a, b) if `node` is cat([a, b], -1)."""
    if not walk.is_call(node, aten.cat.default):
        return None
    parts, axis = walk.arguments(node).values()
    return tuple(parts) if len(parts) == 2 and axis in (-1, len(facts.shape(node)) - 1) else None


def _half_turned(node: Node) -> Node | None:
    """x, if `node` is cat([-x[..., half:], x[..., :half]], -1)."""
    parts, width = _joined(_origin(node)), facts.fixed(facts.width(node))
    if not (parts and width and width % 2 == 0 and walk.is_call(parts[0], aten.neg.default)):
        return None
    first, second = _columns(parts[1]), _columns(walk.operand(parts[0]))
    if first and first[1:] == (0, width // 2) and second == (first[0], width // 2, width):
        return first[0] if facts.same_shape(first[0], node) else None
    return None


def _orders(pair: tuple[Node, Node] | None) -> list[tuple[Node, Node]]:
    return [pair, pair[::-1]] if pair and all(map(idioms.is_float, pair)) else []


def rotation(node: Node) -> Rotated | None:
    if not (idioms.is_float(node) and len(facts.shape(node)) == 4):
        return None
    return _as_one_sum(node) or _by_halves(node)


def _as_one_sum(node: Node) -> Rotated | None:
    """x * cos + half_turned(x) * sin."""
    for straight, turned in _orders(idioms.addends(node)):
        for half_turned, sin in _orders(idioms.factors(turned)):
            x = _half_turned(half_turned)
            cos = next((cos for same, cos in _orders(idioms.factors(straight)) if _origin(same) is x), None)
            if x is not None and cos is not None:
                dtype = facts.dtype(node)
                if not (facts.dtype(straight) == facts.dtype(turned) == dtype and facts.same_shape(x, node)):
                    raise Declined("its two products differ in dtype, or broadcast the heads")
                _check_angles(cos, x)
                _check_angles(sin, x)
                angles = walk.before_widening(cos), walk.before_widening(sin)
                return _extended(Rotated(Rotation(*angles, dtype, dtype), x, [node]))
    return None


def _by_halves(node: Node) -> Rotated | None:
    """cat([first * cos - second * sin, second * cos + first * sin], -1), for the two halves of some x."""
    halves, width = _joined(node), facts.fixed(facts.width(node))
    if not (halves and width and walk.is_call(halves[0], aten.sub.Tensor) and walk.arguments(halves[0])["alpha"] == 1):
        return None
    difference, half = (walk.operand(halves[0]), walk.operand(halves[0], 1)), width // 2
    for total in _orders(idioms.addends(halves[1])):
        products = (*difference, *total)
        terms = list(map(_times_half, products, (0, half, half, 0), (half, width, width, half)))
        if None in terms or terms[:2] != terms[2:]:
            continue
        (x, cos), (same, sin) = filter(None, terms[:2])
        if same is x and facts.same_shape(x, node):
            dtype = facts.dtype(node)
            if any(facts.dtype(each) != dtype for each in (*products, *halves)):
                raise Declined("its products differ in dtype")
            _check_angles(cos, halves[0])
            _check_angles(sin, halves[0])
            angles = walk.before_widening(cos), walk.before_widening(sin)
            return _extended(Rotated(Rotation(*angles, dtype, dtype, repeats=2), x, [node]))
    return None


def _times_half(product: Node, start: int, end: int) -> tuple[Node, Node] | None:
    """(x, angles) if `product` is x[..., start:end] * angles."""
    for half, angles in _orders(idioms.factors(product) if idioms.is_float(product) else None):
        if (columns := _columns(half)) and columns[1:] == (start, end) and facts.same_shape(half, product):
            return columns[0], angles
    return None


def _check_angles(angles: Node, x: Node) -> None:
    _, heads, _, width = (1, 1, 1, 1, *facts.shape(angles))[-4:]
    if not (facts.equal(heads, 1) and facts.equal(width, facts.width(x)) and facts.shape(angles)):
        raise Declined("its angles differ from head to head, or not from column to column")


def _extended(rotated: Rotated) -> Rotated:
    """Over what follows and only it reads: copies, one rounding, and the columns that were not rotated."""
    last, spec = rotated.outputs[-1], rotated.spec
    user = next(iter(last.users)) if len(last.users) == 1 else None
    if user is None or not idioms.is_float(user):
        return rotated
    later = replace(rotated, outputs=[*rotated.outputs, user])
    if walk.is_cast(user) and spec.rotated_dtype == torch.float32:
        return _extended(replace(later, spec=replace(spec, rotated_dtype=facts.dtype(user))))
    if facts.dtype(user) != spec.rotated_dtype:
        return rotated
    if _is_copy(user):
        return _extended(later)
    parts, turning = _joined(user), _columns(rotated.x)
    if parts and parts[0] is last and turning and turning[1] == 0 and facts.same_shape(turning[0], user):
        whole, _, end = turning
        is_whole_so_far = facts.equal(facts.width(spec.cos) * spec.repeats, end)
        if is_whole_so_far and _columns(parts[1]) == (whole, end, facts.fixed(facts.width(whole))):
            return _extended(replace(later, x=whole))
    return rotated


def write(node: Node) -> Write | None:
    """From cache[:, :, slots] = new, or cache[rows, :, slots] = new[:, :, 0]."""
    if not walk.is_call(node, aten.index_put.default):
        return None
    cache, indices, update, accumulates = walk.arguments(node).values()
    if accumulates or len(facts.shape(cache)) != 4 or len(indices) != 3 or indices[1] is not None or indices[2] is None:
        return None
    rows, _, slots = indices
    if not all(
        _is_index(each, cache) and _fits(facts.shape(each), facts.shape(slots)) for each in filter(None, indices)
    ):
        return None
    (count,), (batch, heads, _, size) = facts.shape(slots), facts.shape(cache)
    sizes = [batch, heads, count, size] if rows is None else [count, heads, 1, size]
    if not _fits(facts.shape(update), sizes if rows is None else [count, heads, size]):
        return None
    path = walk.lineage(update, _keeps_bits)
    stored = next((each for each in path if len(facts.shape(each)) == 4 and _fits(facts.shape(each), sizes)), None)
    strides = facts.value(cache).stride()
    keeps_layout = facts.has_strides(node, strides) and facts.equal(strides[3], 1)
    if stored is None or not keeps_layout or facts.device(stored) != facts.device(cache):
        return None
    path = path[path.index(stored) :]
    if idioms.is_float(stored) and facts.dtype(stored) == facts.dtype(cache):
        return Write(node, cache, slots, rows, stored, None, path)
    for found in _quantizations(stored):
        new, quant = walk.before_widening(found.input), found.spec
        is_static = isinstance(quant, Quantize) and quant.granularity == "static"
        if is_static and facts.same_shape(new, stored) and facts.dtype(cache) in (facts.dtype(stored), torch.uint8):
            assert isinstance(quant, Quantize)
            return Write(node, cache, slots, rows, new, quant, path, found.members.union(walk.widenings(found.input)))
    return None


def _is_index(node: Node, cache: Node) -> bool:
    is_vector = len(facts.shape(node)) == 1 and facts.dtype(node) in (torch.int32, torch.int64)
    return is_vector and facts.device(node) == facts.device(cache)


def _fits(sizes: Sequence[int], places: Sequence[int]) -> bool:
    """Nothing is broadcast. Tracing does not tie varying sizes together here, but code that runs has them equal."""

    def agree(a: int, b: int) -> bool:
        fixed = facts.fixed(a), facts.fixed(b)
        return facts.equal(a, b) or (None in fixed and 1 not in fixed)

    padded = [*[1] * (len(places) - len(sizes)), *sizes]
    return len(padded) == len(places) and all(map(agree, padded, places))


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


def norm_before(x: Node) -> Normed | None:
    """The RMSNorm of each head that gives `x`, before or after the heads were moved in front of the tokens."""
    is_token_major = walk.is_call(x, aten.permute.default) and list(walk.operand(x, 1)) == TOKEN_MAJOR
    output = _origin(walk.operand(x)) if is_token_major else x
    frontier = [output]
    for _ in range(_LONGEST_NORM):
        for node in frontier:
            with contextlib.suppress(Declined):
                for found in (*norm.own_op(node), *norm.plain_pytorch(node)):
                    if (
                        found.output is output
                        and type(found.spec) is RMSNorm
                        and not (found.add or found.spec.modulations)
                    ):
                        rows = (each for each in walk.descendants(found.spec.x) if facts.same_shape(each, output))
                        source = next(rows, None)
                        return Normed(replace(found.spec, x=source), is_token_major) if source else None
        steps = [node for node in frontier if idioms.factors(node) or walk.is_cast(node) or walk.is_view(node)]
        frontier = [each for node in steps for each in node.all_input_nodes if each.op == "call_function"]
    return None
