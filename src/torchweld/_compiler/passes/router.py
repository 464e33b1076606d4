"""The pass that makes one op of the router that an experts op's weights come from."""

from torch.fx import Graph, Node

from torchweld._compiler.graph import calls, edit, walk
from torchweld._compiler.passes import wording
from torchweld._compiler.passes.reporting import ReportingPass
from torchweld._compiler.recognize import router
from torchweld._compiler.recognize.notes import Notes
from torchweld._compiler.recognize.records import check_enabled
from torchweld._ops.experts import EXPERTS


class RouterPass(ReportingPass):
    def _rewrite(self, graph: Graph, notes: Notes) -> None:
        found: dict[Node, router.Routed] = {}
        for node in graph.nodes:
            with notes.attempt("router", node):
                if (call := calls.read(node, EXPERTS)) and (weights := call.op.factors) and weights not in found:
                    routed = router.find(weights)
                    check_enabled("router", self._disabled)
                    notes.fuse("router", routed.root, wording.describe_router(routed.op))
                    found[weights] = routed
        # `torch.topk` has no rule for ties, so a watcher is shown only what they cannot change.
        comparable: dict[Node, Node] = {}
        others: dict[Node, Node] = {}
        for weights, routed in found.items():
            _, (new_weights, chosen) = calls.insert(routed.root, routed.op, {})
            (comparable if routed.has_same_order else others)[weights] = new_weights
            others |= dict.fromkeys(walk.results(routed.root, 1), chosen)
        edit.replace_all(graph, comparable, self._watcher)
        edit.replace_all(graph, others, None)
