"""transformers' sampling, with its results and random numbers, but with no sort or softmax of the vocabulary."""

import functools
import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList, TopKLogitsWarper, TopPLogitsWarper


def quickened(processors: Iterable[Any]) -> LogitsProcessorList:
    """With one step for a top-p that follows a top-k. It breaks ties as a stable sort does, which a CPU's is not."""
    steps: Any = LogitsProcessorList()
    for each in processors:
        if steps and _is_plain(steps[-1], TopKLogitsWarper) and _is_plain(each, TopPLogitsWarper):
            steps[-1] = functools.partial(_top_k_and_p, steps[-1].top_k, each.top_p)
        else:
            steps.append(each)
    return steps


def _is_plain(warper: Any, kind: Any) -> bool:
    return type(warper) is kind and warper.filter_value == -math.inf and warper.min_tokens_to_keep == 1


def _top_k_and_p(top_k: int, top_p: float, input_ids: Tensor, scores: Tensor) -> Tensor:
    """Top-k keeps all that tie with the last. Of those that tie at its edge, top-p keeps the highest tokens."""
    best = scores.topk(min(top_k, scores.shape[1])).values
    weights = (best - best[:, :1]).exp()
    mass = weights.cumsum(-1)
    more = (scores >= best[:, -1:]).sum(-1, keepdim=True) - best.shape[1]
    wanted = top_p * mass[:, -1:].addcmul(more, weights[:, -1:])
    edge = (mass[:, :-1] < wanted).sum(-1, keepdim=True)
    least = best.gather(1, edge)
    above = weights.where(best > least, 0).sum(-1, keepdim=True)
    kept_ties = ((wanted - above) / weights.gather(1, edge)).clamp(min=1)
    is_tie = scores == least
    ranks = is_tie.flatten().cumsum(0, dtype=torch.int32).view_as(scores)  # a flat scan uses the whole GPU
    return scores.masked_fill((scores < least) | (is_tie & (ranks[:, -1:] - ranks >= kept_ties)), -math.inf)


def draw(scores: Tensor) -> tuple[Tensor, Tensor]:
    """The tokens that `torch.multinomial` would draw from the softmax, and whether each row has a distribution."""
    scores = scores - scores.amax(-1, keepdim=True)  # large scores would round the noise away
    keys, tokens = (scores - torch.empty_like(scores).exponential_().log_()).max(-1)
    return tokens, keys.abs() < math.inf
