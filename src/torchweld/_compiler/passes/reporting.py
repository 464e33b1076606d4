"""What the fusing passes share: fusions that a user has disabled, graphs that they leave, and a report."""

from collections.abc import Iterable
from typing import Self

from torch.fx import Graph

from torchweld._compiler import report as _report
from torchweld._compiler.graph import walk
from torchweld._compiler.graph.edit import Watcher
from torchweld._compiler.recognize.notes import Notes
from torchweld._ir.gpus import Gpu


class ReportingPass:
    def __init__(self, disable: Iterable[str] = ()) -> None:
        self._disabled = _report.fusion_names(disable)
        self._gpu: Gpu | None = None
        self._watcher: Watcher | None = None

    def _set_up(self, gpu: Gpu | None, watcher: Watcher | None) -> Self:
        """Has the pass treat every device as `gpu`, and show each rewrite to `watcher`."""
        self._gpu, self._watcher = gpu, watcher
        return self

    def __call__(self, graph: Graph) -> None:
        if walk.is_training_graph(graph) or walk.first_unsafe_write(graph):
            self._decline(graph)
            return
        self._rewrite(graph, notes := Notes(graph, self._gpu))
        _report.publish(notes.report())

    def _rewrite(self, graph: Graph, notes: Notes) -> None:
        """Edits `graph`, and adds a note for each place that it changed or declined."""
        raise NotImplementedError

    def _decline(self, graph: Graph) -> None:
        """Only FusionPass says why, so that a report has it once."""
