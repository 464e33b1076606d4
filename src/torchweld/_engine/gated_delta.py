"""Runs a step of a Gated DeltaNet hybrid as one packed batch: decode tokens and the chunks of prompts together."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from torchweld._engine import staging
from torchweld._engine.forward import Forward
from torchweld._engine.limits import Limits
from torchweld._engine.packed import PackedSteps
from torchweld._engine.packing import Batch, Shape
from torchweld._engine.scheduler import Chunk
from torchweld._hf import gated_delta
from torchweld._hf.slots import PackedSlotCache
from torchweld._ir.paging import NULL_PAGE
from torchweld._ir.recurrent import LOG_ROWS, NO_SLOT, TILE_TOKENS, Span, SpanCounts

_SPARE_SPANS = 256  # for padding
_FEWEST_DEFERRING = 4  # decode tokens: the smallest step in which a log was timed, and gained


class Slots:
    """Which sequence holds each slot. One is known by its first page. No step need say which have ended."""

    def __init__(self, count: int) -> None:
        self._free = list(reversed(range(count)))
        self._held: dict[int, tuple[int, int]] = {}  # the slot, and how many tokens its state has seen

    def assign(self, chunks: Sequence[Chunk]) -> list[int]:
        """A sequence starts only in a step that all running ones are in, so any others can then give their slots up."""
        slots = []
        for tokens, start, block_table, _ in chunks:
            if (page := block_table[0]) == NULL_PAGE:  # a dummy
                slots.append(NO_SLOT)
                continue
            if page not in self._held and not self._free:
                absent = self._held.keys() - {each.block_table[0] for each in chunks}
                self._free = [self._held.pop(each)[0] for each in absent]
            slot, seen = self._held.get(page) or (self._free.pop(), 0)
            if start not in (0, seen):
                raise RuntimeError("a sequence has lost its recurrent state, and was not started again")
            self._held[page] = slot, start + len(tokens)
            slots.append(slot)
        return slots


class Logs:
    """How many updates each slot's log holds."""

    def __init__(self, count: int) -> None:
        self._rows = np.zeros(count + 1, dtype=np.int32)  # the last is for NO_SLOT

    def advance(self, table: np.ndarray, decodes: int) -> list[tuple[int, int]]:
        """Fills in a step's `table`, which starts with so many real decode tokens.

        Gives the slot and the rows of each log that must be applied first, since a prompt's chunk follows it.
        """
        _, _, positions, slots, before, logged, defers = table.T
        rows = np.where((positions > 0) & (before == 0), self._rows[slots], 0)
        logged[:decodes] = rows[:decodes]
        if decodes >= _FEWEST_DEFERRING:  # a first token must replace what the slot held
            defers[:decodes] = ((rows < LOG_ROWS) & (positions > 0) & (slots != NO_SLOT))[:decodes]
        self._rows[slots] = (logged + 1) * defers
        return [(int(slots[each]), int(rows[each])) for each in np.flatnonzero(rows != logged)]


def counts_of(shape: Shape) -> SpanCounts:
    """Each chunk may end in part of a tile, and so may the padding."""
    return SpanCounts(shape.work.decodes, shape.chunks and shape.tokens // TILE_TOKENS + shape.chunks + 1, shape.chunks)


def spans(chunks: Sequence[Chunk], slots: Sequence[int], tokens: int, counts: SpanCounts) -> np.ndarray:
    """The table for `chunks` in packed order, which padding brings to so many `tokens`."""
    table = np.zeros((counts.decodes + counts.tiles, len(Span._fields)), dtype=np.int32)
    first, lengths, positions, held, *_ = table.T
    held[:] = NO_SLOT
    end = decodes = sum(len(each.tokens) == 1 for each in chunks)
    first[:decodes], lengths[:decodes], held[:decodes] = np.arange(decodes), 1, slots[:decodes]
    positions[:decodes] = [each.start for each in chunks[:decodes]]
    tiles = []
    for chunk, slot in zip(chunks[decodes:], slots[decodes:], strict=True):
        tiles += _tiles(end, len(chunk.tokens), chunk.start, slot)
        end += len(chunk.tokens)
    tiles.sort(key=lambda tile: (tile.before > 0, -tile.tokens))  # the longest scan starts first
    if counts.tiles and (tiles := tiles + _tiles(end, tokens - end, 0, NO_SLOT)):
        table[counts.decodes :][: len(tiles)] = tiles
    return table


def _tiles(first: int, count: int, position: int, slot: int) -> list[Span]:
    return [Span(first + done, count - done, position + done, slot, done) for done in range(0, count, TILE_TOKENS)]


class GatedDeltaSteps(PackedSteps):
    def __init__(
        self, modules: Sequence[Module], forward: Forward, limits: Limits, token_table: Tensor, tables: staging.Staging
    ) -> None:
        super().__init__(forward, limits, token_table, tables)
        assert isinstance(forward.cache, PackedSlotCache)
        self._modules, self._cache, self._slots = modules, forward.cache, Slots(limits.sequences)
        self._logs = Logs(limits.sequences)
        # At one address, for CUDA graphs. Padding can double a step.
        rows = 2 * limits.step_tokens + _SPARE_SPANS
        self._spans = torch.empty((rows, len(Span._fields)), dtype=torch.int32, device=forward.device)

    def _common_shapes(self) -> Iterator[Shape]:
        return (shape for shape in super()._common_shapes() if not shape.work.prefixes)

    def _run(self, batch: Batch, shape: Shape, recurs: bool) -> Tensor:
        self._cache.reserve_slots(self._limits.sequences)
        table = spans(batch.ordered, self._slots.assign(batch.ordered), shape.tokens, counts_of(shape))
        for slot, rows in self._logs.advance(table, batch.decodes):
            self._cache.apply_log(slot, rows)
        staging.send(table, self._spans)
        return super()._run(batch, shape, recurs)

    def _logits(self, shape: Shape, table: Tensor) -> Tensor:
        self._cache.direct_slots(self._spans, torch.tensor(counts_of(shape), device="cpu"))
        with gated_delta.on_the_op(self._modules):
            return super()._logits(shape, table)
