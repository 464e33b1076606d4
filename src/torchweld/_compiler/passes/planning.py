"""Chooses which producers and epilogues to join. Edits nothing."""

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass, field

from torch.fx import Graph, Node

from torchweld._compiler import recognize as _recognize
from torchweld._compiler.graph import calls, remarks, walk
from torchweld._compiler.passes import all_reduce, attention, wording
from torchweld._compiler.passes.placement import Fusion, Group, place, place_with_add
from torchweld._compiler.recognize import norm
from torchweld._compiler.recognize.attention import path_from
from torchweld._compiler.recognize.notes import Notes
from torchweld._compiler.recognize.records import Attended, Declined, Expected, Produced, check_enabled
from torchweld._ir.gpus import Needs
from torchweld._ir.specs import Activation, Norm, Producer, Quantize
from torchweld._ops.linear_family import LINEAR
from torchweld._ops.matmul import MATMUL
from torchweld._ops.rows import ROWS


@dataclass
class Plan:
    fusions: list[Fusion] = field(default_factory=list)
    attentions: list[attention.AttentionFusion] = field(default_factory=list)
    all_reduces: list[all_reduce.AllReduceFusion] = field(default_factory=list)
    taken_sums: set[Node] = field(default_factory=set)  # the residual sums that a fusion stores

    def accept(self, name: str, root: Node, fusion: Fusion, notes: Notes) -> None:
        notes.fuse(name, root, wording.describe(fusion.op, len(fusion.consumers)), Needs.of(fusion.op.epilogue))
        self.fusions.append(fusion)
        self.taken_sums.update(fusion.producer.residuals)


def plan(graph: Graph, disabled: frozenset[str], notes: Notes) -> Plan:
    return _Planner(graph, disabled, notes).run()


class _Planner:
    def __init__(self, graph: Graph, disabled: frozenset[str], notes: Notes) -> None:
        self.disabled, self.notes, self.position = disabled, notes, notes.position
        self.findings = _recognize.scan(graph, notes)
        self.plan = Plan()

    def run(self) -> Plan:
        producers = self.findings.producers
        last_stages = {stage.root: stage for stage in producers.values()}
        readers: dict[Node, list[Group]] = {root: [] for root in last_stages}
        attentions = {output: each for each in self.findings.attentions for output in each.outputs}
        quantizations: dict[Node, list[attention.Reader]] = {each.root: [] for each in attentions.values()}
        for group in self.groups():
            with self.notes.attempt("quant", group.consumers[0].root):
                if group.value in producers:
                    readers[producers[group.value].root].append(group)
                elif isinstance(group.spec, Quantize) and (path := path_from(group.value, attentions)):
                    quantizations[attentions[path[0]].root].append(attention.Reader(group, path))
                else:
                    self.alone(group, self.why_no_producer(group))
        for root, groups in readers.items():
            if groups:
                self.join(groups)
            else:
                self.unread(last_stages[root])
        for each in self.findings.attentions:
            if each.outputs:
                self.attend(each, quantizations[each.root])
        if self.findings.reductions:
            with self.notes.attempt(all_reduce.NAME, self.findings.reductions[0].root):
                self.reduce_first(last_stages.values())
        return self.plan

    def groups(self) -> list[Group]:
        groups: dict[object, Group] = {}
        for consumer in self.findings.consumers:
            with self.notes.attempt("quant", consumer.root):
                chain = walk.lineage(consumer.input)
                value = chain[0] if chain[0] in self.findings.producers else walk.cheapest_to_read(chain)
                groups.setdefault((value, consumer.spec), Group(value, consumer.spec)).consumers.append(consumer)
        return list(groups.values())

    def why_no_producer(self, group: Group) -> Declined:
        if walk.lineage(group.value, walk.keeps_order)[0] in self.findings.producers:
            return Declined(
                "a view regroups the rows; a group's size must be 32, 64 or 128, and the width fixed",
                "use one of those sizes, and fix the width with torch._dynamo.mark_static",
            )
        origin = walk.origin(group.value)
        if isinstance(getattr(self.findings.producers.get(origin), "spec", None), Norm):
            return Declined("a view cuts or reorders the rows after their norm", "take that view before the norm")
        # Elementwise code could have had the quantization in its kernel, and attention one that needs no whole row.
        source, needs_rows = wording.origin(origin), getattr(group.spec, "granularity", None) in ("token", "tensor")
        kind = Declined if walk.is_elementwise(origin) or (source == "attention" and not needs_rows) else Expected
        return kind(f"the value comes from {source}, not from a norm or an activation")

    def unread(self, stage: Produced) -> None:
        if any(calls.family_of(user) is LINEAR for user in walk.readers(stage.output)):
            return  # a weight-only layer wants its input as it is
        with self.notes.attempt(wording.fusion_name(stage.spec, None), stage.root):
            if isinstance(stage.spec, Norm) and (why := norm.why_unread(stage.output)):
                raise Declined(why)
            raise _why_unread(stage, bool(self.findings.consumers))

    def join(self, groups: list[Group]) -> None:
        """Fuses one producer with one of the groups that read it."""

        def name_of(group: Group) -> str:
            return wording.fusion_name(self.findings.producers[group.value].spec, group.spec)

        # The most widely shared epilogue saves the most; a tie goes to the first.
        best, *others = sorted(groups, key=lambda group: (name_of(group) in self.disabled, -len(group.consumers)))
        producer, is_fused = self.findings.producers[best.value], False
        with self.notes.attempt(name_of(best), producer.root):
            check_enabled(name_of(best), self.disabled)
            self.plan.accept(name_of(best), producer.root, self.best_fusion(producer, best), self.notes)
            is_fused = True
        if not is_fused:
            for group in groups:
                self.merge_own_ops(group)
            return
        why = Declined(
            "its producer is fused with another epilogue, and stores its output for this one",
            "have all readers of the value quantize it alike, with one scale tensor if it is static",
        )
        for group in others:
            self.alone(group, why, is_stored=group.value is best.value)

    def best_fusion(self, producer: Produced, group: Group) -> Fusion:
        if isinstance(producer.spec, Activation) and producer.spec.up is not None:
            sources = [self.findings.producers.get(walk.lineage(x)[0]) for x in (producer.spec.x, producer.spec.up)]
            if any(each and isinstance(each.spec, Norm) for each in sources):
                raise Declined("this activation gates a norm, and Inductor does both in one kernel")
        return place_with_add(producer, group, self.position, self.plan.taken_sums)

    def attend(self, producer: Attended, readers: list[attention.Reader]) -> None:
        readers.sort(key=lambda reader: -len(reader.group.consumers))
        fusion = attention.decide(producer, next(iter(readers), None), self.disabled, self.notes)
        self.plan.attentions += filter(None, [fusion])
        is_taken = fusion is not None and bool(fusion.consumers)
        for reader in readers[is_taken:]:
            self.alone(reader.group, Declined("its attention is fused with another quantization") if is_taken else None)

    def reduce_first(self, producers: Iterable[Produced]) -> None:
        others = self.plan.fusions, self.plan.attentions
        self.plan.all_reduces = all_reduce.decide(
            self.findings.reductions, *others, producers, self.disabled, self.notes
        )
        superseded = {id(each.superseded) for each in self.plan.all_reduces}
        self.plan.fusions = [each for each in self.plan.fusions if id(each) not in superseded]

    def alone(self, group: Group, why: Declined | None, is_stored: bool = False) -> None:
        """For an epilogue that no producer takes. A hand-written quantizer may still be worth a kernel.

        `why` is None if the producer's remark says why.
        """
        if not isinstance(group.spec, Quantize):
            return
        root = group.consumers[0].root
        with self.notes.attempt("quant", root):
            is_ours = all(calls.read(consumer.root, ROWS) for consumer in group.consumers)
            if not is_ours and (is_stored or walk.is_in_memory(group.value)) and _codes_go_to_memory(group):
                check_enabled("quant", self.disabled)
                self.plan.accept("quant", root, self.without_producer(group), self.notes)
                return
            if why is not None:
                self.notes.fail("quant", root, why)
        self.merge_own_ops(group)

    def merge_own_ops(self, group: Group) -> None:
        """Equal calls of torchweld's own quantizer become one. Inductor would run them all."""
        own = [consumer for consumer in group.consumers if calls.read(consumer.root, ROWS)]
        if len(own) > 1:
            with self.notes.attempt("quant", own[0].root), contextlib.suppress(Declined):
                self.plan.fusions.append(self.without_producer(Group(group.value, group.spec, own)))

    def without_producer(self, group: Group) -> Fusion:
        rows = Produced(Producer(group.value), group.consumers[0].root, group.value, frozenset())
        return place(rows, group, self.position)


def _why_unread(stage: Produced, has_quantized_layers: bool) -> Declined:
    readers, lack = walk.readers(stage.output), "no quantization or pad reads its output"
    if layers := [each for each in readers if walk.is_call(each, *walk.MATMULS)]:
        reason = f"{lack}: the layer that reads it is not quantized"
        # Quantizers leave out a head, and some MLPs' second layer, such as T5's.
        if has_quantized_layers and (isinstance(stage.spec, Activation) or not walk.reaches(layers, _multiplies)):
            return Expected(reason)
        return Declined(reason, "quantize that layer, unless it is a head")
    if any(each.op == "output" for each in readers) and (line := remarks.GRAPH_BREAK.get()):
        return Declined(
            f"{lack}: the graph breaks first, at {line}", "remove the break; fullgraph=True says what it is"
        )
    if not (inside := [each for each in readers if each.op != "output"]):
        return Expected(f"{lack}: it is a result of the graph")
    if not walk.is_view(inside[0]) and not walk.is_reshaping(inside[0]):
        return Expected(f"{lack}: it goes to {wording.op_name(inside[0])}")
    return Expected(f"{lack}: {wording.op_name(inside[0])} cuts or reorders its rows first")


def _codes_go_to_memory(group: Group) -> bool:
    readers = [r for each in group.consumers for codes in each.outputs["codes"] for r in walk.memory_readers(codes)]
    return all(reader.op == "output" or walk.is_view(reader) or _multiplies(reader) for reader in readers)


def _multiplies(node: Node) -> bool:
    return walk.is_call(node, *walk.MATMULS) or calls.family_of(node) is MATMUL
