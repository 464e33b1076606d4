"""What must be settled on Dynamo's graph, before it is lowered to ATen."""

from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, guard_scalar

from torchweld._graph import edit
from torchweld._specs import CODE_RANGES

_STEPS_FROM_ARGUMENT = 2  # an eps: add, root
_STEPS_FROM_ATTRIBUTE = 8


def needs_gradients(module: GraphModule) -> bool:
    """Whether a result, or an input that was written to, is attached to autograd by this graph."""
    graph = module.graph
    results = [_example(node) for node in graph.output_node().all_input_nodes if node.op != "placeholder"]
    inputs = [_example(node) for node in graph.find_nodes(op="placeholder")]
    written = torch.is_grad_enabled() and any(_is_attached(tensor) and tensor._version for tensor in inputs)
    return written or any(map(_is_attached, results))


def _is_attached(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.grad_fn is not None


def pin_constants(module: GraphModule) -> None:
    """Makes guarded constants of the floats that norms and quantizers are built from.

    Under `dynamic=True`, or once a function has seen two values, Dynamo passes a float in as a tensor,
    and no recogniser could read it. Floats that may really vary, such as a temperature, stay inputs.
    """
    for node in list(module.graph.nodes):
        number = _example(node)
        if not isinstance(number, torch.SymFloat) or node._erased or free_unbacked_symbols(number):
            continue
        if _reaches_fusable_op(node, _STEPS_FROM_ATTRIBUTE if _is_attribute(node) else _STEPS_FROM_ARGUMENT):
            edit.replace(node, guard_scalar(number))
    module.recompile()


def _is_attribute(node: Node) -> bool:
    """Of a module or a config, as opposed to an argument of the compiled function."""
    sources = [getattr(source.meta.get("grapharg"), "source", None) for source in node.all_input_nodes]
    return node.target == "item" and not any(getattr(source, "is_input", False) for source in sources)


def _reaches_fusable_op(node: Node, steps: int) -> bool:
    frontier = {node}
    for _ in range(steps):
        frontier = {user for each in frontier for user in each.users}
        for user in frontier:
            name = getattr(user.target, "__name__", str(user.target))
            if (
                "sqrt" in name
                or "norm" in name
                or name == "pow"
                or getattr(_example(user), "dtype", None) in CODE_RANGES
            ):
                return True
    return False


def _example(node: Node) -> Any:
    return node.meta.get("example_value")
