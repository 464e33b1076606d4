"""Makes the code that stays unfused round as eager code does.

That is what Inductor's `emulate_precision_casts` is for. These passes steer around two of its faults.
"""

import os
from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Graph, Node

from torchweld._compat.compiler import MERGES_CASTS, inductor_config
from torchweld._compiler.backend import hooks
from torchweld._compiler.graph import edit, facts, walk
from torchweld._compiler.graph.walk import aten

_CONVERT, _TO_COPY = walk.CASTS
_BARRIER = "low_precision_pointwise_barrier"
_PRODUCTS = (aten.mul.Tensor, aten.mul.Scalar, aten.div.Tensor, aten.div.Scalar)
_SUMS = (aten.add.Tensor, aten.add.Scalar, aten.sub.Tensor, aten.sub.Scalar)


def with_emulation(options: Mapping[str, Any]) -> dict[str, Any]:
    """Turns emulation on, unless the user has chosen."""
    chosen_by_environment = "TORCHINDUCTOR_EMULATE_PRECISION_CASTS" in os.environ
    return {"emulate_precision_casts": inductor_config.emulate_precision_casts or not chosen_by_environment, **options}


def add_hooks(patches: dict[str, Any]) -> None:
    if not patches["emulate_precision_casts"]:
        return
    hooks.add(patches, hooks.REWRITE_HOOK, [_keep_constants_exact], "constants")
    if MERGES_CASTS:
        hooks.add(patches, hooks.REWRITE_HOOK, [_disguise_casts], "disguise")
        hooks.add(patches, "joint_custom_post_pass", [_reveal_casts], "reveal")


def _keep_constants_exact(graph: Graph) -> None:
    """Emulation rounds the number in `x * 0.22` or `x / len(x)` to 16 bits. Eager code keeps it in fp32."""
    for node in list(graph.nodes):
        if node.meta.get(_BARRIER) and _has_wide_constant(node):
            wide = edit.insert(node, _CONVERT, next(filter(facts.is_tensor, node.args)), torch.float32)
            operands = [wide if facts.is_tensor(argument) else argument for argument in node.args]
            result = edit.insert(node, _CONVERT, edit.insert(node, node.target, *operands), facts.dtype(node))
            wide.meta[_BARRIER] = result.meta[_BARRIER] = True
            edit.replace(node, result)


def _has_wide_constant(node: Node) -> bool:
    if not walk.is_call(node, *_PRODUCTS, *_SUMS) or node.kwargs or len(node.args) != 2:
        return False
    if facts.dtype(node) not in (torch.float16, torch.bfloat16):
        return False
    is_exact_in_eager = node.target in _PRODUCTS or facts.value(node).is_cuda  # a CPU rounds an addend too
    return is_exact_in_eager and sum(map(facts.is_tensor, node.args)) == 1


def _disguise_casts(graph: Graph) -> None:
    """Older Inductor merges fp32 -> bf16 -> fp32 into nothing. Its pattern misses a cast by another name."""
    for node in graph.find_nodes(op="call_function", target=_CONVERT):
        inner = walk.operand(node)
        if walk.is_cast(inner) and not walk.is_widening(inner):
            edit.set_target(node, _TO_COPY, inner, dtype=facts.dtype(node))


def _reveal_casts(graph: Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=_TO_COPY):
        if walk.is_cast(node) and set(node.kwargs) == {"dtype"}:
            edit.set_target(node, _CONVERT, walk.operand(node), facts.dtype(node))
