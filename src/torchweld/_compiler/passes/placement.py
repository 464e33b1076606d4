"""Where a fused op goes, and what it must store for other readers."""

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass, field

from torch.fx import Node

from torchweld._compiler.graph import facts, walk
from torchweld._compiler.recognize import residual
from torchweld._compiler.recognize.records import Consumed, Declined, Produced
from torchweld._ir.operands import tensors_of
from torchweld._ir.specs import Epilogue, RowOp

_MOST_NODES_TO_RECOMPUTE = 16


@dataclass
class Group:
    """Equal epilogues of one value, in graph order."""

    value: Node
    spec: Epilogue | None
    consumers: list[Consumed] = field(default_factory=list)


@dataclass(frozen=True)
class Fusion:
    op: RowOp[Node]
    producer: Produced
    consumers: list[Consumed]
    before: Node  # where the op goes
    recomputed: list[Node]  # operands that come after that place, with what they need


def place_with_add(producer: Produced, group: Group, position: dict[Node, int], taken_sums: set[Node]) -> Fusion:
    """With the residual add before the producer, if there is one that no other op has taken."""
    extended = residual.with_add(producer)
    if extended and taken_sums.isdisjoint(extended.residuals):
        with contextlib.suppress(Declined):  # the norm may still fuse without the add
            return place(extended, group, position)
    return place(producer, group, position)


def place(producer: Produced, group: Group, position: dict[Node, int]) -> Fusion:
    """Puts the op as late as the readers of its outputs allow, when most of its operands exist."""
    if not facts.is_positive(facts.width(producer.spec.x)):
        raise Declined("the rows may be empty")
    inside, covered = _nodes_of(group)
    is_computed = producer.output is not producer.spec.x
    store_value = is_computed and is_read_elsewhere(group)
    if store_value and not facts.is_dense(producer.output):
        raise Declined(
            "other code reads the same value, which is not laid out row by row",
            "call .contiguous() before the producer",
        )

    readers = [consumer.root for consumer in group.consumers]
    readers += [node for consumer in group.consumers for nodes in consumer.outputs.values() for node in nodes]
    readers += [user for node in producer.residuals for user in node.users if user not in producer.members]
    readers += [user for node in covered for user in node.users if user not in inside]
    readers += producer.output.users if store_value else ()
    before = min(readers, key=position.__getitem__)

    op = RowOp(producer.spec, group.spec, producer.add, store_value and group.spec is not None)
    stages = filter(None, (op.add, op.producer, op.epilogue))
    recomputed = late_operands(stages, position[before], position, producer.output if is_computed else None)
    return Fusion(op, producer, group.consumers, before, recomputed)


def _nodes_of(group: Group) -> tuple[set[Node], set[Node]]:
    """All from the value to the epilogues' outputs, and those of them that a fused op covers."""
    inside, covered = {group.value}, set[Node]()
    for consumer in group.consumers:
        path = walk.lineage(consumer.input)
        inside.update(path[path.index(group.value) :], consumer.members)
        covered.update(consumer.covered)
    return inside, covered


def is_read_elsewhere(group: Group, earlier: Iterable[Node] = ()) -> bool:
    """Whether code outside the group needs its value, which `earlier` nodes hold too."""
    inside, covered = _nodes_of(group)
    inside.update(earlier)
    return any(not inside.issuperset(node.users) for node in inside - covered)


def late_operands(stages: Iterable[object], limit: int, position: dict[Node, int], value: Node | None) -> list[Node]:
    """What to compute once more so that `stages` have their operands by `limit`. None may depend on `value`."""
    late: set[Node] = set()
    for stage in stages:
        for _, name, operand in tensors_of(stage):
            late |= _late_nodes(_NAMES.get(name, name), operand, limit, position, value)
    return sorted(late, key=position.__getitem__)


_NAMES = {
    "operand": "scale",
    "up": "gated tensor",
    "x": "input",
    "weights": "weight",
    "codes": "weight",
    "weight_scales": "weight's scale",
    "biases": "bias",
    "values": "value to cache",
    "slots": "place in the cache",
}


def _late_nodes(name: str, operand: Node, limit: int, position: dict[Node, int], value: Node | None) -> set[Node]:
    """What it takes to have `operand` by `limit`: a few cheap nodes, such as the cast of a scale."""
    late: set[Node] = set()
    pending = [operand]
    while pending and len(late) <= _MOST_NODES_TO_RECOMPUTE:
        node = pending.pop()
        if node is value:
            raise Declined(f"the {name} is computed from the value that it scales, so it is not known in time")
        if position[node] >= limit and node not in late:
            late.add(node)
            pending += node.all_input_nodes
    if len(late) > _MOST_NODES_TO_RECOMPUTE or not all(map(_is_cheap, late)):
        raise Declined(f"the {name} is computed after other code has read the value", "compute it earlier")
    return late


def _is_cheap(node: Node) -> bool:
    is_constant = node.op == "get_attr" or walk.is_call(node, walk.aten.full.default, walk.aten.lift_fresh_copy.default)
    return is_constant or walk.is_cast(node) or walk.is_view(node) or walk.is_elementwise(node)
