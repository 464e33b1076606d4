"""The passes that make each token's results independent of the others in a graph.

Inductor's own kernels are so already, since one build serves every token count. The libraries that it calls are not.
"""

import functools

from torch.fx import Graph, Node

from torchweld._compiler.graph import calls, walk
from torchweld._compiler.graph.walk import aten
from torchweld._compiler.passes.matmul import LinearPass
from torchweld._compiler.passes.reporting import ReportingPass
from torchweld._compiler.recognize import linear
from torchweld._compiler.recognize.notes import Notes
from torchweld._compiler.report import Remark, Report, publish

NAME = "batch_invariant"

# They choose a kernel by size, add with atomics, or have no rule for ties.
_PRODUCTS = (aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.addbmm, aten.mv, aten.convolution)
_SCANS = (aten.cumsum, aten.cumprod, aten.logcumsumexp)
_SCATTERS = (aten.index_add, aten.index_reduce, aten.scatter_add, aten.scatter_reduce)
_UNORDERED = (*_PRODUCTS, *_SCANS, *_SCATTERS, aten.topk)
_UNORDERED_PARTS = ("scaled_mm", "grouped_mm", "attention")  # of the names of PyTorch's private ops


def _is_unordered(node: Node, packet: object) -> bool:
    if "index_put" in str(packet):  # as which `index_add` may arrive
        return bool(walk.arguments(node)["accumulate"])
    return packet in _UNORDERED or any(part in str(packet) for part in _UNORDERED_PARTS)


class EveryLinearPass(LinearPass):
    """It takes linear layers from cuBLAS even where that is faster."""

    _find = staticmethod(functools.partial(linear.find, even_if_slower=True))


class BatchInvariantPass(ReportingPass):
    """Fixes the order of sums in torchweld's ops. Its misses are the calls whose order it cannot fix."""

    def _rewrite(self, graph: Graph, notes: Notes) -> None:
        for node in graph.nodes:
            if call := calls.read(node):
                if hasattr(call.op, NAME):
                    calls.respecify(node, batch_invariant=True)
            elif _is_unordered(node, packet := getattr(node.target, "overloadpacket", None)):
                notes.miss(NAME, node, f"it calls {packet}, whose results depend on the batch")

    def _decline(self, graph: Graph) -> None:
        publish(Report(missed=[Remark(NAME, "", "", "it writes to a tensor in a way that rules out any rewrite")]))
