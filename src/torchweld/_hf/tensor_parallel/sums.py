"""Moves all-reduces towards the end of a layer's graph, where they merge, and fuse with the next norm.

reshape(sum(a)) = sum(reshape(a))
sum(a) + sum(b) = sum(a + b)
"""

import operator

from torch import Tensor
from torch.fx import GraphModule, Node

_ALL_REDUCE = ["_c10d_functional.all_reduce", "_c10d_functional.wait_tensor"]


def term_of(node: object, group_name: str | None) -> Node | None:
    """This rank's term, if `node` is a sum over the group that has one reader."""
    if not (isinstance(node, Node) and len(node.users) == 1 and node.args and isinstance(node.args[0], Node)):
        return None
    summing = node.args[0]
    is_sum = [str(summing.target), str(node.target)] == _ALL_REDUCE and summing.args[1:] == ("sum", group_name)
    return summing.all_input_nodes[0] if is_sum and len(summing.users) == 1 else None


def postpone(module: GraphModule, group_name: str) -> None:
    """Only for terms that nothing writes to, as the results of split layers are."""
    for node in list(module.graph.nodes):
        is_view = node.op == "call_method" and node.target in ("view", "reshape")
        is_add = node.target is operator.add and len(node.all_input_nodes) == 2
        sums = node.args[:1] if is_view else node.args if is_add else ()
        if sums and all(term_of(each, group_name) for each in sums) and _keeps_dtype(node):
            if is_view:
                node.target = "reshape"  # the sum was dense, and a term need not be
            _sum_afterwards(node, len(sums))
    module.recompile()


def _keeps_dtype(node: Node) -> bool:
    examples = [each.meta.get("example_value") for each in (node, *node.all_input_nodes)]
    return len({each.dtype for each in examples if isinstance(each, Tensor)}) == 1


def _sum_afterwards(node: Node, count: int) -> None:
    """The first `count` inputs of `node` are sums. It gets their terms, and the first sum gets its result."""
    sums = [(wait.all_input_nodes[0], wait) for wait in node.all_input_nodes[:count]]
    for summing, wait in sums:
        node.replace_input_with(wait, summing.all_input_nodes[0])
    (summing, wait), *merged = sums
    node.replace_all_uses_with(wait)
    summing.update_arg(0, node)
    node.append(summing)
    summing.append(wait)
    summing.meta["example_value"] = wait.meta["example_value"] = node.meta["example_value"]
    for pair in merged:
        for each in reversed(pair):
            node.graph.erase_node(each)
