"""Choosing the next token of each sequence, with no word from the host between steps."""

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

NO_TOKEN = -1  # stands for logits that are not finite
BYTES_PER_LOGIT = 64  # for the sort and the fp64 sums
_LONGEST_RUN = 256


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to choose tokens, and when to stop.

    `temperature=0` is greedy. `top_k` keeps that many of the likeliest tokens (0 or -1: all), and `top_p`
    then keeps the likeliest that together reach that probability. With a `seed`, a prompt's random
    numbers do not depend on PyTorch's generator or on the other prompts.
    """

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    seed: int | None = None
    max_tokens: int = 128
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False

    def __post_init__(self) -> None:
        whole, real = numbers.Integral, numbers.Real
        stop, stop_tokens = _as_tuple(self.stop), _as_tuple(self.stop_token_ids)
        for name, is_valid, wanted in (
            ("temperature", _within(self.temperature, real, 0, math.inf), "0 or more"),
            ("top_p", _within(self.top_p, real, 0, 2) and 0 < self.top_p <= 1, "above 0 and at most 1"),
            ("top_k", _within(self.top_k, whole, -1, 2**63), "a whole number; 0 or -1 keeps all tokens"),
            ("seed", self.seed is None or _within(self.seed, whole, -(2**63), 2**64), "a whole number of 64 bits"),
            ("max_tokens", _within(self.max_tokens, whole, 1, math.inf), "a whole number of 1 or more"),
            ("stop", all(isinstance(text, str) and text for text in stop), "strings that are not empty"),
            ("stop_token_ids", all(_within(token, whole, 0, math.inf) for token in stop_tokens), "token ids"),
        ):
            if not is_valid:
                raise ValueError(f"{name} must be {wanted}, but is {getattr(self, name)!r}")
        object.__setattr__(self, "stop", stop)
        object.__setattr__(self, "stop_token_ids", stop_tokens)


def _within(value: Any, kind: type, least: float, beyond: float) -> bool:
    return isinstance(value, kind) and least <= value < beyond  # type: ignore[operator]


def _as_tuple(values: Any) -> tuple[Any, ...]:
    if values is None:
        return ()
    return (values,) if isinstance(values, str | numbers.Number) else tuple(values)


def _draw(params: SamplingParams, count: int) -> Tensor:
    """A sequence's random numbers, one for each token. Drawn ahead on the CPU, they suit any device and any batch."""
    if params.temperature == 0:
        return torch.zeros(count, dtype=torch.float64, device="cpu")
    generator = None if params.seed is None else torch.Generator("cpu").manual_seed(int(params.seed))
    return torch.rand(count, dtype=torch.float64, generator=generator, device="cpu")


def _likeliest(logits: Tensor) -> tuple[Tensor, Tensor]:
    """As `logits.max(-1)`, but in two steps, since on a GPU that leaves a whole row to one multiprocessor."""
    run = math.gcd(logits.shape[1], _LONGEST_RUN)
    best_of_runs, places = logits.unflatten(1, (-1, run)).max(-1)
    best, which = best_of_runs.max(-1)
    return best, places.gather(1, which[:, None])[:, 0].add(which, alpha=run)


class Sampler:
    def __init__(self, params: Sequence[SamplingParams], steps: int, device: torch.device) -> None:
        def column(values: list[float]) -> Tensor:
            # In fp64, where no temperature above zero rounds to zero.
            return torch.tensor(values, dtype=torch.float64, device=device)[:, None]

        self._is_greedy = all(each.temperature == 0 for each in params)
        if self._is_greedy:
            return
        self._temperature = column([each.temperature or 1.0 for each in params])
        self._top_p = column([each.top_p for each in params])
        self._top_k = column([each.top_k if each.top_k > 0 else math.inf for each in params])
        self._draws = torch.stack([_draw(each, steps) for each in params], 1).to(device)

    def __call__(self, logits: Tensor, step: int) -> Tensor:
        """A token, or NO_TOKEN, for each row of `logits`."""
        best, tokens = _likeliest(logits)
        if not self._is_greedy:
            tokens = self._sample(logits, self._draws[step, :, None])
        return tokens.masked_fill_((best - best).isnan(), NO_TOKEN)  # half the launches of isfinite

    def _sample(self, logits: Tensor, draws: Tensor) -> Tensor:
        """Inverts the cumulative distribution, likeliest first. So a draw of zero is greedy."""
        ranked, tokens = logits.sort(descending=True, stable=True)
        weights = ((ranked.double() - ranked[:, :1]) / self._temperature).exp()
        ranks = torch.arange(logits.shape[1], device=logits.device)
        totals = weights.masked_fill_(ranks >= self._top_k, 0).cumsum(-1)
        last = logits.shape[1] - 1  # only NaN searches past it
        kept = totals.gather(-1, torch.searchsorted(totals, self._top_p * totals[:, -1:]).clamp_(max=last))
        return tokens.gather(-1, torch.searchsorted(totals, draws * kept).clamp_(max=last))[:, 0]
