"""Moving through a graph: calls, casts, views, and where a value's memory ends up."""

import operator
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any, TypeGuard

import torch
from torch.fx import Graph, Node

from torchweld import _compat
from torchweld._compat import OpOverload
from torchweld._compiler.graph import facts
from torchweld._ops import registry

aten = torch.ops.aten

FUNCTIONAL_FORM = torch.ops.higher_order.auto_functionalized_v2  # of an op that writes to its arguments
CASTS = (torch.ops.prims.convert_element_type.default, _compat.TO_COPY)
RESHAPES = (aten.view.default, _compat.UNSAFE_VIEW, aten.reshape.default)
_AXIS_EDITS = (aten.unsqueeze.default, aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims)
# These keep every value in its place whenever they keep the shape.
_COPIES = (
    aten.alias.default,
    aten.clone.default,
    aten.detach.default,
    aten.expand.default,
    aten.slice.Tensor,
)
MATMULS = (
    aten.mm.default,
    aten.addmm.default,
    aten.bmm.default,
    _compat.INT_MM,
    _compat.SCALED_MM,
    _compat.SCALED_MM_V2,
)
_INPUT_WRITES = ("aten::copy_", "aten::set_", "inductor::resize_storage_bytes_")


def is_call(argument: object, *targets: object) -> TypeGuard[Node]:
    return isinstance(argument, Node) and argument.op == "call_function" and argument.target in targets


def op_of(node: Node) -> Any:
    return node.args[0] if is_call(node, FUNCTIONAL_FORM) else node.target


def is_own_op(node: Node) -> bool:
    return registry.family_of(op_of(node)) is not None


def operand(node: Node, index: int = 0) -> Any:
    return node.args[index]


def arguments(node: Node) -> dict[str, Any]:
    """An op's arguments by name, defaults included."""
    assert isinstance(node.target, OpOverload)
    return {
        parameter.name: node.args[index]
        if index < len(node.args)
        else node.kwargs.get(parameter.name, parameter.default_value)
        for index, parameter in enumerate(_compat.schema_of(node.target).arguments)
    }


def results(node: Node, index: int) -> list[Node]:
    """The nodes that pick one of the results of `node`."""
    return [user for user in node.users if is_call(user, operator.getitem) and user.args[1] == index]


def written_operand(call: Node, index: int) -> Node | None:
    """What a result of an op's functional form is the new value of, if it is not one of the op's own."""
    written: Any = call.kwargs["_all_bases"] if is_call(call, FUNCTIONAL_FORM) else []
    first = len(facts.value(call)) - len(written)
    return written[index - first] if index >= first else None


def is_cast(node: object) -> TypeGuard[Node]:
    if not (is_call(node, *CASTS) and facts.is_tensor(node)):
        return False
    return facts.device(node) == facts.device(operand(node))


def is_widening(node: object) -> TypeGuard[Node]:
    """A cast that changes no value."""
    return is_cast(node) and facts.holds(facts.dtype(node), facts.dtype(operand(node)))


def widenings(node: object) -> Iterator[Node]:
    """The exact casts that end in `node`, last first."""
    while is_widening(node):
        yield node
        node = operand(node)


def before_widening(node: Node) -> Node:
    casts = list(widenings(node))
    return operand(casts[-1]) if casts else node


def is_reshaping(node: Node) -> bool:
    return is_call(node, *RESHAPES, *_AXIS_EDITS)


def keeps_order(node: Node) -> bool:
    """`node` holds the values of its operand in the same row-major order, in any shape."""
    if not facts.is_tensor(node):
        return False
    if is_call(node, *_COPIES):
        return facts.same_count(node, operand(node))
    return is_reshaping(node) or is_widening(node)


def keeps_rows(node: Node) -> bool:
    return keeps_order(node) and facts.same_rows(node, operand(node))


def lineage(node: Node, keeps: Callable[[Node], bool] = keeps_rows) -> list[Node]:
    """The nodes that hold the same rows as `node`, from the first of them down to `node`."""
    chain = [node]
    while keeps(chain[-1]):
        chain.append(operand(chain[-1]))
    return chain[::-1]


def descendants(node: Node) -> Iterator[Node]:
    """`node`, and every node that holds the same rows and comes from it."""
    yield node
    for user in node.users:
        if keeps_rows(user) and operand(user) is node:
            yield from descendants(user)


def readers(node: Node) -> list[Node]:
    """The users of `node` and of its descendants, other than those."""
    holders = list(descendants(node))
    return [user for held in holders for user in held.users if user not in holders]


def is_in_memory(node: Node) -> bool:
    """In plain rows. If it is not, Inductor can compute it in its reader's kernel, which one of ours would prevent."""
    source = node
    while is_view(source):
        source = operand(source)
    opaque = is_call(source, *MATMULS, *_compat.ATTENTIONS) or is_own_op(source)
    return facts.has_plain_rows(node) and (source.op == "placeholder" or opaque)


def cheapest_to_read(chain: Sequence[Node]) -> Node:
    """The first of a lineage that the row kernel can read without a copy, if any is."""
    return next((node for node in chain if facts.has_plain_rows(node)), chain[-1])


def writes_in_place(node: Node) -> bool:
    if isinstance(node.target, OpOverload):
        return _compat.schema_of(node.target).is_mutable
    return node.op == "call_function" and getattr(node.target, "__name__", "").endswith("_mutation")


def is_view(node: Node) -> bool:
    """`node` may share memory with its operand."""
    is_aten_view = isinstance(node.target, OpOverload) and node.target.is_view
    return is_aten_view or is_call(node, operator.getitem, _compat.UNSAFE_VIEW)


def is_elementwise(node: Node) -> bool:
    return isinstance(node.target, OpOverload) and torch.Tag.pointwise in node.target.tags


def origin(node: Node) -> Node:
    """The node that `node` is a view, a cast or a copy of."""
    while is_view(node) or is_cast(node) or is_call(node, aten.clone.default):
        node = operand(node)
    return node


def search(nodes: Iterable[Node], neighbours: Callable[[Node], Iterable[Node]]) -> Iterator[Node]:
    """`nodes`, and all that steps to `neighbours` lead to from them, each once."""
    pending, seen = list(nodes), set[Node]()
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            yield node
            pending += neighbours(node)


def starts_its_memory(node: Node) -> bool:
    """`node` is no view and has no storage offset, even if Inductor drops the copies that it comes from."""

    def sources(each: Node) -> list[Node]:
        tensors = [] if _makes_new_memory(each) else list(filter(facts.is_tensor, each.all_input_nodes))
        if is_call(each, aten.index_put.default):  # what it stores may be as large as the cache
            tensors = [operand(each)]
        return [source for source in tensors if facts.same_shape(source, each)]

    def is_part(each: Node) -> bool:
        is_result = is_call(each, operator.getitem) and not is_view(operand(each))
        return (is_view(each) and not is_result) or not facts.equal(facts.value(each).storage_offset(), 0)

    return not any(map(is_part, search([node], sources)))


def memory_readers(node: Node) -> Iterator[Node]:
    """Every user of `node` or of a view of it."""
    for user in node.users:
        yield user
        if is_view(user):
            yield from memory_readers(user)


def only_feeds(node: Node, ends: Container[Node]) -> bool:
    """Whether every path from `node` to the graph's results passes through one of `ends`."""
    reached = search([node], lambda each: (user for user in each.users if user not in ends))
    return not any(map(_shows_its_operands, reached))


def reaches(nodes: Iterable[Node], test: Callable[[Node], bool]) -> bool:
    """Whether `test` holds for any node that is computed from `nodes`."""
    return any(map(test, search((user for node in nodes for user in node.users), lambda each: each.users)))


def escapes(node: Node) -> bool:
    """Whether anyone could tell if `node` shared its memory with another value."""
    return any(map(_shows_its_operands, memory_readers(node)))


def _shows_its_operands(node: Node) -> bool:
    """To the graph's caller."""
    return node.op == "output" or writes_in_place(node)


def first_unsafe_write(graph: Graph) -> Node | None:
    """An in-place write that a rewrite could move a read across.

    A functionalized graph writes only to its inputs, after all of its computation.
    """
    first_write = None
    for node in graph.nodes:
        if writes_in_place(node):
            first_write = first_write or node
            name = _compat.schema_of(node.target).name if isinstance(node.target, OpOverload) else None
            if name not in _INPUT_WRITES or operand(node).op != "placeholder":
                return node
        elif first_write and node.op != "output" and not is_view(node):
            return first_write
    return None


def _makes_new_memory(node: Node) -> bool:
    """For certain. Inductor may drop a copy or a product with 1, and may run an indexed write in place."""
    return node.target in MATMULS or registry.family_of(node.target) is not None


def may_read_memory_of(nodes: Iterable[Node], written: Node) -> bool:
    """Whether any of `nodes` could end up as a view of the memory that `written` lies in."""
    while written.args and isinstance(written.args[0], Node) and not _makes_new_memory(written):
        written = operand(written)

    def sources(node: Node) -> list[Node]:
        return [] if _makes_new_memory(node) or isinstance(facts.value(node), torch.SymInt) else node.all_input_nodes

    return written in search(nodes, sources)


def is_training_graph(graph: Graph) -> bool:
    """A forward and a backward in one graph, as AOTAutograd traces them."""
    return any(str(node.target).startswith("tangents") for node in graph.find_nodes(op="placeholder"))


def positions(graph: Graph) -> dict[Node, int]:
    return {node: index for index, node in enumerate(graph.nodes)}
