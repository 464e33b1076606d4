"""The pass that reports each experts op, and shows it and its router to a watcher, so that `verify` checks them."""

from torch.fx import Graph, Node

from torchweld._compiler.graph import calls, edit
from torchweld._compiler.passes import wording
from torchweld._compiler.passes.reporting import ReportingPass
from torchweld._compiler.recognize.notes import Notes
from torchweld._compiler.recognize.records import check_enabled
from torchweld._ops.experts import EXPERTS
from torchweld._ops.router import ROUTER


class ExpertsPass(ReportingPass):
    def _rewrite(self, graph: Graph, notes: Notes) -> None:
        found: dict[Node, calls.Call] = {}
        for node in graph.nodes:
            with notes.attempt("matmul", node):
                if call := calls.read(node, EXPERTS):
                    check_enabled("matmul", self._disabled)
                    notes.fuse("matmul", node, wording.describe_experts(call.op))
                    found[node] = call
                elif call := calls.read(node, ROUTER):
                    found[node] = call
        replacements: dict[Node, Node] = {}
        for node, call in found.items() if self._watcher else ():
            _, results = calls.insert(node, call.op, {})
            replacements |= {
                old: new for picks, new in zip(call.results.values(), results, strict=True) for old in picks
            }
        edit.replace_all(graph, replacements, self._watcher)
