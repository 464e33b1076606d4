"""Helpers for testing what a pass does to a graph."""

import copy
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from torch.fx import Graph, GraphModule, Node

from torchweld._compat import OpOverload, OpOverloadPacket
from torchweld._compiler.backend import lowering as _lowering
from torchweld._compiler.backend.options import parse as _parse
from torchweld._compiler.graph.walk import op_of as _op_of
from torchweld._compiler.passes.all_reduce import force_path as _force_path

__all__ = ["TestBackend", "find_op_nodes"]

_Op = OpOverload | OpOverloadPacket


def find_op_nodes(op: _Op, graph: Graph) -> list[Node]:
    """The calls of `op`, in order. A packet such as `aten.add` stands for all its overloads."""
    calls = ((node, _op_of(node)) for node in graph.nodes if node.op == "call_function")
    return [node for node, target in calls if op in (target, getattr(target, "overloadpacket", None))]


class TestBackend:
    """A `torch.compile` backend that runs just `passes` and then Inductor, and never uses a cached graph.

    `graph_pre_pass` and `graph_post_pass` are copies of the last graph, before and after the passes.
    """

    __test__ = False  # not a test class, whatever pytest makes of its name

    def __init__(self, *passes: Callable[[Graph], object]) -> None:
        self._passes = passes
        self._graphs: tuple[Graph, Graph] | None = None

    def __call__(
        self,
        module: GraphModule,
        inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: Mapping[str, Any] | None = None,
        name: str | None = None,
    ) -> Callable[..., Any]:
        chosen = _parse(mode, options)
        if chosen.disabled:
            raise ValueError("TestBackend runs only the passes it was given; use FusionPass(disable=...)")
        passes = (self._run_passes, functools.partial(_force_path, chosen.all_reduce))
        return _lowering.through_inductor(module, inputs, passes, None, chosen.inductor)

    def _run_passes(self, graph: Graph) -> None:
        before = copy.deepcopy(graph)
        for graph_pass in self._passes:
            graph_pass(graph)
        self._graphs = before, copy.deepcopy(graph)

    def _compiled_graphs(self) -> tuple[Graph, Graph]:
        if self._graphs is None:
            raise AssertionError("this TestBackend has compiled no graph; call the compiled function first")
        return self._graphs

    @property
    def graph_pre_pass(self) -> Graph:
        return self._compiled_graphs()[0]

    @property
    def graph_post_pass(self) -> Graph:
        return self._compiled_graphs()[1]

    def check_before_ops(self, ops: Iterable[_Op], fully_replaced: bool = True) -> None:
        """Asserts that each op was in the graph and is gone; without `fully_replaced`, that it is rarer."""
        for op in ops:
            before, after = self._counts(op)
            if before == 0:
                raise AssertionError(f"{op} was not in the graph before the passes")
            if after > (0 if fully_replaced else before - 1):
                raise AssertionError(f"{after} of {before} calls of {op} are left after the passes")

    def check_after_ops(self, ops: Iterable[_Op]) -> None:
        """Asserts that each op was absent before the passes, and is there after them."""
        for op in ops:
            before, after = self._counts(op)
            if before:
                raise AssertionError(f"{op} was already in the graph before the passes")
            if after == 0:
                raise AssertionError(f"{op} is not in the graph after the passes")

    def _counts(self, op: _Op) -> list[int]:
        return [len(find_op_nodes(op, graph)) for graph in self._compiled_graphs()]
