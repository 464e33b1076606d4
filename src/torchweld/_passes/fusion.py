"""Rewrites a graph by the plan."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from torch.fx import Graph, Node

from torchweld import _report
from torchweld._graph import edit, remarks, walk
from torchweld._ops import rows
from torchweld._passes.planning import Fusion, Group, plan
from torchweld._specs import Producer, RowOp, output_names


class FusionPass:
    """Joins each producer with the quantization that reads it, and merges equal quantizations.

    `disable` names fusions to leave out. `matched_count` is the number of producers fused in the
    last graph.
    """

    def __init__(self, disable: Iterable[str] = ()) -> None:
        self._disabled = _report.fusion_names(disable)
        self.matched_count = 0

    def __call__(self, graph: Graph) -> None:
        report = _decline_graph(graph) or _rewrite(graph, self._disabled)
        self.matched_count = len(report.fused)
        _report.publish(report)


def _decline_graph(graph: Graph) -> _report.Report | None:
    if walk.is_training_graph(graph):
        return needs_gradients(graph)
    if write := walk.first_unsafe_write(graph):
        reason = f"the graph writes in place ({write.target}) before its computation ends"
        return _report.Report(missed=[remarks.remark(_report.NORM_QUANT, write, reason)])
    return None


def needs_gradients(graph: Graph) -> _report.Report:
    source = next(filter(None, map(remarks.source_of, graph.nodes)), "")
    reason = "the graph needs gradients, so it compiles as stock; run inference under torch.no_grad()"
    return _report.Report(missed=[_report.Remark(_report.NORM_QUANT, "", source, reason)])


def _rewrite(graph: Graph, disabled: frozenset[str]) -> _report.Report:
    chosen = plan(graph, disabled)
    # New nodes read the old ones until all are in, so the order of these edits does not matter.
    position = walk.positions(graph)
    replacements: dict[Node, Node] = {}
    for fusion in chosen.fusions:
        replacements.update(_insert_fusion(fusion, position))
    for group in chosen.unfused:
        if len(group.consumers) > 1:
            first = group.consumers[0].root
            outputs = _insert_op(first, RowOp(Producer(group.value), group.spec, store_value=False), first)
            replacements.update(_serve_consumers(group, outputs, ()))
    edit.replace_all(graph, replacements)
    return chosen.report


def _insert_op(before: Node, op: RowOp[Node], like: Node) -> dict[str, Node]:
    target, arguments = rows.encode(op)
    call = edit.insert(before, target, *arguments, like=like)
    return dict(zip(output_names(op), edit.insert_results(before, call), strict=True))


def _insert_fusion(fusion: Fusion, position: dict[Node, int]) -> dict[Node, Node]:
    producer = fusion.producer
    copies = edit.insert_copies(fusion.before, fusion.recomputed)

    def in_time(spec: Any) -> Any:
        return dataclasses.replace(spec, **{name: copies[v] for name, v in vars(spec).items() if v in copies})

    op = RowOp(in_time(producer.spec), in_time(fusion.group.spec), fusion.store_value)
    outputs = _insert_op(fusion.before, op, producer.root)
    replacements = _serve_consumers(fusion.group, outputs, producer.reshapes)
    if producer.residuals:
        replacements.update(_hand_out(dict.fromkeys(producer.residuals, outputs["residual"])))
    if fusion.store_value:
        place = max(fusion.before, producer.output, key=position.__getitem__)
        replacements[producer.output] = edit.insert_reshapes(place, outputs["value"], producer.reshapes)
    return replacements


def _serve_consumers(group: Group, outputs: dict[str, Node], reshapes: tuple[Node, ...]) -> dict[Node, Node]:
    codes, scales = {}, {}
    for consumer in group.consumers:
        for old in consumer.outputs["codes"]:
            codes[old] = edit.insert_reshapes(old, outputs["codes"], [*reshapes, *group.path(consumer)])
        for old in consumer.outputs.get("scales", ()):
            scales[old] = outputs["scales"]
    return {**_hand_out(codes), **_hand_out(scales)}


def _hand_out(replacements: dict[Node, Node]) -> dict[Node, Node]:
    """The new nodes share one tensor. Only one may leave the graph, or its outputs would alias."""
    for old in [old for old in replacements if walk.escapes(old)][1:]:
        replacements[old] = edit.insert_clone(replacements[old].next, replacements[old])
    return replacements
