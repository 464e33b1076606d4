"""The pass that reports dependent launch, or turns it off."""

from torch.fx import Graph

from torchweld._graph import edit, facts, walk
from torchweld._ops.library import LAUNCH_FLAG, launches_early
from torchweld._passes.reporting import ReportingPass
from torchweld._recognize import Note

_NAME = "dependent_launch"


class DependentLaunchPass(ReportingPass):
    """It says nothing for a device that has no such launch."""

    def rewrite(self, graph: Graph, fused: list[Note], missed: list[Note]) -> None:
        calls = [node for node in graph.nodes if getattr(walk.op_of(node), "namespace", None) == "torchweld"]
        calls = [
            node for node in calls if launches_early(facts.device(next(filter(facts.is_tensor, node.all_input_nodes))))
        ]
        if calls and _NAME in self.disabled:
            for node in calls:
                edit.set_keyword(node, LAUNCH_FLAG, False)
            missed.append(Note(_NAME, calls[0], f"{_NAME} is disabled"))
        elif calls:
            fused.append(Note(_NAME, calls[0], "each of the graph's fused kernels starts while the one before it ends"))
