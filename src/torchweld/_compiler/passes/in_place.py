"""Has a graph that runs op by op write to its inputs in place, as Inductor would. Or each step would copy a cache."""

from typing import Any

from torch.fx import Graph, Node

from torchweld import _compat
from torchweld._compiler.graph import calls, walk
from torchweld._compiler.graph.walk import aten


def write_in_place(graph: Graph) -> None:
    for node in graph.nodes:
        if walk.is_call(node, aten.index_put.default):
            if _is_only_overwritten(walk.operand(node), node, [node]):
                node.target = aten.index_put_.default
        elif walk.is_call(node, walk.FUNCTIONAL_FORM) and (family := calls.family_of(node)):
            bases: Any = node.kwargs["_all_bases"]
            written = enumerate(bases, family.fixed_results)
            if all(_is_only_overwritten(base, node, walk.results(node, index)) for index, base in written):
                node.kwargs = {**node.kwargs, **_compat.WITHOUT_COPIES}


def _is_only_overwritten(tensor: Node, writer: Node, new: list[Node]) -> bool:
    """Whether `tensor` is an input that nothing but `writer` reads, and that ends as its `new` value."""
    others = [user for user in tensor.users if user is not writer]
    if tensor.op != "placeholder" or len(others) != 1 or not walk.is_call(others[0], aten.copy_.default):
        return False
    is_returned = any(user.op == "output" for each in new for user in each.users)
    return others[0].args[0] is tensor and others[0].args[1] in new and not is_returned
