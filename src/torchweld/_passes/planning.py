"""Chooses which producers and quantizations to join, and where each joined op goes. Edits nothing."""

from dataclasses import dataclass, field

import torch
from torch._ops import OpOverload
from torch.fx import Graph, Node

from torchweld import _recognize
from torchweld._graph import facts, remarks, walk
from torchweld._recognize import residual
from torchweld._recognize.records import Consumed, Declined, Produced
from torchweld._report import NORM_QUANT, Report
from torchweld._specs import AddRMSNorm, Quantize

_MOST_NODES_TO_RECOMPUTE = 16


@dataclass
class Group:
    """Equal quantizations of one value, in graph order."""

    value: Node
    spec: Quantize[Node]
    consumers: list[Consumed] = field(default_factory=list)

    def path(self, consumer: Consumed) -> list[Node]:
        """The views and exact casts between the value and `consumer`."""
        chain = walk.lineage(consumer.input)
        return chain[chain.index(self.value) + 1 :]


@dataclass(frozen=True)
class Fusion:
    producer: Produced
    group: Group
    store_value: bool
    before: Node  # where the op goes
    recomputed: list[Node]  # operands that come after that place, with what they need


@dataclass
class Plan:
    fusions: list[Fusion] = field(default_factory=list)
    unfused: list[Group] = field(default_factory=list)
    report: Report = field(default_factory=Report)


def plan(graph: Graph, disabled: frozenset[str]) -> Plan:
    result = Plan()
    findings = _recognize.scan(graph)
    position = walk.positions(graph)
    missed = [(NORM_QUANT, node, reason) for node, reason in findings.near_misses]

    by_producer: dict[Node, list[Group]] = {producer.root: [] for producer in findings.producers.values()}
    for group in _groups(findings):
        if producer := findings.producers.get(group.value):
            by_producer[producer.root].append(group)
        else:
            result.unfused.append(group)
            reason = f"the quantized value comes from {_describe(group.value)}, not from a recognised norm"
            missed.append((NORM_QUANT, group.consumers[0].root, reason))

    taken_sums: set[Node] = set()
    for root, groups in by_producer.items():
        if not groups:
            missed.append((NORM_QUANT, root, "no quantization reads this norm's output directly"))
            continue
        # The most widely shared quantization saves the most; a tie goes to the first.
        groups.sort(key=lambda group: -len(group.consumers))
        producer = findings.producers[groups[0].value]
        try:
            if producer.fusion in disabled:
                raise Declined(f"{producer.fusion} is disabled")
            fusion = _best_fusion(producer, groups[0], taken_sums, position)
        except Declined as declined:
            missed.append((producer.fusion, root, str(declined)))
            result.unfused += groups
            continue
        result.fusions.append(fusion)
        result.unfused += groups[1:]
        taken_sums.update(fusion.producer.residuals)
        result.report.fused.append(remarks.remark(producer.fusion, root, _explain(fusion)))
        reason = "the norm is already fused with a different quantization, and stores its output for this one"
        missed += [(producer.fusion, group.consumers[0].root, reason) for group in groups[1:]]

    missed.sort(key=lambda miss: position[miss[1]])
    result.report.missed = [remarks.remark(*miss) for miss in missed]
    return result


def _groups(findings: _recognize.Findings) -> list[Group]:
    groups: dict[tuple[Node, Quantize[Node]], Group] = {}
    for consumer in findings.consumers:
        chain = walk.lineage(consumer.input)
        value = next((node for node in chain if node in findings.producers), chain[0])
        groups.setdefault((value, consumer.spec), Group(value, consumer.spec)).consumers.append(consumer)
    return list(groups.values())


def _best_fusion(producer: Produced, group: Group, taken_sums: set[Node], position: dict[Node, int]) -> Fusion:
    extended = residual.with_add(producer)
    if extended and taken_sums.isdisjoint(extended.residuals):
        try:
            return _place(extended, group, position)
        except Declined:
            pass  # the norm may still fuse without the add
    return _place(producer, group, position)


def _place(producer: Produced, group: Group, position: dict[Node, int]) -> Fusion:
    """Puts the op as late as the readers of its outputs allow, when most of its operands exist."""
    consumers = {consumer.root for consumer in group.consumers}
    on_path = {producer.output, *(node for consumer in group.consumers for node in group.path(consumer))}
    store_value = any(user not in on_path and user not in consumers for node in on_path for user in node.users)
    if store_value and not facts.is_dense(producer.output):
        raise Declined("other code reads the norm's output, which is not laid out row by row")

    readers = [user for node in producer.residuals for user in node.users if user not in producer.members]
    readers += [group.consumers[0].root, *(producer.output.users if store_value else ())]
    before = min(readers, key=position.__getitem__)
    operands = {**vars(producer.spec), **vars(group.spec)}
    recomputed: set[Node] = set()
    for name, operand in operands.items():
        if isinstance(operand, Node):
            recomputed |= _late_nodes(name, operand, position[before], position, producer)
    return Fusion(producer, group, store_value, before, sorted(recomputed, key=position.__getitem__))


def _late_nodes(name: str, operand: Node, limit: int, position: dict[Node, int], producer: Produced) -> set[Node]:
    """What it takes to have `operand` by `limit`: a few cheap nodes, such as the cast of a scale."""
    late: set[Node] = set()
    pending = [operand]
    while pending:
        node = pending.pop()
        if node is producer.output:
            raise Declined(f"the {name} is computed from the norm's whole output, so it cannot be known in time")
        if position[node] >= limit and node not in late:
            late.add(node)
            pending += node.all_input_nodes
            if len(late) > _MOST_NODES_TO_RECOMPUTE:
                break
    if len(late) > _MOST_NODES_TO_RECOMPUTE or not all(map(_is_cheap, late)):
        raise Declined(f"the {name} is computed after other code has read the norm's output")
    return late


def _is_cheap(node: Node) -> bool:
    if node.op == "get_attr" or walk.is_cast(node) or walk.is_view(node):
        return True
    if walk.is_call(node, walk.aten.full.default, walk.aten.lift_fresh_copy.default):
        return True
    return isinstance(node.target, OpOverload) and torch.Tag.pointwise in node.target.tags


def _describe(node: Node) -> str:
    while walk.is_view(node) or walk.is_call(node, walk.aten.clone.default):
        node = walk.operand(node)
    if node.op != "call_function":
        return "outside the graph"
    return str(getattr(node.target, "overloadpacket", node.target))


def _explain(fusion: Fusion) -> str:
    producer = "add + RMSNorm" if isinstance(fusion.producer.spec, AddRMSNorm) else "RMSNorm"
    scales = "per-token" if fusion.group.spec.scale is None else "static"
    readers = len(fusion.group.consumers)
    return f"{producer} + {scales} FP8" + (f", once for {readers} readers" if readers > 1 else "")
