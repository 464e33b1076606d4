"""Gives the row kernel each RMSNorm that a linear op reads. Inductor's kernel would break the dependent launches."""

from torch.fx import Graph

from torchweld._compiler.graph import calls, walk
from torchweld._compiler.passes.placement import Group, place_with_add
from torchweld._compiler.passes.planning import Plan
from torchweld._compiler.passes.reporting import ReportingPass
from torchweld._compiler.passes.rewriting import rewrite
from torchweld._compiler.recognize.norm import every
from torchweld._compiler.recognize.notes import Notes
from torchweld._compiler.recognize.records import check_enabled
from torchweld._ir.specs import RMSNorm
from torchweld._ops.linear_family import LINEAR

_NAME = "norm"


class NormPass(ReportingPass):
    """It comes after the other passes, which take the norms that have more to fuse with."""

    def _rewrite(self, graph: Graph, notes: Notes) -> None:
        inputs = {walk.lineage(call.op.producer.x)[0] for node in graph.nodes if (call := calls.read(node, LINEAR))}
        if not inputs:
            return
        norms = {each.root: each for at, each in every(graph).items() if at in inputs and type(each.spec) is RMSNorm}
        plan = Plan()
        for root, norm in norms.items():
            with notes.attempt(_NAME, root):
                check_enabled(_NAME, self._disabled)
                fusion = place_with_add(norm, Group(norm.output, None), notes.position, plan.taken_sums)
                plan.accept(_NAME, root, fusion, notes)
        rewrite(graph, plan, self._watcher)
