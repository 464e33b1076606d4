"""Finds the residual add before a norm."""

from dataclasses import replace

import torch
from torch.fx import Node

from torchweld._graph import facts, walk
from torchweld._recognize import idioms
from torchweld._recognize.records import Produced
from torchweld._specs import ACTIVATION_DTYPES, AddRMSNorm, RMSNorm


def with_add(norm: Produced) -> Produced | None:
    """`norm` extended back over the add that feeds it, if there is one."""
    if type(norm.spec) is not RMSNorm:
        return None
    add, *between = walk.lineage(norm.spec.x)
    terms = idioms.addends(add)
    if terms is None or not all(_is_full_term(term, add) for term in terms) or not facts.is_dense(add):
        return None
    x, residual = map(walk.before_widening, terms)
    members = norm.members | {add, *between}
    stored = _stored_sums(add, members)
    round_sum = stored == [add]
    fields = {**vars(norm.spec), "x": x}
    spec = AddRMSNorm(**fields, residual=residual, residual_dtype=facts.dtype(stored[0]), round_sum=round_sum)
    return replace(norm, spec=spec, members=members, reshapes=tuple(between), residuals=tuple(stored))


def _is_full_term(term: object, add: Node) -> bool:
    """The term is not broadcast."""
    if not (isinstance(term, Node) and facts.is_tensor(term)):
        return False
    return facts.dtype(term) in ACTIVATION_DTYPES and facts.same_shape(term, add)


def _stored_sums(add: Node, members: frozenset[Node]) -> list[Node]:
    """The add itself, unless it is in fp32 and other code reads it only rounded to one 16-bit dtype."""
    readers = [user for user in add.users if user not in members]
    if facts.dtype(add) == torch.float32 and all(walk.is_cast(user) and facts.is_dense(user) for user in readers):
        dtypes = {facts.dtype(user) for user in readers}
        if dtypes in ({torch.float16}, {torch.bfloat16}):
            return readers
    return [add]
