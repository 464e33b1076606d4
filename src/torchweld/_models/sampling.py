"""Choosing the next token."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """`temperature=0` is greedy. `top_p` keeps the likeliest tokens that together reach that probability."""

    temperature: float = 1.0
    top_p: float = 1.0
    max_tokens: int = 128

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise ValueError(f"temperature must be 0 or more, but is {self.temperature!r}")
        if not 0 < self.top_p <= 1:
            raise ValueError(f"top_p must be above 0 and at most 1, but is {self.top_p!r}")
        if not isinstance(self.max_tokens, int) or self.max_tokens < 1:
            raise ValueError(f"max_tokens must be a whole number of 1 or more, but is {self.max_tokens!r}")


def sample(logits: Tensor, params: SamplingParams) -> int:
    best, token = logits.max(-1)
    if not math.isfinite(best):
        raise FloatingPointError(
            f"the model's logits are {float(best)}: its weights are damaged, or {logits.dtype} overflowed"
        )
    if params.temperature == 0:
        return int(token)
    # In fp64, where no temperature above zero rounds to zero.
    probabilities = ((logits.double() - best) / params.temperature).softmax(-1)
    if params.top_p == 1:
        return int(torch.multinomial(probabilities, 1))
    probabilities, tokens = probabilities.sort(descending=True)
    likelier = probabilities.cumsum(-1) - probabilities
    return int(tokens[torch.multinomial(probabilities * (likelier < params.top_p), 1)])
