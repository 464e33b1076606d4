"""Splits requests into turns: batches that run together and fit in memory."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torchweld._engine.requests import Request

MOST_ROWS = 256
SLOT_ALIGNMENT = 16  # attention kernels compile anew for a cache that is not a multiple of this
_CAPACITY_STEP = 256  # so that requests of about one length reuse a CUDA graph
_SKEW = 3 * SLOT_ALIGNMENT  # heads that lie a round number of bytes apart are slower to read side by side
_SHORT = 1024  # padding up to this length costs little


def round_up(count: int, multiple: int) -> int:
    return count + -count % multiple


@dataclass(frozen=True)
class RequestBatch:
    """Every row has room for the longest prompt, and decodes until all are finished."""

    requests: list[Request]

    @property
    def longest_prompt(self) -> int:
        return max(len(request.prompt) for request in self.requests)

    @property
    def steps(self) -> int:
        return max(request.most_tokens for request in self.requests)

    @property
    def length(self) -> int:
        return self.longest_prompt + self.steps


@dataclass(frozen=True)
class Limits:
    length: int  # of a prompt with its answer
    shared_length: int  # a longer sequence would change the other rows' numbers, so it runs alone
    rope_switch: int | None  # past this length, all positions get other frequencies
    memory: int
    slot_bytes: int
    row_bytes: int
    slots: int
    prefill_slots: int  # that its recordings may hold, whatever the batch

    def capacity(self, turn: RequestBatch) -> int:
        return min(round_up(turn.length, _CAPACITY_STEP) + _SKEW, round_up(self.length, SLOT_ALIGNMENT))

    def admit(self, turn: RequestBatch) -> bool:
        rows, capacity = len(turn.requests), self.capacity(turn)
        shortest = RequestBatch(turn.requests[:1]).length
        return (
            rows <= MOST_ROWS
            and turn.length <= min(self.length, self.shared_length, max(2 * shortest, _SHORT))
            and rows * capacity <= self.slots
            # Prefill may need a row of its own.
            and (rows * capacity + max(capacity, self.prefill_slots)) * self.slot_bytes + rows * self.row_bytes
            <= self.memory
        )


def plan(requests: Sequence[Request], limits: Limits) -> Iterator[RequestBatch]:
    """Requests of like length go together, since all take the room and the steps of the longest."""
    batch: list[Request] = []
    for request in sorted(requests, key=lambda request: RequestBatch([request]).length):
        if batch and not limits.admit(RequestBatch([*batch, request])):
            yield RequestBatch(batch)
            batch = []
        batch.append(request)
    if batch:
        yield RequestBatch(batch)
