"""What must be settled on Dynamo's graph, before it is lowered to ATen."""

from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, guard_scalar

from torchweld import _compat
from torchweld._compat import is_traceable_wrapper_subclass
from torchweld._compat.compiler import AttrSource
from torchweld._compiler.graph import edit
from torchweld._ir.specs import CODE_RANGES
from torchweld._ops import registry

_MOST_STEPS_TO_FUSABLE_OP = 8


def needs_gradients(module: GraphModule) -> bool:
    """Whether a result, or an input that was written to, is attached to autograd by this graph."""
    graph = module.graph
    results = [_example(node) for node in graph.output_node().all_input_nodes if node.op != "placeholder"]
    inputs = [_example(node) for node in graph.find_nodes(op="placeholder")]
    written = torch.is_grad_enabled() and any(_is_attached(tensor) and _compat.was_written(tensor) for tensor in inputs)
    return written or any(map(_is_attached, results))


def _is_attached(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.grad_fn is not None


def pin_constants(module: GraphModule) -> None:
    """Makes guarded constants of the floats that norms and quantizers are built from.

    Under `dynamic=True`, or once a function has seen two values, Dynamo passes a float in as a tensor,
    and no recogniser could read it. Floats that may really vary, such as a temperature, stay inputs.
    """
    parts = [part for part in module.modules() if isinstance(part, GraphModule)]
    if not any(_may_quantize_or_pad(node) for part in parts for node in part.graph.nodes):
        return
    for part in parts:
        for node in part.graph.find_nodes(op="call_method", target="item"):
            number = _example(node)
            is_input = isinstance(number, torch.SymFloat) and not free_unbacked_symbols(number)
            if is_input and (_is_eps(node) or (_is_attribute(node) and _is_near_fusable_op(node))):
                edit.replace(node, guard_scalar(number))
        part.recompile()


def _name(node: Node) -> str:
    return getattr(node.target, "__name__", str(node.target))


def _may_quantize_or_pad(node: Node) -> bool:
    example = _example(node)
    hides_its_ops = is_traceable_wrapper_subclass(example)  # such as a weight of torchao's
    is_own_op = registry.family_of(getattr(node.target, "default", node.target)) is not None
    return hides_its_ops or is_own_op or getattr(example, "dtype", None) in CODE_RANGES or _name(node) in ("pad", "cat")


def _is_eps(node: Node) -> bool:
    readers = [reader for add in node.users if "add" in _name(add) for reader in add.users]
    return any(
        "sqrt" in _name(reader) or (_name(reader) == "pow" and reader.args[1:] in [(0.5,), (-0.5,)])
        for reader in readers
    )


def _is_attribute(node: Node) -> bool:
    """Of a module or a config, as opposed to an argument of the compiled function."""
    source = getattr(node.all_input_nodes[0].meta.get("grapharg"), "source", None)
    return isinstance(source, AttrSource)


def _is_near_fusable_op(node: Node) -> bool:
    frontier = {node}
    for _ in range(_MOST_STEPS_TO_FUSABLE_OP):
        frontier = {user for each in frontier for user in each.users}
        if any("sqrt" in _name(user) or "norm" in _name(user) or _may_quantize_or_pad(user) for user in frontier):
            return True
    return False


def _example(node: Node) -> Any:
    return node.meta.get("example_value")
