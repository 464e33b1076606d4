"""A router's choices and weights."""

import torch
from torch import Tensor

from torchweld._ir.specs import Groups, RouterOp
from torchweld._reference.steps import follow, rounded


def _best(values: Tensor, count: int) -> Tensor:
    """`torch.topk` has no rule for ties."""
    return values.argsort(dim=-1, descending=True, stable=True)[..., :count]


def _in_kept_groups(ranked: Tensor, groups: Groups) -> Tensor:
    grouped = ranked.unflatten(1, (groups.count, ranked.shape[1] // groups.count))
    scores = grouped.topk(groups.summed).values.sum(2)
    is_kept = torch.zeros_like(scores, dtype=torch.bool).scatter(1, _best(scores, groups.kept), True)
    return grouped.masked_fill(~is_kept[..., None], groups.fill).flatten(1)


def route(op: RouterOp[Tensor]) -> dict[str, Tensor]:
    scores = op.logits.float()
    scores = scores.softmax(1) if op.function == "softmax" else scores.sigmoid() if op.function else scores
    scores = rounded(scores, op.score_dtype)
    ranked = scores if op.bias is None else scores + op.bias.float()
    chosen = _best(_in_kept_groups(ranked, op.groups) if op.groups else ranked, op.choices)
    weights = scores.gather(1, chosen)
    if op.normalize == "softmax":
        weights = weights.softmax(1)
    elif op.normalize == "sum":
        weights = weights / follow(op.sum_steps, weights.sum(1, keepdim=True))
    return {"weights": follow(op.steps, weights).to(op.dtype), "chosen": chosen}
