"""One helper for each idea that can be spelled in several ways."""

import math
import operator
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from torchweld._compat.compiler import unset_fake_temporarily
from torchweld._compiler.graph import facts, walk
from torchweld._compiler.graph.walk import aten
from torchweld._ir.specs import ACTIVATION_DTYPES

_FILLS: dict[object, int] = {aten.full.default: 1, aten.scalar_tensor.default: 0}  # where each takes its value


def is_float(argument: Any) -> bool:
    return facts.is_tensor(argument) and facts.dtype(argument) in ACTIVATION_DTYPES


def is_input(argument: Any) -> bool:
    """An input or a stored tensor, perhaps reshaped or widened."""
    return facts.is_tensor(argument) and walk.lineage(argument, walk.keeps_order)[0].op != "call_function"


def constant(argument: Any) -> float | None:
    """The value of a number, or of a tensor that holds one number everywhere."""
    if isinstance(argument, int | float):
        return float(argument)
    if not isinstance(argument, Node):
        return None
    if isinstance(facts.value(argument), torch.SymInt):
        return constant(facts.fixed(facts.value(argument)))
    if not facts.is_tensor(argument):
        return None
    number = None
    if argument.op == "get_attr" and facts.equal(facts.numel(argument), 1):
        with unset_fake_temporarily():
            stored = operator.attrgetter(str(argument.target))(argument.graph.owning_module)
            number = float(stored) if type(stored) is torch.Tensor else None
    elif walk.is_call(argument, *_FILLS):
        number = constant(walk.operand(argument, _FILLS[argument.target]))
    elif walk.is_call(argument, aten.lift_fresh_copy.default, aten.expand.default, *walk.CASTS) or walk.keeps_order(
        argument
    ):
        number = constant(walk.operand(argument))
    return None if number is None else facts.rounded(number, facts.dtype(argument))


def is_zero(argument: Any) -> bool:
    """A constant +0.0, which -0.0 only compares equal to."""
    return (number := constant(argument)) is not None and number == 0 and math.copysign(1, number) > 0


def addends(node: Node) -> tuple[Any, Any] | None:
    if not walk.is_call(node, aten.add.Tensor, aten.add.Scalar):
        return None
    named = walk.arguments(node)
    return (named["self"], named["other"]) if named["alpha"] == 1 else None


def factors(node: Node) -> tuple[Any, Any] | None:
    return (walk.operand(node), walk.operand(node, 1)) if walk.is_call(node, aten.mul.Tensor, aten.mul.Scalar) else None


def other(pair: tuple[Any, Any] | None, known: Node) -> Node | None:
    """The other tensor of a pair of operands."""
    if pair is None or known not in pair:
        return None
    second = pair[1] if pair[0] is known else pair[0]
    return second if is_float(second) else None


def scalings(node: Node) -> list[tuple[Node, Node, bool]]:
    """The ways to read `node` as a tensor scaled by another: (values, factor, whether it divides)."""
    if not (walk.is_call(node, aten.mul.Tensor, aten.div.Tensor) and is_float(node)):
        return []
    a, b = walk.operand(node), walk.operand(node, 1)
    if not (facts.is_tensor(a) and facts.is_tensor(b)):
        return []
    readings = [(a, b, True)] if node.target == aten.div.Tensor else [(a, b, False), (b, a, False)]
    return [reading for reading in readings if is_float(reading[0]) and facts.same_count(reading[0], node)]


def same_values(a: Node, b: Node) -> bool:
    return walk.lineage(a, walk.keeps_order)[0] is walk.lineage(b, walk.keeps_order)[0]


def repeats_in_runs(small: Node, large: Node) -> bool:
    """Broadcasting `small` to the shape of `large` repeats each of its elements in one unbroken run."""
    sizes, target = list(facts.shape(small)), facts.shape(large)
    sizes = [1] * (len(target) - len(sizes)) + sizes
    kept = next(
        (axis for axis, pair in enumerate(zip(sizes, target, strict=True)) if not facts.equal(*pair)), len(target)
    )
    return all(facts.equal(size, 1) for size in sizes[kept:])


def squared(node: Node) -> tuple[Node, list[Node]] | None:
    """(a, the nodes after it) if `node` is a * a or |a| * |a|."""
    if walk.is_call(node, aten.pow.Tensor_Scalar) and walk.operand(node, 1) == 2:
        bases = [walk.operand(node)]
    elif (pair := factors(node)) and all(map(is_float, pair)) and facts.same_shape(*pair) and same_values(*pair):
        bases = list(pair)
    else:
        return None
    between = [node, *(cast for base in bases for cast in walk.widenings(base))]
    base = walk.before_widening(bases[0])
    return (walk.operand(base), [*between, base]) if walk.is_call(base, aten.abs.default) else (base, between)


class Reduction(NamedTuple):
    kind: str  # mean, sum, variance, max or min
    input: Node
    length: int | None  # of the runs of values that it reduces; None unless it is over trailing axes
    nodes: list[Node]

    def is_over(self, length: Any) -> bool:
        """Whether it reduces runs of `length` values."""
        return self.length is not None and length is not None and facts.equal(self.length, length)


_REDUCTIONS: dict[object, str] = {
    aten.mean.dim: "mean",
    aten.mean.default: "mean",
    aten.sum.dim_IntList: "sum",
    aten.var.correction: "variance",
    aten.amax.default: "max",
    aten.max.default: "max",
    aten.amin.default: "min",
    aten.min.default: "min",
}
_PICKED_REDUCTIONS = {
    (aten.max.dim, 0): "max",
    (aten.min.dim, 0): "min",
    (aten.var_mean.correction, 0): "variance",
    (aten.var_mean.correction, 1): "mean",
}


def reduction(node: Node) -> Reduction | None:
    if walk.is_call(node, aten.div.Tensor) and isinstance(count := facts.size(walk.operand(node, 1)), torch.SymInt):
        total = reduction(walk.operand(node)) if is_float(node) and facts.dtype(node) == torch.float32 else None
        is_mean = total and total.kind == "sum" and total.is_over(count)
        return total._replace(kind="mean", nodes=[node, *total.nodes]) if total and is_mean else None
    call, kind = node, _REDUCTIONS.get(node.target)
    if walk.is_call(node, operator.getitem):
        call = walk.operand(node)
        kind = _PICKED_REDUCTIONS.get((call.target, walk.operand(node, 1)))
    if kind is None or not is_float(node) or not is_float(walk.operand(call)):
        return None
    named = walk.arguments(call)
    if facts.dtype(node) not in (facts.dtype(named["self"]), torch.float32):
        return None
    if kind == "variance" and named["correction"] != 0:
        return None
    sizes, axes = facts.shape(named["self"]), named.get("dim")
    listed = [axes] if isinstance(axes, int) else axes or range(len(sizes))
    reduced = {axis % len(sizes) for axis in listed} if sizes else set()
    first = min(reduced, default=0)
    trailing = all(axis in reduced or facts.equal(sizes[axis], 1) for axis in range(first, len(sizes)))
    return Reduction(kind, named["self"], math.prod(sizes[first:]) if trailing else None, [node, call])


def _clipped_at_zero(node: Node, *targets: object) -> tuple[Node, list[Node]]:
    """Looks through a minimum or maximum with zero."""
    if (
        walk.is_call(node, *targets)
        and constant(walk.operand(node, 1)) == 0
        and facts.same_shape(node, walk.operand(node))
    ):
        return walk.operand(node), [node]
    return node, []


def _largest(node: Node) -> Reduction | None:
    """max(x), or anything from that up to max(|x|)."""
    inner, between = _clipped_at_zero(node, aten.maximum.default, aten.clamp_min.default)
    if walk.is_call(node, aten.abs.default):
        inner, between = walk.operand(node), [node]
    found = reduction(inner)
    return found._replace(nodes=found.nodes + between) if found and found.kind == "max" else None


def _smallest_negated(node: Node) -> Reduction | None:
    """-min(x), or anything from that up to max(|x|)."""
    if not walk.is_call(node, aten.neg.default, aten.abs.default):
        return None
    inner, between = _clipped_at_zero(walk.operand(node), aten.minimum.default, aten.clamp_max.default)
    found = reduction(inner)
    return found._replace(nodes=[*found.nodes, node, *between]) if found and found.kind == "min" else None


def largest_magnitude(node: Node) -> Reduction | None:
    """max(|x|), or max(max(x), -min(x))."""
    if (found := reduction(node)) and found.kind == "max":
        chain = walk.lineage(found.input, walk.keeps_order)
        if walk.is_call(chain[0], aten.abs.default) and is_float(walk.operand(chain[0])):
            return found._replace(input=walk.operand(chain[0]), nodes=found.nodes + chain)
    if walk.is_call(node, aten.maximum.default) and facts.same_shape(*node.args):  # type: ignore[arg-type]
        for first in (0, 1):
            high, low = _largest(walk.operand(node, first)), _smallest_negated(walk.operand(node, 1 - first))
            if high and low and high.input is low.input and high.is_over(low.length):
                return high._replace(nodes=[node, *high.nodes, *low.nodes])
    return None
