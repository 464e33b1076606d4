"""The fusion pass: plans, rewrites and reports."""

from collections.abc import Iterable

from torch.fx import Graph

from torchweld._compiler import report as _report
from torchweld._compiler.graph import remarks, walk
from torchweld._compiler.passes.planning import plan
from torchweld._compiler.passes.reporting import ReportingPass
from torchweld._compiler.passes.rewriting import rewrite
from torchweld._compiler.recognize.notes import Notes


class FusionPass(ReportingPass):
    """Joins each producer with the quantization or pad that reads it, and merges equal quantizations.

    `disable` names fusions to leave out. `matched_count` is the number of producers fused in the
    last graph.
    """

    def __init__(self, disable: Iterable[str] = ()) -> None:
        super().__init__(disable)
        self.matched_count = 0

    def _rewrite(self, graph: Graph, notes: Notes) -> None:
        rewrite(graph, plan(graph, self._disabled, notes), self._watcher)
        self.matched_count = notes.places_fused

    def _decline(self, graph: Graph) -> None:
        self.matched_count = 0
        write = walk.first_unsafe_write(graph)
        if write is None or walk.is_training_graph(graph):
            _report.publish(needs_gradients(graph))
        else:
            reason = f"the graph writes in place ({write.target}) before its computation ends"
            _report.publish(_report.Report(missed=[remarks.remark("norm_quant", write, reason)]))


def needs_gradients(graph: Graph) -> _report.Report:
    first = next(filter(remarks.source_of, graph.nodes), graph.output_node())
    reason, suggestion = "the graph needs gradients, so it compiles as stock", "run inference under torch.no_grad()"
    return _report.Report(missed=[remarks.remark("norm_quant", first, reason, suggestion)])
