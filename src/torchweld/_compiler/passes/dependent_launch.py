"""The pass that reports dependent launch, or turns it off."""

from torch.fx import Graph, Node

from torchweld._compiler.graph import edit, facts, walk
from torchweld._compiler.passes.reporting import ReportingPass
from torchweld._compiler.recognize.notes import Notes
from torchweld._compiler.recognize.records import check_enabled
from torchweld._ir import gpus
from torchweld._ops.library import LAUNCH_FLAG

_NAME = "dependent_launch"


class DependentLaunchPass(ReportingPass):
    """It says nothing for a device that has no such launch."""

    def _rewrite(self, graph: Graph, notes: Notes) -> None:
        calls = [node for node in graph.nodes if walk.is_own_op(node) and _launches_early(node)]
        if not calls:
            return
        with notes.attempt(_NAME, calls[0]):
            check_enabled(_NAME, self._disabled)
            notes.fuse(_NAME, calls[0], "each of the graph's fused kernels starts while the one before it ends")
        for node in calls if _NAME in self._disabled else ():
            edit.set_keyword(node, LAUNCH_FLAG, False)


def _launches_early(call: Node) -> bool:
    gpu = gpus.compiled_for(facts.device_near(call))
    return gpu is not None and gpu.launches_early
