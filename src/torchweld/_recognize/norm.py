"""Finds RMSNorm: torchweld's own op, or plain PyTorch around an inverse square root."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch.fx import Node

from torchweld._graph import facts, walk
from torchweld._recognize import idioms
from torchweld._recognize.records import Declined, Produced, own_row_op
from torchweld._report import NORM_QUANT
from torchweld._specs import ACTIVATION_DTYPES, RMSNorm


def own_op(node: Node) -> Iterator[Produced]:
    match own_row_op(node):
        case (op, outputs) if isinstance(op.producer, RMSNorm) and op.epilogue is None:
            residuals = tuple(outputs.get("residual", ()))
            for output in outputs["value"]:
                yield Produced(op.producer, NORM_QUANT, node, output, frozenset({node}), residuals=residuals)


def plain_pytorch(node: Node) -> Iterator[Produced]:
    """A record for each stage of the norm: normalized, rounded, weighted, rounded again."""
    if not walk.is_call(node, walk.aten.rsqrt.default):
        return
    x, eps, statistic = _statistic(node)
    spec = RMSNorm(x, None, eps, 0.0, torch.float32, torch.float32)
    products = [user for user in node.users if _scales(user, node, x)]
    if not products:
        raise Declined("the inverse root does not multiply the tensor whose squares it averages")
    for product in products:
        numerator = idioms.other_factor(product, node)
        members = frozenset({node, product, *statistic, *walk.widenings(numerator)})
        yield from _stages(Produced(spec, NORM_QUANT, node, product, members))


def _statistic(inverse_root: Node) -> tuple[Node, float, list[Node]]:
    """(x, eps, the nodes between) for rsqrt(mean(x^2) + eps)."""
    if facts.dtype(inverse_root) != torch.float32:
        raise Declined(f"the norm's statistic is computed in {facts.dtype(inverse_root)}, not in fp32")
    shifted = walk.operand(inverse_root)
    terms = idioms.plus_constant(shifted)
    if terms is None:
        raise Declined("the inverse root is not of a mean plus a constant eps")
    mean, eps = terms
    square = idioms.averaged(mean)
    v = square and idioms.squared(square)
    if square is None or v is None:
        raise Declined("the inverse root is not of a mean of squares")
    if not idioms.reduces_last_axis(mean):
        raise Declined("the mean is not over the last axis alone, with that axis kept")
    if any(facts.dtype(step) != torch.float32 for step in (v, square, mean)):
        raise Declined("the norm's input is not squared and averaged in fp32")
    if facts.equal(facts.shape(v)[-1], 0):
        raise Declined("the norm's rows are empty")
    return walk.before_widening(v), eps, [shifted, mean, square, *walk.widenings(v)]


def _scales(product: Node, inverse_root: Node, x: Node) -> bool:
    numerator = idioms.other_factor(product, inverse_root)
    return numerator is not None and walk.before_widening(numerator) is x


def _stages(stage: Produced) -> Iterator[Produced]:
    yield stage
    assert isinstance(stage.spec, RMSNorm)
    for held in walk.widened(stage.output):
        for user in held.users:
            if spec := _rounded(stage.spec, user) or _weighted(stage.spec, user, held):
                members = stage.members | {stage.output, held, user}
                yield from _stages(replace(stage, spec=spec, output=user, members=members))


def _rounded(norm: RMSNorm[Node], user: Node) -> RMSNorm[Node] | None:
    if not walk.is_cast(user) or norm.dtype != torch.float32:
        return None
    dtype = facts.dtype(user)
    return replace(norm, dtype=dtype) if dtype in (torch.float16, torch.bfloat16) else None


def _weighted(norm: RMSNorm[Node], user: Node, normed: Node) -> RMSNorm[Node] | None:
    weight = idioms.other_factor(user, normed)
    if weight is None or norm.weight is not None or not _is_weight(weight, normed):
        return None
    offset = 0.0
    if (terms := idioms.plus_constant(weight)) and _is_weight(terms[0], normed):
        weight, offset = terms
    weight = walk.before_widening(weight)
    return replace(norm, weight=weight, weight_offset=offset, normed_dtype=norm.dtype, dtype=facts.dtype(user))


def _is_weight(node: Node, normed: Node) -> bool:
    return facts.dtype(node) in ACTIVATION_DTYPES and facts.same_sizes(facts.shape(node), facts.shape(normed)[-1:])
