"""Reads a chain of elementwise nodes on one or two tensors as a formula, with each of its roundings."""

import itertools
from collections.abc import Container
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from torchweld._compiler.graph import calls, facts, walk
from torchweld._compiler.graph.walk import aten
from torchweld._compiler.recognize import chains, idioms
from torchweld._compiler.recognize.records import Produced
from torchweld._ir import formulas
from torchweld._ir.specs import Activation, Epilogue, Quantize
from torchweld._ops.linear_family import LINEAR

_MOST_NODES = 48
_FUNCTIONS = ("abs", "exp", "expm1", "log", "log1p", "erf", "tanh", "sigmoid")
_UNARY: dict[object, tuple[Any, ...]] = {getattr(aten, name).default: (name,) for name in _FUNCTIONS}
_UNARY |= {aten.neg.default: ("mul", -1.0), aten.relu.default: ("max", 0.0)}
_OTHERS = chains.BINARY | {aten.sub.Tensor: "sub", aten.sub.Scalar: "sub", aten.where.self: "where"}


class _Operation(NamedTuple):
    """Each step is an op and its other operands. It takes the result of the one before, or else `first`."""

    first: Node | float
    steps: list[tuple[Any, ...]]
    members: tuple[Node, ...] = ()  # beside the node itself

    @property
    def operands(self) -> set[Node]:
        return {_root(each) for each in (self.first, *itertools.chain(*self.steps)) if isinstance(each, Node)}

    @property
    def has_plain_numbers(self) -> bool:
        """Triton makes 0.0 of a constant -0.0, and ops differ on whether a bound of NaN spreads."""
        lines = [("", self.first), *self.steps]
        return not any(
            str(each) == "-0.0" or (str(each) == "nan" and op in ("min", "max")) for op, *rest in lines for each in rest
        )


def _root(node: Node) -> Node:
    return walk.lineage(node)[0]


def _operation(node: Node) -> _Operation | None:
    if test := chains.comparison(node):
        return _Operation(walk.operand(node), [test])
    if not (node.op == "call_function" and idioms.is_float(node) and facts.shape(node)):
        return None
    rounding = chains.rounding(facts.dtype(node))
    if (link := chains.read_link(node)) and not (link.operand or link.condition):
        jumps = {"rint", "ceil", "floor"} & set(chains.names(link.steps))  # they would magnify a last bit
        return None if jumps or not facts.same_rows(node, link.input) else _Operation(link.input, [*link.steps])
    if node.target in _UNARY and idioms.is_float(x := walk.operand(node)):
        return _Operation(x, [_UNARY[node.target], *rounding])
    if node.target == aten.pow.Tensor_Scalar and node.args[1] == 3 and idioms.is_float(x := walk.operand(node)):
        return _Operation(x, [("square",), *rounding, ("mul", x), *rounding])
    if node.target not in _OTHERS or node.kwargs or len(node.args) != 2 + (node.target == aten.where.self):
        return None
    first, *others = operands = [_operand(each, node) for each in node.args]
    if None in operands or not any(isinstance(each, Node) for each in operands[: 1 + (_OTHERS[node.target] == "sub")]):
        return None
    return _silu(node) or _Operation(first, [(_OTHERS[node.target], *others), *rounding])


def _operand(argument: Any, node: Node) -> Any:
    """A tensor of the shape of `node`, or a number that no device would round. Or else None."""
    if (number := idioms.constant(argument)) is not None:
        return number if facts.dtype(node).itemsize == 4 or number == facts.rounded(number, facts.dtype(node)) else None
    is_condition = node.target == aten.where.self and argument is node.args[0]
    return argument if (is_condition or idioms.is_float(argument)) and facts.same_shape(argument, node) else None


def _silu(node: Node) -> _Operation | None:
    """x / (exp(-x) + 1) in fp32, which a kernel can do with no division."""
    x, path = walk.operand(node), [walk.operand(node, 1)]
    for target, rest in (aten.add.Tensor, (1,)), (aten.exp.default, ()), (aten.neg.default, ()):
        if not (walk.is_call(last := path[-1], target) and last.args[1:] == rest and not last.kwargs):
            return None
        path.append(last.args[0])
    is_silu = node.target == aten.div.Tensor and path.pop() is x and facts.dtype(last) == torch.float32
    return _Operation(x, [("silu",)], tuple(path)) if is_silu else None


_Region = dict[Node, _Operation | None]


def _grown(node: Node, region: _Region, inputs: set[Node], stop: Container[Node]) -> tuple[_Region, set[Node]] | None:
    """Takes in the input `node`, and as few nodes before it as leave two inputs. None may have a reader outside."""
    fresh = {node}
    while fresh and len(region) < _MOST_NODES:
        fresh.remove(node := max(fresh))
        is_private = not region or all(reader in region for reader in walk.readers(node))
        if is_private and node not in stop and (operation := _operation(node)) and operation.has_plain_numbers:
            region = dict.fromkeys(operation.members) | region | {node: operation}
            inputs, fresh = inputs - {node} | operation.operands, fresh | operation.operands
            # To start with a rounding would only make the input wider.
            if len(inputs) <= 2 and all(map(idioms.is_float, inputs)) and not walk.is_cast(node):
                return region, inputs
    return None


def _formula(region: _Region) -> tuple[list[formulas.Line], list[Node]]:
    """And its inputs, in the order in which it first reads them."""
    lines, inputs, names = list[formulas.Line](), list[Node](), dict[Node, Any]()

    def name_of(operand: Any) -> Any:
        if isinstance(operand, Node) and (operand := _root(operand)) not in names:
            names[operand] = formulas.INPUTS[len(inputs)]
            inputs.append(operand)
        return names.get(operand, operand)

    for node in sorted(region):
        if operation := region[node]:
            value = name_of(operation.first)
            for op, *others in operation.steps:
                lines.append(formulas.Line(op, (value, *(name_of(each) for each in others if each is not None))))
                value = f"v{len(lines) - 1}"
            names[node] = value
    return lines[: int(value[1:]) + 1] if value not in formulas.INPUTS else [], inputs


def ending_at(end: Node, stop: Container[Node] = ()) -> Produced | None:
    """The longest chain that gives `end`, and takes in no node of `stop`."""
    region: _Region = {}
    inputs, pending = {end}, [end]
    while pending:
        if grown := _grown(pending.pop(), region, inputs, stop):
            (region, inputs), pending = grown, sorted(grown[1])
    lines, roots = _formula(region) if region else ([], [])
    if lines and lines[-1].op == str(facts.dtype(end)).removeprefix("torch."):
        lines.pop()  # the spec rounds its result
    # The kernel takes both in one shape, and must copy rows that are not plain.
    views = [[each for each in walk.descendants(root) if each < end] for root in roots]
    alike = [each for each in itertools.product(*views) if facts.same_shape(each[0], each[-1])] if lines else []
    if not (alike and idioms.is_float(end)):
        return None
    x, *up = min(alike, key=lambda each: not all(map(facts.has_plain_rows, each)))
    spec = Activation(x, formulas.text_of(lines), next(iter(up), None), dtype=facts.dtype(end))
    return Produced(spec, min(region), end, frozenset(region))


def _after_other_columns(joined: Node, stop: Container[Node]) -> Produced | None:
    """cat([lead, a chain], -1), as Flux has before its last projection."""
    parts, axis = walk.arguments(joined).values() if walk.is_call(joined, aten.cat.default) else ([], 0)
    if len(parts) != 2 or axis not in (-1, len(facts.shape(joined)) - 1) or not facts.is_positive(facts.numel(joined)):
        return None
    chain, lead = ending_at(_root(parts[1]), stop), walk.cheapest_to_read(walk.lineage(parts[0]))
    if not chain or facts.dtype(chain.output) != facts.dtype(joined) or not facts.is_positive(facts.width(lead)):
        return None
    spec: Any = chain.spec
    return replace(chain, spec=replace(spec, lead=lead), root=joined, output=joined) if idioms.is_float(lead) else None


def before_a_layer(node: Node, stop: Container[Node] = ()) -> Produced | None:
    """The activation that gives `node`, if a matmul reads that or it leaves the graph."""
    if walk.keeps_rows(node) or not any(
        each.op == "output" or each.target in walk.MATMULS or calls.family_of(each) is LINEAR
        for each in walk.readers(node)
    ):
        return None
    found: Any = ending_at(node, stop)
    return found if found and not formulas.is_affine(found.spec.function) else None


def find(node: Node, epilogue: Epilogue | None, stop: Container[Node]) -> Produced | None:
    """The chain that gives `node`, if it is worth a kernel with its `epilogue`, or a remark without one."""
    if epilogue is None:
        return before_a_layer(node, stop)
    found: Any = _after_other_columns(node, stop) or ending_at(node, stop)
    if found and formulas.is_affine(found.spec.function):  # Inductor may do that while it computes the inputs
        inputs = filter(None, (found.spec.x, found.spec.up))
        return found if isinstance(epilogue, Quantize) and all(map(walk.is_in_memory, inputs)) else None
    return found
