"""The one module that changes a graph."""

import itertools
import operator
from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from torchweld import _compat
from torchweld._compiler.graph import facts, fakes, walk

_PROVENANCE = ("stack_trace", "nn_module_stack", "source_fn_stack", "from_node")

Watcher = Callable[[Graph, Mapping[Node, Node]], None]


def insert(before: Node, target: Any, *args: Any, like: Node | None = None, **kwargs: Any) -> Node:
    """Adds a call with its fake value. It inherits the source location of `like`, or else of `before`."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, args, kwargs)
    origin = (like or before).meta
    node.meta.update({key: origin[key] for key in _PROVENANCE if key in origin})
    node.meta["val"] = fakes.result_of(node)
    return node


def insert_results(before: Node, call: Node) -> list[Node]:
    return [insert(before, operator.getitem, call, index, like=call) for index in range(len(facts.value(call)))]


def insert_view(before: Node, node: Node, like: Node, relative: Node) -> Node:
    """A dense `node` in the shape of `like`, which comes earlier. `relative` may have some of the same sizes."""
    if facts.same_shape(node, like):
        return node
    sizes: list[Any] = [facts.fixed(size) for size in facts.shape(like)]
    for axis in [axis for axis, size in enumerate(sizes) if size is None]:
        found = _size_node(before, facts.shape(like)[axis], [node, relative])
        # Asking `like` itself is the last resort, since it keeps the old computation alive.
        sizes[axis] = found or (insert(before, walk.aten.sym_size.int, like, axis) if -1 in sizes else -1)
    return insert(before, walk.aten.view.default, node, sizes, like=like)


def _size_node(before: Node, size: int, tensors: list[Node]) -> Node | None:
    """A node whose value is the symbolic `size`: made from one of `tensors`, or an input of the graph."""
    for tensor in tensors:
        for axis, other in enumerate(facts.shape(tensor)):
            if facts.equal(size, other):
                return insert(before, walk.aten.sym_size.int, tensor, axis)
    for node in itertools.takewhile(lambda node: node.op == "placeholder", before.graph.nodes):
        if isinstance(facts.value(node), torch.SymInt) and facts.equal(facts.value(node), size):
            return node
    return None


def _insert_size(before: Node, node: Node, axis: int) -> Node | int:
    return facts.fixed(facts.shape(node)[axis]) or insert(before, walk.aten.sym_size.int, node, axis)


def insert_flatten(before: Node, node: Node, axis: int) -> Node:
    """A dense `node` whose axes from `axis` on, which are fixed, have become one."""
    sizes = [*(_insert_size(before, node, at) for at in range(axis)), int(facts.product(facts.shape(node)[axis:]))]
    return insert(before, walk.aten.view.default, node, sizes)


def insert_range(before: Node, start: Node | int, like: Node, axis: int) -> Node:
    """Whole numbers from `start`, one for each place along an axis of `like`."""
    count = _insert_size(before, like, axis)
    settings: dict[str, Any] = {"dtype": torch.int64, "device": facts.device(like), "requires_grad": False}
    with facts.value(like).fake_mode:
        return insert(before, torch.ops.prims.iota.default, count, start=start, step=1, **settings)


def insert_clone(before: Node, node: Node) -> Node:
    """With the strides of `node`, even if they leave gaps."""
    if facts.is_dense(node):
        return insert(before, walk.aten.clone.default, node)
    return insert(before, walk.aten.slice_scatter.default, node, node)


def insert_dense_copy(before: Node, node: Node) -> Node:
    return insert(before, walk.aten.clone.default, node, memory_format=torch.contiguous_format)


def insert_copies(before: Node, nodes: Iterable[Node], known: Mapping[Node, Node] | None = None) -> dict[Node, Node]:
    """Computes `nodes`, given in order, once more at another place. They read the `known` copies."""
    copies = dict(known or {})
    with before.graph.inserting_before(before):
        for node in nodes:
            # `node_copy` would try every earlier number to find a free name.
            args, kwargs = map_arg((node.args, node.kwargs), lambda argument: copies.get(argument, argument))
            copies[node] = before.graph.create_node(node.op, node.target, args, dict(kwargs))
            copies[node].meta = dict(node.meta)
    return copies


def set_keyword(node: Node, name: str, value: Any) -> None:
    node.update_kwarg(name, value)


def drop_last_result(node: Node) -> None:
    node.meta["val"] = facts.value(node)[:-1]


def set_operand(node: Node, new: Node) -> None:
    old = walk.operand(node)
    node.update_arg(0, new)
    erase_unread([old])


def set_target(node: Node, target: Any, *args: Any, **kwargs: Any) -> None:
    """Spells the same computation with another op."""
    with node.graph.inserting_before(node):
        respelled = node.graph.call_function(target, args, kwargs)
    respelled.meta = node.meta
    replace(node, respelled)


def replace(old: Node, new: Any) -> None:
    """`new` is a constant, or a node that comes before every reader of `old`."""
    old.replace_all_uses_with(new)
    erase_unread([old])


def replace_all(graph: Graph, replacements: Mapping[Node, Node], watcher: Watcher | None) -> None:
    """Points readers at the new nodes, and erases what is then unread.

    A reader that comes before the new node keeps the old one. So the result is in order and computes
    the same, wherever the new nodes were put. `watcher` sees the graph while it holds both old and new nodes.
    """
    if not replacements:
        return
    if watcher is not None:
        watcher(graph, replacements)
    position = walk.positions(graph)
    for old, new in replacements.items():
        for reader in [user for user in old.users if position[user] > position[new]]:
            reader.replace_input_with(old, new)
    erase_unread([*replacements, *replacements.values()])


def call_first(graph: Graph, function: Callable[..., None]) -> None:
    """Has the graph start by passing its inputs to `function`. No pass may follow."""
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        graph.call_function(function, tuple(graph.find_nodes(op="placeholder")))


def erase_unread(nodes: Iterable[Node], pure: Container[Node] = ()) -> None:
    """Erases those of `nodes` that nothing reads, and whatever only they read.

    `pure` nodes are known to have no effect, though their op could: an attention with no dropout.
    """
    pending = list(nodes)
    while pending:
        node = pending.pop()
        if node.op == "call_function" and not (
            _compat.is_erased(node) or node.users or (node.is_impure() and node not in pure)
        ):
            pending += node.all_input_nodes
            node.graph.erase_node(node)
