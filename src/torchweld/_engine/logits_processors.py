"""Allowed tokens, logit bias, banned tokens and penalties, as sparse changes to rows of fp32 logits."""

import itertools
import math
from array import array
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

if TYPE_CHECKING:
    from torchweld._engine.sampler import Draw

_LARGEST = 1e30  # of a changed logit, so that no bias or penalty overflows fp32


def upload(values: "array[Any]", device: torch.device) -> Tensor:
    """An array of "q" or "d" that is not empty. A copy from pinned memory does not wait for the GPU."""
    tensor = torch.frombuffer(values, dtype=torch.int64 if values.typecode == "q" else torch.float64)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def process_(logits: Tensor, draws: Sequence["Draw"], table: Tensor) -> None:
    """`logits` is contiguous and as wide as the vocabulary. `table` resolves the pending ids in histories."""
    _allow(logits, [draw.params.allowed_token_ids or () for draw in draws])
    _bias(logits, [draw.params.logit_bias or {} for draw in draws])
    _ban(logits, [draw.banned for draw in draws])
    _penalize(logits, draws, table)


def _places(logits: Tensor, tokens: Iterable[Iterable[int]]) -> Tensor:
    """Where each row's tokens are in the flattened logits. A model's end token may lie outside its vocabulary."""
    width = logits.shape[1]
    places = array("q", [row * width + token for row, each in enumerate(tokens) for token in each if token < width])
    return upload(places, logits.device) if places else logits.new_empty(0, dtype=torch.int64)


def _replace(logits: Tensor, places: Tensor, old: Tensor, new: Tensor) -> None:
    """A token that was impossible stays so. A place may repeat, with the same value."""
    logits.view(-1).scatter_(0, places, new.clamp(-_LARGEST, _LARGEST).float().where(old > -math.inf, old))


def _allow(logits: Tensor, allowed: Sequence[Sequence[int]]) -> None:
    if any(allowed):
        places = _places(logits, allowed)
        kept = logits.take(places)
        rows = upload(array("q", [row for row, tokens in enumerate(allowed) if tokens]), logits.device)
        logits.index_fill_(0, rows, -math.inf).view(-1).scatter_(0, places, kept)


def _bias(logits: Tensor, biases: Sequence[Any]) -> None:
    if any(biases):
        places = _places(logits, biases)
        old = logits.take(places)
        added = upload(array("d", [bias for each in biases for bias in each.values()]), logits.device)
        _replace(logits, places, old, old + added)


def _ban(logits: Tensor, banned: Sequence[Sequence[int]]) -> None:
    """Except in a row that would be left with no token."""
    if any(banned):
        places = _places(logits, banned)
        old = logits.take(places)
        logits.view(-1).index_fill_(0, places, -math.inf)
        is_empty = logits.amax(1).isneginf().take(places // logits.shape[1])
        logits.view(-1).scatter_(0, places, old.masked_fill(~is_empty, -math.inf))


def _penalize(logits: Tensor, draws: Sequence["Draw"], table: Tensor) -> None:
    """Repetition counts the prompt and the answer; presence and frequency, only the answer."""
    tokens, factors = array("q"), array("d")
    for draw in draws:
        params, answer_start = draw.params, len(tokens) + draw.prompt_length
        factors.extend((answer_start, params.repetition_penalty, params.presence_penalty, params.frequency_penalty))
        tokens.extend(draw.history or ())
    if not tokens:
        return
    device = logits.device
    ends = upload(array("q", itertools.accumulate(len(draw.history or ()) for draw in draws)), device)
    positions = torch.arange(len(tokens), device=device)
    rows = torch.searchsorted(ends, positions, right=True)
    places = table.take(upload(tokens, device)).add_(rows, alpha=logits.shape[1])
    answer_starts, repetition, presence, frequency = upload(factors, device).view(-1, 4).index_select(0, rows).unbind(1)
    counts = logits.new_zeros(logits.numel()).scatter_add_(0, places, (positions >= answer_starts).float()).take(places)
    old = logits.take(places)
    new = torch.where(old > 0, old / repetition, old * repetition) - frequency * counts - presence * (counts > 0)
    _replace(logits, places, old, new)
