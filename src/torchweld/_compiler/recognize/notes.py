"""What became of each place in a graph, and what happens when reading one fails."""

import contextlib
import traceback
import warnings
from collections.abc import Iterator
from typing import NamedTuple

from torch.fx import Graph, Node

from torchweld._compiler.graph import facts, remarks, walk
from torchweld._compiler.recognize.records import Declined, Expected
from torchweld._compiler.report import Remark, Report
from torchweld._ir import gpus
from torchweld._ir.gpus import Needs


class _Note(NamedTuple):
    fusion: str
    node: Node
    reason: str
    suggestion: str = ""


class Notes:
    """Make it before the graph is edited."""

    def __init__(self, graph: Graph, assumed_gpu: gpus.Gpu | None) -> None:
        self._assumed_gpu = assumed_gpu
        self.position = walk.positions(graph)
        self._fused: list[_Note] = []
        self._missed: list[_Note] = []
        self._expected: list[_Note] = []

    @property
    def places_fused(self) -> int:
        return len({note.node for note in self._fused})

    def gpu_of(self, node: Node) -> gpus.Gpu | None:
        """The GPU that the graph is compiled for."""
        return self._assumed_gpu or gpus.installed(facts.device_near(node))

    def fuse(self, fusion: str, node: Node, description: str, needs: Needs = Needs.KERNELS) -> None:
        """A rewrite whose op gets no kernel on this GPU gains nothing, and so counts as a miss."""
        gpu = self.gpu_of(node)
        if lack := gpu and gpu.lack(needs):
            suggestion = "" if gpu.lack(Needs.KERNELS) else "INT8 runs on torchweld's kernels there"
            self.miss(fusion, node, f"{description} runs through PyTorch on this GPU: {lack}", suggestion)
        else:
            self._fused.append(_Note(fusion, node, description))

    def miss(self, fusion: str, node: Node, reason: str, suggestion: str = "") -> None:
        self._missed.append(_Note(fusion, node, reason, suggestion))

    def fail(self, fusion: str, node: Node, error: Exception) -> None:
        """Anything but `Declined` is a bug of ours, which must not cost the user the rest of the graph."""
        if isinstance(error, Declined):
            notes = self._expected if isinstance(error, Expected) else self._missed
            notes.append(_Note(fusion, node, error.reason, error.suggestion))
            return
        frame = traceback.extract_tb(error.__traceback__)[-1]
        reason = f"{error!r:.200} at {frame.filename}:{frame.lineno}"
        place = remarks.source_of(node) or node.name
        warnings.warn(f"torchweld failed to read the code at {place}, and left it: {reason}", RuntimeWarning, 2)
        self.miss(fusion, node, f"torchweld failed to read it: {reason}", "report this as a bug in torchweld")

    @contextlib.contextmanager
    def attempt(self, fusion: str, node: Node) -> Iterator[None]:
        """An error ends the block and becomes a miss. So the block must record its result last."""
        try:
            yield
        except Exception as error:
            self.fail(fusion, node, error)

    def report(self) -> Report:
        return Report(*map(self._in_order, (self._fused, self._missed, self._expected)))

    def _in_order(self, notes: list[_Note]) -> list[Remark]:
        return [remarks.remark(*note) for note in sorted(notes, key=lambda note: self.position[note.node])]
