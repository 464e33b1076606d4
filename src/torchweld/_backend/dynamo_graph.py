"""What must be settled on Dynamo's graph, before it is lowered to ATen."""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, guard_scalar

from torchweld._graph import edit


def needs_gradients(module: GraphModule) -> bool:
    """Whether a result, or an input that was written to, is attached to autograd by this graph."""
    graph = module.graph
    results = [_example(node) for node in graph.output_node().all_input_nodes if node.op != "placeholder"]
    inputs = [_example(node) for node in graph.find_nodes(op="placeholder")]
    written = torch.is_grad_enabled() and any(_is_attached(tensor) and tensor._version for tensor in inputs)
    return written or any(map(_is_attached, results))


def _is_attached(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.grad_fn is not None


def pin_norm_eps(module: GraphModule) -> None:
    """Makes each norm's eps a guarded constant.

    Under `dynamic=True`, or once a function has seen two values, Dynamo passes a float in as a tensor,
    and no recogniser could read it.
    """
    for eps in list(_symbolic_eps(module)):
        if not eps._erased:
            edit.replace(eps, guard_scalar(_example(eps)))
    module.recompile()


def _symbolic_eps(module: GraphModule) -> Iterator[Node]:
    for node in module.graph.nodes:
        if node.target in (torch.rsqrt, "rsqrt", "rsqrt_") and node.all_input_nodes:
            shifted = node.all_input_nodes[0]
            if shifted.target in (operator.add, operator.iadd, torch.add, "add", "add_"):
                for term in shifted.all_input_nodes:
                    if isinstance(_example(term), torch.SymFloat) and not free_unbacked_symbols(_example(term)):
                        yield term


def _example(node: Node) -> Any:
    return node.meta.get("example_value")
