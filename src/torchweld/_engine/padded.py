"""Runs a step for a model that keeps its own attention: decode tokens in padded batches, and each prefill alone."""

import functools
from array import array
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from torchweld._engine import shapes
from torchweld._engine.forward import Forward
from torchweld._engine.limits import Limits
from torchweld._engine.packed import dummy_chunk
from torchweld._engine.scheduler import Chunk
from torchweld._engine.staging import Staging
from torchweld._ir.paging import NULL_PAGE, PAGE_SIZE, pages_for

_SLOTS_PER_TOKEN = (
    4  # of a step, in a decode batch, whose keys and values are copied, perhaps for every head of queries
)
_BLOCK_STEP = 16  # so that a CUDA graph serves many steps
_MOST_SCORES = 1 << 22  # of a head, since eager attention holds them all
_TRACED_ROWS, _TRACED_TOKENS, _TRACED_START = 7, 11, 12 * PAGE_SIZE  # sizes that models are unlikely to have elsewhere


class PaddedSteps:
    def __init__(self, forward: Forward, limits: Limits, token_table: Tensor, staging: Staging) -> None:
        self._forward, self._limits, self._token_table, self._staging = forward, limits, token_table, staging
        self._most_slots, self._pads = _SLOTS_PER_TOKEN * limits.step_tokens, forward.device.type == "cuda"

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
            count = max(self._most_slots // (chunks[decodes[0]].start + 1), 1)
            batch, decodes = decodes[:count], decodes[count:]
            for index, row in zip(batch, self._decode([chunks[index] for index in batch]).split(1), strict=True):
                logits[index].append(row[: chunks[index].logits])
        return torch.cat([piece for own in logits for piece in own])

    def trace(self) -> None:
        """Dynamo treats a size of 1 apart."""
        self._forward.varying = (_TRACED_ROWS, _TRACED_TOKENS, _TRACED_START + PAGE_SIZE)
        start = _TRACED_START if self._limits.length > _TRACED_START + _TRACED_TOKENS else 0
        table = dummy_chunk(start + _TRACED_TOKENS, 1).block_table
        for rows, tokens in ((1, _TRACED_TOKENS), (1, 1), (_TRACED_ROWS, 1)):
            chunks = [dummy_chunk(tokens, 1)._replace(start=start, block_table=table)] * rows
            self._run(chunks)
        self._run([dummy_chunk(_TRACED_TOKENS, 1)])  # transformers may leave out the mask of a prompt's first chunk
        self._forward.varying = ()
        self._staging.check_recordable(functools.partial(self._run, chunks))

    def run_largest(self) -> None:
        limits = self._limits
        length = min(-(-self._most_slots // limits.sequences), limits.length)
        decode = dummy_chunk(length, 1)._replace(tokens=array("q", [0]), start=length - 1)
        self([dummy_chunk(min(limits.step_tokens, limits.length), 1), *[decode] * limits.sequences])

    def run_common(self) -> None:
        """Its shapes are too many to record ahead, so each is recorded when it recurs."""

    def _decode(self, chunks: list[Chunk]) -> Tensor:
        """Spare rows repeat the last, so they write what it writes."""
        spare = shapes.decode_size(len(chunks)) - len(chunks) if self._pads else 0
        return self._run(chunks + chunks[-1:] * spare, recurs=self._pads)[: len(chunks)].clone()

    def _pieces(self, chunk: Chunk) -> Iterator[Chunk]:
        count = len(chunk.tokens)
        end = chunk.start + count
        size = count if end > self._limits.shared_length else max(_MOST_SCORES // end, 1)
        for first in range(0, count, size):
            tokens = chunk.tokens[first : first + size]
            logits = min(max(first + len(tokens) - (count - chunk.logits), 0), len(tokens))
            yield Chunk(tokens, chunk.start + first, chunk.block_table, logits)

    def _run(self, chunks: Sequence[Chunk], recurs: bool = False) -> Tensor:
        """All end at one slot, so that transformers can build every kind of mask. Each gives at least one row."""
        count = len(chunks[0].tokens)
        # With a slot that is masked, transformers keeps a later chunk's mask.
        blocks = pages_for(max(chunk.start for chunk in chunks) + count + 1)
        blocks += -blocks % _BLOCK_STEP if recurs else 0
        table = np.full((len(chunks), 1 + count + blocks), NULL_PAGE, dtype=np.int32)
        for row, chunk in zip(table, chunks, strict=True):
            pages = chunk.block_table[:blocks]
            row[0], row[1 : 1 + count], row[1 + count :][: len(pages)] = chunk.start, chunk.tokens, pages
        sizes = len(chunks), count, blocks, len(chunks) if count == 1 else max(chunks[0].logits, 1)
        return self._staging.run(table, functools.partial(self._logits, *sizes), sizes if recurs else None)

    def _logits(self, rows: int, count: int, blocks: int, wanted: int, table: Tensor) -> Tensor:
        starts, tokens, tables = table[: rows * (1 + count + blocks)].view(rows, -1).long().split([1, count, blocks], 1)
        start, places = starts.max(), torch.arange(blocks * PAGE_SIZE, device=table.device)
        positions = places - (start - starts)
        is_token, positions = (positions >= 0) & (places < start + count), positions.clamp(min=0)
        read_pages = tables.gather(1, positions // PAGE_SIZE).masked_fill_(~is_token, NULL_PAGE)
        new = starts + places[:count]
        pages, slots = tables.gather(1, new // PAGE_SIZE).flatten().clone(), new.flatten() % PAGE_SIZE
        reads = {"read_pages": read_pages, "read_slots": positions % PAGE_SIZE}
        self._forward.cache.direct(0, pages=pages, slots=slots, start=start, **reads)
        last = torch.arange(rows * count - wanted, rows * count, device=table.device)
        return self._forward(self._token_table[tokens], new, is_token, last)
