"""`SamplingParams` and its checks."""

import math
import numbers
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torchweld._engine.keywords import SAMPLING_KEYWORDS, naming_vllm_keywords

# The built-in types come first, since asking an abstract class is ten times slower.
_WHOLE = (int, numbers.Integral)
_REAL = (float, int, numbers.Real)
_COUNT = "None, a whole number of 0 or more, or -1 for all tokens"


@naming_vllm_keywords(SAMPLING_KEYWORDS)
@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to choose tokens, and when to stop. Names and meanings are vLLM's.

    `allowed_token_ids`, `logit_bias`, `min_tokens` and the penalties change the logits first. `temperature=0` is then
    greedy. Otherwise `min_p` keeps the tokens with at least that share of the likeliest one's probability, `top_k`
    that many of the likeliest (0 or -1: all), and `top_p` the likeliest that together reach that probability.

    With a `seed`, a prompt's random numbers do not depend on PyTorch's generator or on the other prompts.
    `logprobs` and `prompt_logprobs` give the model's own log-probability of each token, and of that many of the
    likeliest (-1: all). `max_tokens=None` runs to the end of the context.
    """

    # Old pickles lack some fields and read the class's default, so a default is in the form that the checks leave.
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    seed: int | None = None
    max_tokens: int | None = 128
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    n: int = 1
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    min_p: float = 0.0
    min_tokens: int = 0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = field(default=None, hash=False)
    allowed_token_ids: Sequence[int] | None = None
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    detokenize: bool = True

    def __post_init__(self) -> None:
        stop, stop_tokens = _as_tuple(self.stop), _as_tuple(self.stop_token_ids)
        allowed = None if self.allowed_token_ids is None else _as_tuple(self.allowed_token_ids)
        repetition, presence, frequency = self.repetition_penalty, self.presence_penalty, self.frequency_penalty
        for name, is_valid, wanted in (
            ("temperature", _within(self.temperature, _REAL, 0), "0 or more"),
            ("top_p", isinstance(self.top_p, _REAL) and 0 < self.top_p <= 1, "above 0 and at most 1"),
            ("top_k", _within(self.top_k, _WHOLE, -1, 2**63), "a whole number; 0 or -1 keeps all tokens"),
            ("min_p", isinstance(self.min_p, _REAL) and 0 <= self.min_p <= 1, "from 0 to 1"),
            ("seed", self.seed is None or _within(self.seed, _WHOLE, -(2**63), 2**64), "a whole number of 64 bits"),
            ("n", _within(self.n, _WHOLE, 1), "a whole number of 1 or more"),
            ("max_tokens", _none_or_whole(self.max_tokens, 1), "a whole number of 1 or more, or None"),
            ("min_tokens", _within(self.min_tokens, _WHOLE, 0), "a whole number of 0 or more"),
            ("logprobs", _none_or_whole(self.logprobs, -1), _COUNT),
            ("prompt_logprobs", _none_or_whole(self.prompt_logprobs, -1), _COUNT),
            ("repetition_penalty", _within(repetition, _REAL, 0) and repetition > 0, "above 0"),
            ("presence_penalty", isinstance(presence, _REAL) and -2 <= presence <= 2, "from -2 to 2"),
            ("frequency_penalty", isinstance(frequency, _REAL) and -2 <= frequency <= 2, "from -2 to 2"),
            ("stop", not stop or all(isinstance(text, str) and text for text in stop), "strings that are not empty"),
            ("stop_token_ids", not stop_tokens or _are_tokens(stop_tokens), "token ids"),
            ("allowed_token_ids", allowed is None or (allowed and _are_tokens(allowed)), "one or more token ids"),
            ("logit_bias", self.logit_bias is None or _is_bias(self.logit_bias), "a dict of token ids to numbers"),
        ):
            if not is_valid:
                raise ValueError(f"{name} must be {wanted}, but is {getattr(self, name)!r:.200}")
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise ValueError(f"min_tokens must be at most max_tokens, {self.max_tokens}, but is {self.min_tokens}")
        if self.n > 1 and self.temperature == 0:
            raise ValueError(f"n must be 1 at temperature 0, where all answers are the same, but is {self.n}")
        if stop and not self.detokenize:
            raise ValueError("stop strings need detokenize=True; use stop_token_ids to stop without text")
        if self.seed == -1:
            warnings.warn("seed=-1 is a fixed seed here, but vLLM reads it as none; pass None for that", stacklevel=4)
        object.__setattr__(self, "stop", stop)
        object.__setattr__(self, "stop_token_ids", stop_tokens)
        object.__setattr__(self, "allowed_token_ids", allowed)
        if self.logit_bias is not None:
            object.__setattr__(self, "logit_bias", {int(key): float(bias) for key, bias in self.logit_bias.items()})


def has_penalties(params: SamplingParams) -> bool:
    return bool(params.repetition_penalty != 1 or params.presence_penalty or params.frequency_penalty)


def check_vocabulary(params: SamplingParams, vocabulary: int) -> None:
    """Raises a ValueError for what a model with `vocabulary` tokens cannot give."""
    for tokens in (params.stop_token_ids, params.logit_bias, params.allowed_token_ids):
        if tokens and (token := max(tokens)) >= vocabulary:
            raise ValueError(f"token id {token} is outside the model's vocabulary of {vocabulary}")
    for name, count in (("logprobs", params.logprobs), ("prompt_logprobs", params.prompt_logprobs)):
        if count is not None and count > vocabulary:
            raise ValueError(f"{name} must be at most the model's vocabulary of {vocabulary}, but is {count}")


def _within(value: Any, kinds: Any, least: float, beyond: float = math.inf) -> bool:
    return isinstance(value, kinds) and least <= value < beyond


def _none_or_whole(value: Any, least: int) -> bool:
    return value is None or _within(value, _WHOLE, least)


def _are_tokens(values: Sequence[Any]) -> bool:
    return all(_within(token, _WHOLE, 0) for token in values)


def _is_bias(biases: Any) -> bool:
    """JSON's keys are strings."""
    return isinstance(biases, Mapping) and all(
        (key.isdecimal() if isinstance(key, str) else _within(key, _WHOLE, 0)) and _within(bias, _REAL, -math.inf)
        for key, bias in biases.items()
    )


def _as_tuple(values: Any) -> tuple[Any, ...]:
    if values is None:
        return ()
    return (values,) if isinstance(values, str | numbers.Number) else tuple(values)
