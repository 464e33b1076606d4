"""Rewrites a graph by the plan."""

from collections.abc import Iterable

from torch.fx import Graph, Node

from torchweld import _report
from torchweld._graph import edit, remarks, walk
from torchweld._ops import rows
from torchweld._passes.placement import Fusion
from torchweld._passes.planning import plan
from torchweld._specs import output_names


class FusionPass:
    """Joins each producer with the quantization or pad that reads it, and merges equal quantizations.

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
        return _report.Report(missed=[remarks.remark("norm_quant", write, reason)])
    return None


def needs_gradients(graph: Graph) -> _report.Report:
    source = next(filter(None, map(remarks.source_of, graph.nodes)), "")
    reason = "the graph needs gradients, so it compiles as stock; run inference under torch.no_grad()"
    return _report.Report(missed=[_report.Remark("norm_quant", "", source, reason)])


def _rewrite(graph: Graph, disabled: frozenset[str]) -> _report.Report:
    chosen = plan(graph, disabled)
    # New nodes read the old ones until all are in, so the order of these edits does not matter.
    position = walk.positions(graph)
    replacements: dict[Node, Node] = {}
    for fusion in chosen.fusions:
        replacements.update(_insert(fusion, position))
    edit.replace_all(graph, replacements)
    return chosen.report


def _insert(fusion: Fusion, position: dict[Node, int]) -> dict[Node, Node]:
    """Adds the fused op, and returns what each old node is to be replaced by."""
    before, producer = fusion.before, fusion.producer
    copies = edit.insert_copies(before, fusion.recomputed)
    target, arguments = rows.encode(fusion.op)
    call = edit.insert(before, target, *(copies.get(argument, argument) for argument in arguments), like=producer.root)

    old_nodes = {"value": [producer.output], "residual": list(producer.residuals)}
    for consumer in fusion.consumers:
        for name, nodes in consumer.outputs.items():
            old_nodes.setdefault(name, []).extend(nodes)

    replacements = {}
    for name, new in zip(output_names(fusion.op), edit.insert_results(before, call), strict=True):
        # Only one of the nodes that now share a tensor may leave the graph, or its outputs would alias.
        to_copy = [old for old in old_nodes[name] if walk.escapes(old)][1:]
        for old in old_nodes[name]:
            place = before if position[old] < position[before] else old.next
            own = edit.insert_clone(place, new) if old in to_copy else new
            replacements[old] = edit.insert_view(place, own, old, relative=walk.operand(call))
    return replacements
