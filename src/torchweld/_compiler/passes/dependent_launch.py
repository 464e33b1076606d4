"""The pass that reports dependent launch, or turns it off."""

from torch.fx import Graph

from torchweld._compiler.graph import calls, walk
from torchweld._compiler.passes.reporting import ReportingPass
from torchweld._compiler.recognize.notes import Notes
from torchweld._compiler.recognize.records import check_enabled

_NAME = "dependent_launch"


class DependentLaunchPass(ReportingPass):
    """It says nothing for a device that has no such launch."""

    def _rewrite(self, graph: Graph, notes: Notes) -> None:
        own = [
            node
            for node in graph.nodes
            if walk.is_own_op(node) and (gpu := notes.gpu_of(node)) and gpu.dependent_launch
        ]
        if not own:
            return
        with notes.attempt(_NAME, own[0]):
            check_enabled(_NAME, self._disabled)
            notes.fuse(_NAME, own[0], "each of the graph's fused kernels starts while the one before it ends")
        for node in own if _NAME in self._disabled else ():
            calls.respecify(node, dependent_launch=False)
