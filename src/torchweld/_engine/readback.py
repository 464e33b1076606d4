"""Brings each step's tokens to the host a few steps late, so that the GPU always has work queued."""

from collections import deque
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

_STEPS_AHEAD = 4  # as many may run in vain after the last sequence has stopped


def as_lists(steps: Iterable[Tensor], in_step: bool) -> Iterator[list[int]]:
    """Drawing from `steps` is what launches them. Ranks that stay `in_step` launch as many, whatever their timing."""
    pending: deque[tuple[Tensor, torch.cuda.Event]] = deque()
    for tokens in steps:
        if not tokens.is_cuda:
            yield tokens.tolist()
            continue
        on_host = tokens.to("cpu", non_blocking=True)
        pending.append((on_host, torch.cuda.current_stream(tokens.device).record_event()))
        while pending and (len(pending) > _STEPS_AHEAD or (not in_step and pending[0][1].query())):
            yield _arrived(*pending.popleft())
    while pending:
        yield _arrived(*pending.popleft())


def _arrived(on_host: Tensor, copied: torch.cuda.Event) -> list[int]:
    copied.synchronize()
    return on_host.tolist()
