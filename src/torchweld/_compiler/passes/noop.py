"""Removes reshapes, slices and slice-scatters that change nothing."""

from torch.fx import Graph, Node

from torchweld._compiler.graph import edit, facts, walk
from torchweld._compiler.graph.walk import aten


class NoOpEliminationPass:
    """Shortens chains of reshapes, and drops reshapes, slices and slice-scatters that span their input.

    A rewrite happens only where it holds for every value of a symbolic size, and where it leaves the
    strides and the aliasing of the graph's outputs as they were.
    """

    def __call__(self, graph: Graph) -> None:
        if walk.first_unsafe_write(graph):
            return
        for node in list(graph.nodes):
            if not (node.users and facts.is_tensor(node)):
                continue
            if walk.is_call(node, *walk.RESHAPES):
                _skip_inner_reshape(node)
                _drop_identity_view(node)
            elif walk.is_call(node, aten.slice.Tensor):
                _drop_identity_view(node)
            elif walk.is_call(node, aten.slice_scatter.default):
                _drop_whole_scatter(node)


def _skip_inner_reshape(node: Node) -> None:
    """reshape(reshape(x, a), b) = reshape(x, b). Only a dense x is sure to have a view of any shape."""
    inner = walk.operand(node)
    if walk.is_call(inner, *walk.RESHAPES) and facts.is_dense(walk.operand(inner)):
        edit.set_operand(node, walk.operand(inner))


def _same_layout(node: Node, other: Node) -> bool:
    return (
        facts.same_shape(node, other)
        and facts.dtype(node) == facts.dtype(other)
        and facts.device(node) == facts.device(other)
        and facts.has_strides(node, facts.value(other).stride())
    )


def _drop_identity_view(node: Node) -> None:
    """A reshape or a slice with the shape of x is x."""
    if _same_layout(node, walk.operand(node)):
        edit.replace(node, walk.operand(node))


def _drop_whole_scatter(node: Node) -> None:
    """slice_scatter(base, src) with src as large as base is a copy of src."""
    source = walk.operand(node, 1)
    raw_readers = (aten.as_strided.default, aten.as_strided_scatter.default)
    if not _same_layout(node, source) or any(walk.is_call(r, *raw_readers) for r in walk.memory_readers(node)):
        return
    if not walk.escapes(node):
        edit.replace(node, source)
    elif facts.is_dense(source):
        edit.replace(node, edit.insert_clone(node, source))
