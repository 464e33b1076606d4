"""Reads a chain of elementwise nodes as a program of `torchweld._ir.steps`."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from torchweld._compiler.graph import facts, walk
from torchweld._compiler.graph.walk import aten
from torchweld._compiler.recognize import idioms
from torchweld._ir.steps import COMPARISONS, OPERAND, Step


class Link(NamedTuple):
    """`node` is `steps` of `input`, reshaped, or with each element repeated in a run."""

    node: Node
    input: Node
    steps: tuple[Step, ...] = ()
    operand: Node | None = None  # what $ stands for
    condition: Node | None = None  # of a `where`; it tests an earlier value of the chain

    @property
    def repeats(self) -> bool:
        return not facts.same_count(self.node, self.input)


class Chain(NamedTuple):
    start: Node
    links: list[Link]

    @property
    def values(self) -> list[Node]:
        return [self.start, *(link.node for link in self.links)]

    @property
    def nodes(self) -> list[Node]:
        return [link.node for link in self.links] + [link.condition for link in self.links if link.condition]

    @property
    def operands(self) -> set[Node]:
        return {link.operand for link in self.links if link.operand}

    @property
    def steps(self) -> list[Step]:
        tests = {walk.operand(link.condition): comparison(link.condition) for link in self.links if link.condition}
        steps: list[Step] = []
        for link in self.links:
            steps += [*filter(None, [tests.get(link.input)]), *link.steps]
        return steps

    @property
    def is_valid(self) -> bool:
        """One program holds it: at most one tensor operand, and one condition, on a value of the chain."""
        guards = [(self.links[: at + 1], link.condition) for at, link in enumerate(self.links) if link.condition]
        for earlier, condition in guards:
            if walk.operand(condition) not in [link.input for link in earlier] or any(link.repeats for link in earlier):
                return False
        return len(guards) <= 1 and len(self.operands) <= 1


def trace(end: Node, stop: Callable[[Node], object] = lambda node: False) -> Chain:
    """Walks back from `end` for as long as steps describe the nodes, or until `stop` holds."""
    links: list[Link] = []
    while len(links) < _LONGEST and not stop(end) and (link := read_link(end)):
        links.insert(0, link)
        end = link.input
    while not Chain(end, links).is_valid:
        end = links.pop(0).node
    return Chain(end, links)


def with_constants(end: Node, stop: Callable[[Node], object] = lambda node: False) -> Chain:
    """As `trace`, through nodes that keep the shape and read no other tensor."""

    def is_other(node: Node) -> bool:
        link = read_link(node)
        return not link or bool(link.operand or link.condition) or not facts.same_shape(node, link.input)

    return trace(end, lambda node: stop(node) or is_other(node))


_LONGEST = 48
_FUNCTIONS = {
    aten.sqrt.default: Step("sqrt"),
    aten.rsqrt.default: Step("rsqrt"),
    aten.reciprocal.default: Step("over", 1.0),
    aten.log2.default: Step("log2"),
    aten.exp2.default: Step("exp2"),
    aten.ceil.default: Step("ceil"),
    aten.floor.default: Step("floor"),
    aten.round.default: Step("rint"),
}
_POWERS = {0.5: Step("sqrt"), -0.5: Step("rsqrt"), -1: Step("over", 1.0), 2: Step("square")}
BINARY: dict[object, str] = {
    aten.add.Tensor: "add",
    aten.add.Scalar: "add",
    aten.mul.Tensor: "mul",
    aten.mul.Scalar: "mul",
    aten.div.Tensor: "div",
    aten.div.Scalar: "div",
    aten.minimum.default: "min",
    aten.maximum.default: "max",
    aten.clamp_max.default: "min",
    aten.clamp_min.default: "max",
    aten.clamp_max.Tensor: "min",
    aten.clamp_min.Tensor: "max",
}
_TESTS = {getattr(getattr(aten, name), overload): name for name in COMPARISONS for overload in ("Scalar", "Tensor")}


def rounding(dtype: torch.dtype) -> tuple[Step, ...]:
    return () if dtype == torch.float32 else (Step(str(dtype).removeprefix("torch.")),)


def read_link(node: Node) -> Link | None:
    if node.op != "call_function" or not idioms.is_float(node) or not node.args:
        return None
    first = walk.operand(node)
    if idioms.is_float(first):
        if walk.keeps_order(node) or (walk.is_call(node, aten.expand.default) and idioms.repeats_in_runs(first, node)):
            return Link(node, first)
        if walk.is_cast(node):
            return Link(node, first, rounding(facts.dtype(node)))
    link = _function(node) or _binary(node) or _guard(node)
    if link is None or not idioms.is_float(link.input) or not facts.same_count(node, link.input):
        return None
    # A 0-d fp32 tensor beside a 16-bit one is rounded first on some devices and not on others.
    is_exact = all(facts.holds(facts.dtype(node), facts.dtype(each)) for each in (link.input, link.operand) if each)
    narrowed = not (is_exact or walk.is_call(node, aten.minimum.default, aten.maximum.default))
    if narrowed or facts.device(link.input) != facts.device(node):
        return None
    return link._replace(steps=link.steps + rounding(facts.dtype(node))) if link.steps else link


def _function(node: Node) -> Link | None:
    if node.target in _FUNCTIONS:
        return Link(node, walk.operand(node), (_FUNCTIONS[node.target],))
    if node.target == aten.pow.Tensor_Scalar and walk.operand(node, 1) in _POWERS:
        return Link(node, walk.operand(node), (_POWERS[walk.operand(node, 1)],))
    if node.target in (aten.pow.Scalar, aten.pow.Tensor_Tensor) and idioms.constant(walk.operand(node)) == 2:
        return Link(node, walk.operand(node, 1), (Step("exp2"),))
    return None


def _binary(node: Node) -> Link | None:
    name = BINARY.get(node.target)
    if name is None or (name == "add" and not idioms.addends(node)):
        return None
    a, b = walk.operand(node), walk.operand(node, 1)
    for value, argument, swapped in ((a, b, False), (b, a, True)):
        number = idioms.constant(argument)
        if number is not None and idioms.is_float(value):
            if swapped and number != facts.rounded(number, facts.dtype(node)) and facts.dtype(node).itemsize == 2:
                return None  # whether a constant on the left is rounded first differs by op and by device
            return Link(node, value, _with_constant(name, number, argument, swapped, node))
    # With one token, both have one element. The chain runs through the one that is computed.
    for value, argument, swapped in sorted([(a, b, False), (b, a, True)], key=lambda order: idioms.is_input(order[0])):
        if idioms.is_float(value) and _is_scalar_operand(argument, node):
            return Link(node, value, (Step("over" if name == "div" and swapped else name, OPERAND),), argument)
    return None


def _with_constant(name: str, number: float, argument: Any, swapped: bool, node: Node) -> tuple[Step, ...]:
    on_device = facts.is_tensor(argument) and facts.device(argument) == facts.device(node)
    on_cpu = facts.device(node).type == "cpu"
    # Eager code keeps a constant in fp32, but for these, which it rounds to the result's dtype.
    if (name == "add" and on_cpu) or (on_device and (not on_cpu or not facts.equal(facts.numel(argument), 1))):
        number = facts.rounded(number, facts.dtype(node))
    if name == "div":
        name = "over" if swapped else "true_div" if on_device or number == 0 else "div"
    return () if name == "mul" and number == 1 else (Step(name, number),)


def _is_scalar_operand(argument: Any, node: Node) -> bool:
    one_element = idioms.is_float(argument) and facts.equal(facts.numel(argument), 1)
    return one_element and facts.device(argument) == facts.device(node)


def _guard(node: Node) -> Link | None:
    found = selection(node)
    return found if found and found.condition and facts.same_shape(found.condition, node) else None


def selection(node: Node) -> Link | None:
    """Reads where(test, value, constant), in either order, and value[test] = constant."""
    if walk.is_call(node, aten.where.self):
        condition, first, second = (walk.operand(node, index) for index in range(3))
        readings = [("keep_if", first, second), ("keep_unless", second, first)]
    elif walk.is_call(node, aten.index_put.default) and len(node.args) == 3 and len(walk.operand(node, 1)) == 1:
        condition, readings = walk.operand(node, 1)[0], [("keep_unless", walk.operand(node), walk.operand(node, 2))]
    else:
        return None
    for name, value, fallback in readings if comparison(condition) else ():
        if (number := idioms.constant(fallback)) is not None:
            return Link(node, value, (Step(name, number),), condition=condition)
    return None


def comparison(condition: Node) -> Step | None:
    if not walk.is_call(condition, *_TESTS) or not idioms.is_float(tested := walk.operand(condition)):
        return None
    number = idioms.constant(walk.operand(condition, 1))
    if number is None or not facts.same_shape(condition, tested):
        return None
    threshold = walk.operand(condition, 1)
    compared_in = torch.result_type(
        facts.value(tested), facts.value(threshold) if facts.is_tensor(threshold) else number
    )
    return Step(_TESTS[condition.target], facts.rounded(number, compared_in)) if compared_in.itemsize <= 4 else None


def names(steps: Iterable[Step]) -> list[str]:
    return [step.name for step in steps]


def arithmetic(steps: Sequence[Step]) -> list[Step]:
    """The steps that are not roundings to a dtype."""
    return [step for step in steps if step.name not in ("float16", "bfloat16")]
