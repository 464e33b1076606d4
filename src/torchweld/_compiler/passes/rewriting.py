"""Rewrites a graph by the plan."""

import dataclasses

from torch.fx import Graph, Node

from torchweld._compiler.graph import calls, edit, facts, walk
from torchweld._compiler.graph.walk import aten
from torchweld._compiler.passes.all_reduce import AllReduceFusion
from torchweld._compiler.passes.attention import AttentionFusion
from torchweld._compiler.passes.placement import Fusion
from torchweld._compiler.passes.planning import Plan
from torchweld._compiler.recognize import collective
from torchweld._compiler.recognize.attention import TOKEN_MAJOR, is_token_major
from torchweld._compiler.recognize.records import Consumed
from torchweld._ir.specs import AllReduce, AllReduceOp
from torchweld._ops.attention import ATTENTION
from torchweld._ops.rows import ROWS


def rewrite(graph: Graph, chosen: Plan, watcher: edit.Watcher | None) -> None:
    # New nodes read the old ones until all are in, so the order of these edits does not matter.
    position = walk.positions(graph)
    replacements: dict[Node, Node] = {}
    first_results: dict[Node, Node] = {}
    # These come first, since another op at the same place may read the sum.
    added = [_insert_all_reduce(each, position, replacements, first_results) for each in chosen.all_reduces]
    for fusion in chosen.fusions:
        replacements.update(_insert_rows(fusion, position))
    widened_masks: dict[Node, Node] = {}
    for each in chosen.attentions:
        replacements.update(_insert_attention(each, position, widened_masks))
    old_attentions = {each.producer.root for each in chosen.attentions}
    edit.replace_all(graph, replacements, watcher)
    edit.erase_unread([node for root in old_attentions for node in (root, *root.users)], pure=old_attentions)
    for reduction, call in zip(chosen.all_reduces, added, strict=True):
        _erase_all_reduce(reduction, call)


def _insert_rows(fusion: Fusion, position: dict[Node, int]) -> dict[Node, Node]:
    """Adds the fused op, and returns what each old node is to be replaced by."""
    copies = edit.insert_copies(fusion.before, fusion.recomputed)
    _, results = calls.insert(fusion.before, fusion.op, copies, like=fusion.producer.root)
    return _pair_rows(fusion, results, position)


def _pair_rows(fusion: Fusion, results: list[Node], position: dict[Node, int]) -> dict[Node, Node]:
    producer, named = fusion.producer, dict(zip(ROWS.output_names(fusion.op), results, strict=True))
    old_nodes = {"value": [producer.output], "residual": list(producer.residuals), **_outputs_of(fusion.consumers)}
    return _pair(old_nodes, named, fusion.before, position)


def _insert_all_reduce(
    fusion: AllReduceFusion, position: dict[Node, int], replacements: dict[Node, Node], first_results: dict[Node, Node]
) -> Node:
    """Adds the fused op, with the sum as its last result. `first_results` has one for each old wait so far."""
    row_op, before, reduced = fusion.rows.op, fusion.rows.before, fusion.reduced
    copies = edit.insert_copies(before, fusion.rows.recomputed)
    like = None if row_op.add is None else copies.get(row_op.add.residual, row_op.add.residual)
    x = _as_rows(before, reduced.input, row_op.producer.x, like)
    stage = AllReduce(reduced.group, after=fusion.after and first_results.get(fusion.after, fusion.after))
    op = AllReduceOp(dataclasses.replace(row_op, producer=dataclasses.replace(row_op.producer, x=x)), stage)
    call, (*results, total) = calls.insert(before, op, copies, like=fusion.rows.producer.root)
    replacements.update(_pair_rows(fusion.rows, results, position))

    holders = {reduced.root: edit.insert_view(before, total, reduced.input, reduced.input)}
    for holder in sorted(reduced.holders, key=position.__getitem__):
        if collective.is_wait(holder) and walk.operand(holder) in holders:
            holders[holder], first_results[holder] = holders[walk.operand(holder)], results[0]
        elif position[holder] < position[before]:
            holders = edit.insert_copies(before, [holder], holders)
    replacements.update(holders)
    return call


def _as_rows(before: Node, x: Node, rows: Node, residual: Node | None) -> Node:
    """`x` with the width of `rows`, or with the shape of a `residual`."""
    if facts.same_rows(x, rows) if residual is None else facts.same_shape(x, residual):
        return x
    dense = x if facts.is_dense(x) else edit.insert_dense_copy(before, x)
    if residual is None:
        return edit.insert(before, aten.view.default, dense, [-1, facts.fixed(facts.width(rows))])
    return edit.insert_view(before, dense, residual, residual)


def _erase_all_reduce(fusion: AllReduceFusion, call: Node) -> None:
    old = {fusion.reduced.root, *fusion.reduced.holders}
    edit.erase_unread(old, pure=old)
    assert not fusion.reduced.root.users, "the all-reduce would run twice"
    if not walk.results(call, len(facts.value(call)) - 1):
        calls.respecify(call, "all_reduce", store_reduced=False)
        edit.drop_last_result(call)


def _insert_attention(
    fusion: AttentionFusion, position: dict[Node, int], widened_masks: dict[Node, Node]
) -> dict[Node, Node]:
    op, producer = fusion.op, fusion.producer
    before = producer.root
    if producer.blind_queries_see_all and (mask := op.producer.mask) is not None:
        if mask not in widened_masks:  # once for all layers
            is_blind = edit.insert(before, aten.logical_not.default, edit.insert(before, aten.any.dim, mask, -1, True))
            widened_masks[mask] = edit.insert(before, aten.logical_or.default, mask, is_blind)
        op = dataclasses.replace(op, producer=dataclasses.replace(op.producer, mask=widened_masks[mask]))
    copies = edit.insert_copies(before, fusion.recomputed)
    results = dict(zip(ATTENTION.output_names(op), calls.insert(before, op, copies)[1], strict=True))
    old_nodes, replacements = _outputs_of(fusion.consumers), {}
    if not producer.is_pytorchs:
        old_nodes["value"] = producer.outputs
    elif (value := results.pop("value", None)) is not None:
        replacements = {old: _as_heads(before, value, op.producer.queries, old) for old in producer.outputs}
    return replacements | _pair(old_nodes, results, before, position)


def _as_heads(before: Node, value: Node, queries: Node, like: Node) -> Node:
    """Rows of all heads, in the shape and with the strides that PyTorch's attention gives."""
    by_token = edit.insert(before, aten.permute.default, queries, TOKEN_MAJOR)
    heads = edit.insert(before, aten.permute.default, edit.insert_view(before, value, by_token, by_token), TOKEN_MAJOR)
    edit.erase_unread([by_token])
    return heads if is_token_major(like) else edit.insert_dense_copy(before, heads)


def _outputs_of(consumers: list[Consumed]) -> dict[str, list[Node]]:
    outputs: dict[str, list[Node]] = {}
    for consumer in consumers:
        for name, nodes in consumer.outputs.items():
            outputs.setdefault(name, []).extend(nodes)
    return outputs


def _pair(
    old_nodes: dict[str, list[Node]], results: dict[str, Node], before: Node, position: dict[Node, int]
) -> dict[Node, Node]:
    """Each old node with the op's result of the same name, in its shape."""
    replacements = {}
    for name, new in results.items():
        # Only one of the nodes that now share a tensor may leave the graph, or its outputs would alias.
        to_copy = [old for old in old_nodes[name] if walk.escapes(old)][1:]
        for old in old_nodes[name]:
            assert facts.dtype(new) == facts.dtype(old), f"the spec gives {name} another dtype than the code does"
            place = before if position[old] < position[before] else old.next
            own = edit.insert_clone(place, new) if old in to_copy else new
            replacements[old] = edit.insert_view(place, own, old, relative=walk.operand(walk.operand(new)))
    return replacements
