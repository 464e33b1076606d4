"""Finds a router, backwards from its weights: scores, a bias, groups, a top-k and a normalization."""

import operator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from torchweld._compiler.graph import facts, walk
from torchweld._compiler.graph.walk import aten
from torchweld._compiler.recognize import chains, idioms
from torchweld._compiler.recognize.records import Declined
from torchweld._ir.specs import Groups, RouterOp
from torchweld._ir.steps import NO_STEPS, Program
from torchweld._ops.router import MOST_EXPERTS


class Routed(NamedTuple):
    op: RouterOp[Node]
    root: Node  # the top-k
    has_same_order: bool  # the code's weights come in the op's order, whichever way its ties fall


def find(weights: Node) -> Routed:
    last = chains.with_constants(weights)
    picked, normalize, sum_steps = _before_normalizing(last.start)
    root, gathered = _top_k_of(picked)
    ranked, choices = walk.before_widening(walk.operand(root)), walk.operand(root, 1)
    experts = facts.fixed(facts.width(ranked))
    if experts is None or experts > MOST_EXPERTS:
        raise Declined(f"a fused router takes a fixed number of experts, up to {MOST_EXPERTS}")
    scores, groups = _before_groups(ranked)
    bias = None
    if gathered is not None and gathered is not walk.before_widening(scores):
        scores, bias = gathered, _bias(scores, gathered)
    elif gathered is None and groups is not None:
        raise Declined("the weights are scores that a mask may have changed")
    if not walk.only_feeds(root, {weights, *walk.results(root, 1)}):
        raise Declined("other code reads the router's weights before they are finished")
    steps = Program([*(chains.rounding(facts.dtype(last.start)) if normalize else ()), *last.steps])
    logits, function = _before_scoring(scores := walk.before_widening(scores))
    op = RouterOp(logits, choices, function, facts.dtype(scores), facts.dtype(weights), bias, groups)
    op = replace(op, normalize=normalize, sum_steps=sum_steps, steps=steps)
    return Routed(op, root, walk.arguments(root)["sorted"] and bias is None and groups is None)


def _picks(node: Any, index: int) -> Node | None:
    """The top-k along the last axis whose values (0) or indices (1) `node` is."""
    if not (walk.is_call(node, operator.getitem) and walk.is_call(call := walk.operand(node), aten.topk.default)):
        return None
    named = walk.arguments(call)
    is_plain = named["largest"] and isinstance(named["k"], int) and named["k"] > 0 and idioms.is_float(named["self"])
    return call if is_plain and node.args[1] == index and named["dim"] in (-1, len(facts.shape(node)) - 1) else None


def _top_k_of(picked: Node) -> tuple[Node, Node | None]:
    """And the scores that `picked` is gathered from, unless it is the top-k's own values."""
    root, scores = _picks(picked, 0), None
    if walk.is_call(picked, aten.gather.default) and walk.operand(picked, 1) in (1, -1):
        root, scores = _picks(walk.operand(picked, 2), 1), walk.before_widening(walk.operand(picked))
    if root is None or len(facts.shape(picked)) != 2:
        raise Declined("the routing weights are not a top-k's scores, renormalized or scaled")
    return root, scores


def _of_rows(node: Any, kind: str) -> Node | None:
    """The matrix whose rows `node` reduces to a column."""
    found = idioms.reduction(node) if isinstance(node, Node) else None
    if found is None or found.kind != kind or len(sizes := facts.shape(found.input)) != 2:
        return None
    is_column = facts.same_sizes(facts.shape(node), [sizes[0], 1]) and found.is_over(sizes[1])
    return walk.before_widening(found.input) if is_column else None


def _softmax_of(node: Node) -> Node | None:
    if not (walk.is_call(node, aten.div.Tensor) and facts.dtype(node) == torch.float32):
        return None
    powers = walk.operand(node)
    if not walk.is_call(powers, aten.exp.default) or _of_rows(walk.operand(node, 1), "sum") is not powers:
        return None
    shifted = walk.operand(powers)
    if not walk.is_call(shifted, aten.sub.Tensor) or shifted.kwargs or facts.dtype(shifted) != torch.float32:
        return None
    x = _of_rows(walk.operand(shifted, 1), "max")
    return x if x is walk.before_widening(walk.operand(shifted)) else None


def _before_normalizing(node: Node) -> tuple[Node, str | None, Program]:
    if (x := _softmax_of(node)) is not None:
        return x, "softmax", NO_STEPS
    if walk.is_call(node, aten.div.Tensor) and all(map(idioms.is_float, node.args)):
        x, divisor = walk.before_widening(walk.operand(node)), chains.with_constants(walk.operand(node, 1))
        if _of_rows(divisor.start, "sum") is x:
            return x, "sum", Program([*chains.rounding(facts.dtype(divisor.start)), *divisor.steps])
    return node, None, NO_STEPS


def _before_scoring(scores: Node) -> tuple[Node, str | None]:
    """Any other function stays in the graph, and its result counts as the logits."""
    wide = walk.operand(scores) if walk.is_cast(scores) else scores
    if (x := _softmax_of(wide)) is not None:
        return x, "softmax"
    is_sigmoid = walk.is_call(wide, aten.sigmoid.default) and idioms.is_float(walk.operand(wide))
    if is_sigmoid and facts.dtype(wide) in (torch.float32, facts.dtype(scores)):
        return walk.before_widening(walk.operand(wide)), "sigmoid"
    return scores, None


def _bias(ranked: Node, scores: Node) -> Node:
    pair = idioms.addends(ranked) if facts.dtype(ranked) == torch.float32 else None
    for own, bias in [pair, pair[::-1]] if pair and all(map(idioms.is_float, pair)) else []:
        if walk.before_widening(own) is scores and facts.same_sizes(facts.shape(bias), facts.shape(scores)[1:]):
            return bias
    raise Declined("experts are ranked by something other than their scores plus a bias in fp32")


def _before_groups(ranked: Node) -> tuple[Node, Groups | None]:
    """Reads where(~mask, fill, scores), with a mask that holds the best groups."""
    if not walk.is_call(ranked, aten.where.self):
        return ranked, None
    dropped, fill, scores = (walk.operand(ranked, index) for index in range(3))
    number, root = idioms.constant(fill), _kept_groups(dropped)
    is_plain = facts.same_shape(dropped, scores) and facts.dtype(scores) == facts.dtype(ranked) == torch.float32
    if root is not None and number is not None and is_plain:
        count = facts.fixed(facts.width(walk.operand(root)))
        if count and (summed := _summed(walk.operand(root), scores)):
            return scores, Groups(count, walk.operand(root, 1), summed, number)
    raise Declined("its mask is not that of the best groups of experts, in fp32")


def _kept_groups(dropped: Node) -> Node | None:
    """The top-k of groups, if `dropped` is true for each expert of the others."""
    is_negated = walk.is_call(dropped, aten.bitwise_not.default, aten.logical_not.default)
    if not (is_negated and walk.is_cast(walk.operand(dropped))):
        return None
    spread = walk.lineage(walk.operand(walk.operand(dropped)), walk.keeps_order)[0]
    if not (walk.is_call(spread, aten.expand.default) and idioms.repeats_in_runs(walk.operand(spread), spread)):
        return None
    marks = walk.lineage(walk.operand(spread), walk.keeps_order)[0]
    if not walk.is_call(marks, aten.scatter.value):
        return None
    blank, axis, places, mark = walk.arguments(marks).values()
    root = _picks(places, 1) if idioms.constant(blank) == 0 and axis in (1, -1) and mark == 1 else None
    return root if root and facts.same_shape(marks, walk.operand(root)) and len(facts.shape(marks)) == 2 else None


def _summed(of_groups: Node, scores: Node) -> int:
    """How many of a group's best `scores` make up its own, or 0 if that is not how it is made."""
    found = idioms.reduction(of_groups)
    if found is None or not found.is_over(facts.width(found.input)):
        return 0
    best = _picks(found.input, 0) if found.kind == "sum" else None
    grouped, count = (walk.operand(best), walk.operand(best, 1)) if best else (found.input, int(found.kind == "max"))
    is_grouped = facts.same_sizes(facts.shape(grouped)[:-1], [facts.shape(scores)[0], facts.width(of_groups)])
    return count if count <= 2 and is_grouped and idioms.same_values(grouped, scores) else 0
