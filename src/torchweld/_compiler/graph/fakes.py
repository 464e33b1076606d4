"""The fake values of new nodes.

PyTorch caches the results of its own ops only. Running our shape rules for every layer would take half of the
passes' time, so the layouts that they give are remembered for each graph.
"""

import operator
import weakref
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from torchweld._compat.compiler import detect_fake_mode, enable_python_dispatcher
from torchweld._compiler.graph import facts, walk

_earlier_calls: weakref.WeakKeyDictionary[Graph, dict[Hashable, Any]] = weakref.WeakKeyDictionary()


def result_of(node: Node) -> Any:
    target: Any = node.target
    args, kwargs = map_arg((node.args, node.kwargs), facts.value)
    if target is operator.getitem:
        return facts.value(walk.operand(node))[walk.operand(node, 1)]
    tensors = [facts.value(each) for each in node.all_input_nodes]
    with detect_fake_mode(tensors) or torch.no_grad(), enable_python_dispatcher():
        if not walk.is_own_op(node):
            return target(*args, **kwargs)
        known, key = _earlier_calls.setdefault(node.graph, {}), _layouts([target, *args, *kwargs.items()])
        if key in known:
            return type(known[key])(map(_fresh, known[key]))
        results = target(*args, **kwargs)
        if all(facts.equal(each.storage_offset(), 0) for each in results):
            known[key] = results
        return results


def _fresh(like: Tensor) -> Tensor:
    """Inductor tells by a fake value's storage what it aliases."""
    return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=like.device)


def _layouts(argument: Any) -> Hashable:
    if isinstance(argument, Tensor):
        sizes = (*argument.shape, *argument.stride(), argument.storage_offset())
        return argument.dtype, argument.device, tuple(map(facts.expression, sizes))
    return tuple(map(_layouts, argument)) if isinstance(argument, list | tuple) else facts.expression(argument)
