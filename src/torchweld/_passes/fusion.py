"""The fusion pass: plans, rewrites and reports."""

from collections.abc import Iterable

from torch.fx import Graph

from torchweld import _report
from torchweld._graph import remarks, walk
from torchweld._passes.planning import Plan, plan
from torchweld._passes.rewriting import rewrite


class FusionPass:
    """Joins each producer with the quantization or pad that reads it, and merges equal quantizations.

    `disable` names fusions to leave out. `matched_count` is the number of producers fused in the
    last graph.
    """

    def __init__(self, disable: Iterable[str] = ()) -> None:
        self._disabled = _report.fusion_names(disable)
        self.matched_count = 0

    def __call__(self, graph: Graph) -> None:
        declined = _decline_graph(graph)
        chosen = plan(graph, self._disabled) if declined is None else Plan(report=declined)
        rewrite(graph, chosen)
        self.matched_count = chosen.count
        _report.publish(chosen.report)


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
