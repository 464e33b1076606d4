"""Finds the residual add before a norm."""

from dataclasses import replace

import torch
from torch.fx import Node

from torchweld._compiler.graph import facts, walk
from torchweld._compiler.recognize import idioms
from torchweld._compiler.recognize.records import Produced
from torchweld._ir.specs import Add, Norm


def with_add(norm: Produced) -> Produced | None:
    """`norm` extended back over the add that feeds it, if there is one."""
    if not isinstance(norm.spec, Norm) or norm.add is not None:
        return None
    add, *between = walk.lineage(norm.spec.x)
    terms = idioms.addends(add)
    if terms is None or not all(idioms.is_float(term) and facts.same_shape(term, add) for term in terms):
        return None
    if not facts.is_dense(add):
        return None
    x, residual = map(walk.before_widening, terms)
    if _scaled(residual) and not _scaled(x):
        x, residual = residual, x
    x, branch_scale = _scaled(x) or (x, 1.0)
    members = norm.members | {add, *between}
    stored = _stored_sums(add, members)
    spec = Add(residual, facts.dtype(stored[0]), stored == [add], branch_scale)
    return replace(norm, spec=replace(norm.spec, x=x), add=spec, members=members, residuals=tuple(stored))


def _scaled(term: Node) -> tuple[Node, float] | None:
    """(a, c) if `term` is a * c, and only the add reads it."""
    match idioms.factors(term):
        case (Node() as branch, int() | float() as scale) if idioms.is_float(branch) and len(term.users) == 1:
            return branch, float(scale)
    return None


def _stored_sums(add: Node, members: frozenset[Node]) -> list[Node]:
    """The add itself, unless it is in fp32 and other code reads it only rounded to one 16-bit dtype."""
    readers = [user for user in add.users if user not in members]
    if facts.dtype(add) == torch.float32 and all(walk.is_cast(user) and facts.is_dense(user) for user in readers):
        dtypes = {facts.dtype(user) for user in readers}
        if dtypes in ({torch.float16}, {torch.bfloat16}):
            return readers
    return [add]
