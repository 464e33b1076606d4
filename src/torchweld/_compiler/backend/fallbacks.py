"""Keeps calls from those of Inductor's lowerings that would drop one of their arguments."""

from typing import Any

from torch.fx import Graph

from torchweld import _compat
from torchweld._compat.compiler import skip_lowering
from torchweld._compiler.backend import hooks
from torchweld._compiler.graph import walk


def add_hooks(patches: dict[str, Any]) -> None:
    hooks.add(patches, hooks.REWRITE_HOOK, [_keep_result_scales], "fallbacks")


def _keep_result_scales(graph: Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=_compat.SCALED_MM):
        if walk.arguments(node)["scale_result"] is not None:
            skip_lowering(node)
