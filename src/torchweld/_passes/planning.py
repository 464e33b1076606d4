"""Chooses which producers and epilogues to join. Edits nothing."""

import contextlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from torch._ops import OpOverload
from torch.fx import Graph, Node

from torchweld import _recognize
from torchweld._graph import facts, walk
from torchweld._passes import all_reduce, attention, wording
from torchweld._passes.placement import Fusion, Group, place
from torchweld._passes.reporting import in_order
from torchweld._recognize import Note, norm, residual
from torchweld._recognize.attention import path_from
from torchweld._recognize.records import Attended, Declined, Produced, own_row_op
from torchweld._report import Report
from torchweld._specs import Activation, Norm, Pad, Producer, Quantize

_MATMULS = ("mm", "addmm", "bmm", "_int_mm", "_scaled_mm", "_scaled_mm_v2", "scaled_mm")


@dataclass
class Plan:
    fusions: list[Fusion] = field(default_factory=list)
    attentions: list[attention.AttentionFusion] = field(default_factory=list)
    all_reduces: list[all_reduce.AllReduceFusion] = field(default_factory=list)
    report: Report = field(default_factory=Report)
    count: int = 0  # of producers fused


def plan(graph: Graph, disabled: frozenset[str]) -> Plan:
    return _Planner(graph, disabled).run()


class _Planner:
    def __init__(self, graph: Graph, disabled: frozenset[str]) -> None:
        self.disabled = disabled
        self.findings = _recognize.scan(graph)
        self.position = walk.positions(graph)
        self.plan = Plan()
        self.fused: list[Note] = []
        self.missed = list(self.findings.near_misses)
        self.taken_sums: set[Node] = set()

    def run(self) -> Plan:
        producers = self.findings.producers
        last_stages = {stage.root: stage for stage in producers.values()}
        readers: dict[Node, list[Group]] = {root: [] for root in last_stages}
        attentions = {output: each for each in self.findings.attentions for output in each.outputs}
        quantizations: dict[Node, list[attention.Reader]] = {each.root: [] for each in attentions.values()}
        for group in self.groups():
            if group.value in producers:
                readers[producers[group.value].root].append(group)
            elif isinstance(group.spec, Quantize) and (path := path_from(group.value, attentions)):
                quantizations[attentions[path[0]].root].append(attention.Reader(group, path))
            elif walk.lineage(group.value, walk.keeps_order)[0] in producers:
                self.alone(group, "a view regroups the rows; a group's size must be 32, 64 or 128, and the width fixed")
            else:
                origin = wording.origin(group.value)
                self.alone(group, f"the value comes from {origin}, not from a norm or an activation")
        for root, groups in readers.items():
            if groups:
                self.join(groups)
            else:
                self.unread(last_stages[root])
        for each in self.findings.attentions:
            if each.outputs:
                self.attend(each, quantizations[each.root])
        if self.findings.reductions:
            self.reduce_first(last_stages.values())
        self.plan.count = len({note.node for note in self.fused})
        self.plan.report = Report(in_order(self.fused, self.position), in_order(self.missed, self.position))
        return self.plan

    def groups(self) -> list[Group]:
        groups: dict[object, Group] = {}
        for consumer in self.findings.consumers:
            chain = walk.lineage(consumer.input)
            value = chain[0] if chain[0] in self.findings.producers else walk.cheapest_to_read(chain)
            groups.setdefault((value, consumer.spec), Group(value, consumer.spec)).consumers.append(consumer)
        return list(groups.values())

    def unread(self, stage: Produced) -> None:
        why = norm.why_unread(stage.output) if isinstance(stage.spec, Norm) else None
        reason = why or "no quantization or pad reads its output directly"
        self.missed.append(Note(wording.fusion_name(stage.spec, None), stage.root, reason))

    def join(self, groups: list[Group]) -> None:
        """Fuses one producer with one of the groups that read it."""

        def name_of(group: Group) -> str:
            return wording.fusion_name(self.findings.producers[group.value].spec, group.spec)

        # The most widely shared epilogue saves the most; a tie goes to the first.
        best, *others = sorted(groups, key=lambda group: (name_of(group) in self.disabled, -len(group.consumers)))
        producer = self.findings.producers[best.value]
        try:
            self.accept(name_of(best), producer.root, lambda: self.best_fusion(producer, best))
        except Declined as declined:
            self.missed.append(Note(name_of(best), producer.root, str(declined)))
            for group in groups:
                self.merge_own_ops(group)
            return
        for group in others:
            self.alone(
                group,
                "its producer is fused with another epilogue, and stores its output for this one",
                group.value is best.value,
            )

    def accept(self, name: str, root: Node, make: Callable[[], Fusion]) -> None:
        if name in self.disabled:
            raise Declined(f"{name} is disabled")
        fusion = make()
        self.plan.fusions.append(fusion)
        self.taken_sums.update(fusion.producer.residuals)
        self.fused.append(Note(name, root, wording.describe(fusion.op, len(fusion.consumers))))

    def best_fusion(self, producer: Produced, group: Group) -> Fusion:
        if isinstance(producer.spec, Activation) and producer.spec.up is not None:
            gated = self.findings.producers.get(walk.lineage(producer.spec.up)[0])
            if gated and isinstance(gated.spec, Norm):
                raise Declined("this activation gates a norm, and Inductor does both in one kernel")
        extended = residual.with_add(producer)
        if extended and self.taken_sums.isdisjoint(extended.residuals):
            with contextlib.suppress(Declined):  # the norm may still fuse without the add
                return place(extended, group, self.position)
        return place(producer, group, self.position)

    def attend(self, producer: Attended, readers: list[attention.Reader]) -> None:
        readers.sort(key=lambda reader: -len(reader.group.consumers))
        fusion, fused, missed = attention.decide(producer, next(iter(readers), None), self.position, self.disabled)
        self.plan.attentions += filter(None, [fusion])
        self.fused += fused
        self.missed += missed
        is_taken = fusion is not None and bool(fusion.consumers)
        for reader in readers[is_taken:]:
            self.alone(reader.group, "its attention is fused with another quantization" if is_taken else None)

    def reduce_first(self, producers: Iterable[Produced]) -> None:
        others, is_disabled = (self.plan.fusions, self.plan.attentions), all_reduce.NAME in self.disabled
        self.plan.all_reduces, fused, missed = all_reduce.decide(
            self.findings.reductions, *others, producers, self.position, is_disabled
        )
        superseded = {id(each.superseded) for each in self.plan.all_reduces}
        self.plan.fusions = [each for each in self.plan.fusions if id(each) not in superseded]
        self.fused += fused
        self.missed += missed

    def alone(self, group: Group, why_alone: str | None, is_stored: bool = False) -> None:
        """For an epilogue that no producer takes. A hand-written quantizer may still be worth a kernel.

        `why_alone` is None if the producer's remark says why.
        """
        root = group.consumers[0].root
        if isinstance(group.spec, Pad):
            return
        try:
            if all(own_row_op(consumer.root) for consumer in group.consumers) or not (
                (is_stored or _is_in_memory(group.value)) and _codes_go_to_memory(group)
            ):
                raise Declined(why_alone or "")
            self.accept("quant", root, lambda: self.without_producer(group))
        except Declined as declined:
            if str(declined):
                self.missed.append(Note("quant", root, str(declined)))
            self.merge_own_ops(group)

    def merge_own_ops(self, group: Group) -> None:
        """Equal calls of torchweld's own quantizer become one. Inductor would run them all."""
        own = [consumer for consumer in group.consumers if own_row_op(consumer.root)]
        if len(own) > 1:
            with contextlib.suppress(Declined):
                self.plan.fusions.append(self.without_producer(Group(group.value, group.spec, own)))

    def without_producer(self, group: Group) -> Fusion:
        rows = Produced(Producer(group.value), group.consumers[0].root, group.value, frozenset())
        return place(rows, group, self.position)


def _op_name(node: Node) -> str:
    return node.target.overloadpacket.__name__ if isinstance(node.target, OpOverload) else ""


def _is_in_memory(value: Node) -> bool:
    """If it is not, Inductor can quantize the value while it computes it, which a kernel of ours would prevent."""
    source = value
    while walk.is_view(source):
        source = walk.operand(source)
    opaque = _op_name(source) in _MATMULS or "attention" in _op_name(source) or own_row_op(source) is not None
    return facts.has_plain_rows(value) and (source.op == "placeholder" or opaque)


def _codes_go_to_memory(group: Group) -> bool:
    readers = [r for each in group.consumers for codes in each.outputs["codes"] for r in walk.memory_readers(codes)]
    return all(reader.op == "output" or walk.is_view(reader) or _op_name(reader) in _MATMULS for reader in readers)
