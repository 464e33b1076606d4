"""The pass that moves the activation between two experts ops, and its quantization, into the first."""

import operator
from dataclasses import replace

from torch.fx import Graph, Node

from torchweld._compiler.graph import calls, edit, walk
from torchweld._compiler.passes import wording
from torchweld._compiler.passes.reporting import ReportingPass
from torchweld._compiler.recognize import gating
from torchweld._compiler.recognize.notes import Notes
from torchweld._compiler.recognize.records import Declined, check_enabled
from torchweld._ir.specs import ExpertsOp, Producer, Quantize
from torchweld._ops.experts import EXPERTS
from torchweld._ops.rows import ROWS


class GatingPass(ReportingPass):
    """It comes before FusionPass, which would take the activation for a row op."""

    def _rewrite(self, graph: Graph, notes: Notes) -> None:
        fusions = []
        for node in graph.nodes:
            with notes.attempt("matmul_act", node):
                if (call := calls.read(node, EXPERTS)) and call.op.factors is not None:
                    for name in ("matmul", "matmul_act"):
                        check_enabled(name, self._disabled)
                    op, first, before, outputs = _plan(node, call.op.producer.x)
                    if op.epilogue:
                        check_enabled("act_quant", self._disabled)
                    notes.fuse("matmul_act", first, wording.describe_activated("experts", op, len(op.producer.weights)))
                    fusions.append((op, first, before, outputs))
        replacements: dict[Node, Node] = {}
        for op, first, before, outputs in fusions:
            _, results = calls.insert(before, op, {}, like=first)
            replacements |= {old: new for olds, new in zip(outputs, results, strict=True) for old in olds}
        edit.replace_all(graph, replacements, self._watcher)


def _plan(reader: Node, value: Node) -> tuple[ExpertsOp[Node], Node, Node, list[list[Node]]]:
    """The fused op, the one that it replaces, its place, and the old nodes for each result."""
    quant, outputs = None, [[value]]
    if walk.is_call(value, operator.getitem) and (call := calls.read(walk.operand(value), ROWS)):
        is_plain = type(call.op.producer) is Producer and call.op.add is None and not call.op.store_value
        if is_plain and isinstance(call.op.epilogue, Quantize) and call.op.epilogue.granularity != "tensor":
            reader, value, quant = walk.operand(value), call.op.producer.x, call.op.epilogue
            outputs = list(call.results.values())
    found = gating.find(value)
    first = calls.read(found.call, EXPERTS)
    assert first is not None
    if first.op.activation or first.op.factors is not None or not walk.only_feeds(found.call, {reader}):
        raise Declined("other code reads the same product")
    spec = replace(first.op.producer, weights=[first.op.producer.weights[index] for index in found.products])
    return ExpertsOp(spec, found.gating, quant), found.call, reader, outputs
