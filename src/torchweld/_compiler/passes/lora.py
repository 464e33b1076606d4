"""Joins the LoRA updates of one input, such as those of q, k and v."""

from dataclasses import replace

from torch.fx import Graph, Node

from torchweld._compiler.graph import calls, facts, walk
from torchweld._compiler.passes.launches import grouped, insert_launches
from torchweld._compiler.passes.reporting import ReportingPass
from torchweld._compiler.recognize.notes import Notes
from torchweld._compiler.recognize.records import Product, check_enabled
from torchweld._ir.specs import Lora, LoraOp
from torchweld._ops.lora import LORA

_MOST_ADAPTERS = 3  # of one launch; an op has no room for the tensors of more


class LoraPass(ReportingPass):
    """It comes after the passes that join the base layers' products, which an update must wait for."""

    def _rewrite(self, graph: Graph, notes: Notes) -> None:
        keyed = []
        for node in graph.nodes:
            with notes.attempt("matmul", node):
                if (call := calls.read(node, LORA)) and [len(each) for each in call.results.values()] == [1]:
                    check_enabled("matmul", self._disabled)
                    spec, (adapter,) = call.op.producer, call.op.producer.adapters
                    kind = facts.dtype(spec.x), facts.dtype(adapter.base), facts.dtype(adapter.down)
                    key = walk.lineage(spec.x)[0], kind, str(facts.shape(adapter.down)[0])
                    notes.fuse("matmul", node, "LoRA's two matmuls + scale + add")
                    keyed.append((key, Product(spec, node, walk.results(node, 0)[0])))
        insert_launches(graph, grouped(keyed, _joined, _MOST_ADAPTERS, self._disabled, notes), notes, self._watcher)


def _joined(specs: list[Lora[Node]]) -> LoraOp[Node]:
    return LoraOp(replace(specs[0], adapters=[each.adapters[0] for each in specs]))
