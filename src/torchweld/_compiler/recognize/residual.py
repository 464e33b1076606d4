"""Finds the residual add before a norm, with any constant or gate that scales its branch."""

from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from torchweld._compiler.graph import facts, walk
from torchweld._compiler.recognize import idioms
from torchweld._compiler.recognize.norm import per_column, per_run
from torchweld._compiler.recognize.records import Produced
from torchweld._ir.specs import Add, Norm


def with_add(norm: Produced) -> Produced | None:
    """`norm` extended back over the add that feeds it, if there is one."""
    if not isinstance(norm.spec, Norm) or norm.add is not None:
        return None
    total, *between = walk.lineage(norm.spec.x)
    is_rounded = walk.is_cast(total) and facts.dtype(walk.operand(total)) == torch.float32
    terms = idioms.addends(add := walk.operand(total) if is_rounded else total)
    if terms is None or not all(idioms.is_float(term) and facts.same_shape(term, add) for term in terms):
        return None
    if not facts.is_dense(total):
        return None
    x, residual = map(walk.before_widening, terms)
    if _scaled(residual) and not _scaled(x):
        x, residual = residual, x
    x, scaling = _scaled(x) or (x, {})
    members = norm.members | {add, total, *between}
    stored = _stored_sums(total, members)
    spec = Add(residual, facts.dtype(stored[0]), stored == [total], **scaling)
    return replace(norm, spec=replace(norm.spec, x=x), add=spec, members=members, residuals=tuple(stored))


def _scaled(term: Node) -> tuple[Node, dict[str, Any]] | None:
    """(a, the fields of the spec) if `term` is a times a number or a gate, and only the add reads it."""
    if len(term.users) > 1:
        return None
    match idioms.factors(term):
        case (Node() as branch, int() | float() as scale) if idioms.is_float(branch):
            return branch, {"branch_scale": float(scale)}
    for branch, factor, divides in idioms.scalings(term):
        if (
            not divides
            and facts.same_shape(branch, term)
            and (gate := per_run(factor, term) or per_column(factor, term))
        ):
            return walk.before_widening(branch), {"gate": walk.before_widening(gate), "gated_dtype": facts.dtype(term)}
    return None


def _stored_sums(add: Node, members: frozenset[Node]) -> list[Node]:
    """The add itself, unless it is in fp32 and other code reads it only rounded to one 16-bit dtype."""
    readers = [user for user in add.users if user not in members]
    if facts.dtype(add) == torch.float32 and all(walk.is_cast(user) and facts.is_dense(user) for user in readers):
        dtypes = {facts.dtype(user) for user in readers}
        if dtypes in ({torch.float16}, {torch.bfloat16}):
            return readers
    return [add]
