"""Keeps a graph's remarks in Inductor's cache entry, because a cache hit skips the passes.

An entry replays the changes that lowering made to Inductor's counters, so the remarks ride along as
the name of a counter.
"""

import hashlib
from typing import Any

from torch._dynamo.utils import counters  # noqa: TID251
from torch.fx import Graph, GraphModule

from torchweld._compiler import report as _report
from torchweld._compiler.backend import hooks
from torchweld._compiler.graph import remarks

_PREFIX = "torchweld report: "


def store(patches: dict[str, Any], module: GraphModule, report: _report.Report) -> None:
    """Has the entry for `module` hold `report`, which the passes will have filled by then."""

    def count(graph: Graph) -> None:
        counters["inductor"][_PREFIX + report.to_json()] += 1

    # Inductor's key ignores names and source lines, but remarks quote them.
    places = [(remarks.module_of(node), remarks.source_of(node)) for node in module.graph.nodes]
    hooks.add(patches, "post_grad_custom_post_pass", [count], hashlib.sha256(repr(places).encode()).hexdigest())


def take() -> _report.Report:
    """The remarks of the graph just compiled or loaded."""
    stored = [name for name in counters["inductor"] if name.startswith(_PREFIX)]
    for name in stored:
        del counters["inductor"][name]
    return _report.from_json(stored[-1].removeprefix(_PREFIX)) if stored else _report.Report()
