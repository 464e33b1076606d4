"""Runs a step for a model that keeps its own attention: decode tokens in padded batches, and each prefill alone."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from torchweld._engine.forward import Forward
from torchweld._engine.limits import Limits
from torchweld._engine.packed import dummy_chunk
from torchweld._engine.scheduler import Chunk
from torchweld._ir.paging import NULL_PAGE, PAGE_SIZE, pages_for

_MOST_SLOTS = 1 << 14  # of a batch, since its keys and values are copied, perhaps for every head of queries
_MOST_SCORES = 1 << 22  # of a head, since eager attention holds them all
_TRACED_ROWS, _TRACED_TOKENS, _TRACED_START = 7, 11, 12 * PAGE_SIZE  # sizes that models are unlikely to have elsewhere


class PaddedSteps:
    def __init__(self, forward: Forward, limits: Limits, token_table: Tensor) -> None:
        self._forward, self._limits, self._token_table = forward, limits, token_table

    def __call__(self, chunks: Sequence[Chunk]) -> Tensor:
        """The logits that `chunks` ask for."""
        logits: list[list[Tensor]] = [[] for _ in chunks]
        # Prefill goes first: a prompt with one token left after a hit may share pages that this step fills.
        for own, chunk in zip(logits, chunks, strict=True):
            if len(chunk.tokens) > 1:
                own += [self._run([piece])[: piece.logits] for piece in self._pieces(chunk)]
        decodes = [index for index, chunk in enumerate(chunks) if len(chunk.tokens) == 1]
        decodes.sort(key=lambda index: -chunks[index].start)
        while decodes:
            count = max(_MOST_SLOTS // (chunks[decodes[0]].start + 1), 1)
            batch, decodes = decodes[:count], decodes[count:]
            for index, row in zip(batch, self._run([chunks[index] for index in batch]).split(1), strict=True):
                logits[index].append(row[: chunks[index].logits])
        return torch.cat([piece for own in logits for piece in own])

    def trace(self) -> None:
        """Dynamo treats a size of 1 apart."""
        self._forward.varying = (_TRACED_ROWS, _TRACED_TOKENS, _TRACED_START + PAGE_SIZE)
        start = _TRACED_START if self._limits.length > _TRACED_START + _TRACED_TOKENS else 0
        table = dummy_chunk(start + _TRACED_TOKENS, 1).block_table
        for rows, tokens in ((1, _TRACED_TOKENS), (1, 1), (_TRACED_ROWS, 1)):
            self._run([dummy_chunk(tokens, 1)._replace(start=start, block_table=table)] * rows)
        self._run([dummy_chunk(_TRACED_TOKENS, 1)])  # transformers may leave out the mask of a prompt's first chunk
        self._forward.varying = ()

    def record(self) -> None:
        """Its batches have too many shapes for CUDA graphs."""

    def drop_graphs(self) -> None:
        """It has none."""

    def _pieces(self, chunk: Chunk) -> Iterator[Chunk]:
        count = len(chunk.tokens)
        end = chunk.start + count
        size = count if end > self._limits.shared_length else max(_MOST_SCORES // end, 1)
        for first in range(0, count, size):
            tokens = chunk.tokens[first : first + size]
            logits = min(max(first + len(tokens) - (count - chunk.logits), 0), len(tokens))
            yield Chunk(tokens, chunk.start + first, chunk.block_table, logits)

    def _run(self, chunks: Sequence[Chunk]) -> Tensor:
        """All end at one slot, so that transformers can build every kind of mask. Each gives at least one row."""
        device, count = self._forward.device, len(chunks[0].tokens)
        start = max(chunk.start for chunk in chunks)
        blocks = pages_for(start + count + 1)  # with a masked slot, transformers keeps a later chunk's mask
        tables = [[*chunk.block_table[:blocks], *[NULL_PAGE] * (blocks - len(chunk.block_table))] for chunk in chunks]
        padding = torch.tensor([[start - chunk.start] for chunk in chunks], device=device)
        places = torch.arange(blocks * PAGE_SIZE, device=device)
        is_token, positions = (places >= padding) & (places < start + count), (places - padding).clamp(min=0)
        pages = torch.tensor(tables, device=device).gather(1, positions // PAGE_SIZE).where(is_token, NULL_PAGE)
        slots, new = positions % PAGE_SIZE, slice(start, start + count)
        writes = {name: each[:, new].flatten().clone() for name, each in (("pages", pages), ("slots", slots))}
        self._forward.cache.direct(0, read_pages=pages, read_slots=slots, start=places[start].clone(), **writes)
        tokens = self._token_table[torch.tensor([list(chunk.tokens) for chunk in chunks], device=device)]
        rows = len(chunks) if count == 1 else max(chunks[0].logits, 1)
        wanted = torch.arange(tokens.numel() - rows, tokens.numel(), device=device)
        return self._forward(tokens, positions[:, new].clone(memory_format=torch.contiguous_format), is_token, wanted)
