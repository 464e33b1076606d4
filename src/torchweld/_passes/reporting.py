"""What the backend's own passes share: fusions that a user has disabled, and a report."""

from collections.abc import Iterable

from torch.fx import Graph, Node

from torchweld import _report
from torchweld._graph import remarks, walk
from torchweld._recognize import Note
from torchweld._recognize.records import Declined


def in_order(notes: Iterable[Note], position: dict[Node, int]) -> list[_report.Remark]:
    return [remarks.remark(*note) for note in sorted(notes, key=lambda note: position[note.node])]


class ReportingPass:
    def __init__(self, disable: Iterable[str] = ()) -> None:
        self.disabled = _report.fusion_names(disable)

    def __call__(self, graph: Graph) -> None:
        if walk.is_training_graph(graph) or walk.first_unsafe_write(graph):
            return  # FusionPass says why
        position, fused, missed = walk.positions(graph), list[Note](), list[Note]()
        self.rewrite(graph, fused, missed)
        _report.publish(_report.Report(in_order(fused, position), in_order(missed, position)))

    def rewrite(self, graph: Graph, fused: list[Note], missed: list[Note]) -> None:
        """Edits `graph`, and adds a note for each place that it changed or declined."""
        raise NotImplementedError

    def check_enabled(self, name: str) -> None:
        if name in self.disabled:
            raise Declined(f"{name} is disabled")
