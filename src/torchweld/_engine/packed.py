"""Runs a step as one packed batch, with torchweld's attention."""

import functools
import math
from array import array
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from torchweld._engine import packing, shapes
from torchweld._engine.forward import Forward
from torchweld._engine.limits import Limits
from torchweld._engine.packing import Batch, Shape
from torchweld._engine.scheduler import Chunk
from torchweld._engine.staging import Staging
from torchweld._ir.paging import NULL_PAGE, pages_for

_PROFILED_CHUNK = 2048
_MOST_ABSORBED = {"cuda": 1024}  # tokens of a whole prompt. On other devices no more graphs are compiled for it.
TRACED_TOKENS = 11  # a size that models are unlikely to have elsewhere, so the axes that vary can be told by it


def dummy_chunk(tokens: int, groups: int, logits: int = 1) -> Chunk:
    """It touches no page of any sequence."""
    return Chunk(array("q", [0] * tokens), 0, array("i", [NULL_PAGE] * pages_for(tokens) * groups), logits)


class PackedSteps:
    """The model sees a row for each token. So a step of any lengths looks to it like a decode step."""

    _TRACED: tuple[int, ...] = (TRACED_TOKENS, 1)  # Dynamo treats a size of 1 apart

    def __init__(self, forward: Forward, limits: Limits, token_table: Tensor, staging: Staging) -> None:
        """`token_table` turns placeholders into tokens."""
        self._forward, self._limits, self._token_table, self._staging = forward, limits, token_table, staging
        self._pads = forward.device.type == "cuda"  # with or without graphs, so that they change no number
        self._most_absorbed = _MOST_ABSORBED.get(forward.device.type, math.inf) if forward.has_latents else math.inf

    def __call__(self, chunks: Sequence[Chunk], order: list[int] | None = None) -> Tensor:
        """The logits that `chunks` ask for. They last until the next step."""
        batch = Batch(chunks, self._limits.windows, order)
        may_pad = self._pads and chunks[0].start + len(chunks[0].tokens) <= self._limits.shared_length
        recurring = shapes.recurring(batch, self._limits) if may_pad or (self._pads and batch.tokens == 1) else None
        shape = recurring or shapes.exact(batch, may_pad)
        if batch.is_whole_prompt and batch.tokens > self._most_absorbed:
            shape = shape._replace(expands=True)
        return self._run(batch, shape, recurring is not None)[: batch.rows]

    def trace(self) -> None:
        self._forward.varying = (TRACED_TOKENS,)
        for tokens in self._TRACED:
            batch = Batch([dummy_chunk(tokens, len(self._limits.windows))], self._limits.windows)
            shape = shapes.exact(batch, may_pad=False)
            (run := functools.partial(self._run, batch, shape, recurs=False))()
            if tokens > 1 and self._longest_chunk() > self._most_absorbed:
                self._run(batch, shape._replace(expands=True), recurs=False)
        self._forward.varying = ()
        self._staging.check_recordable(run)

    def _longest_chunk(self) -> int:
        """A prompt that runs alone is never cut."""
        limits = self._limits
        return limits.length if limits.shared_length < limits.length else min(limits.length, limits.step_tokens)

    def run_largest(self) -> None:
        limits = self._limits
        tokens = min(limits.step_tokens, limits.length, _PROFILED_CHUNK)
        count = -(-limits.step_tokens // tokens)
        self([dummy_chunk(tokens, len(limits.windows), min(-(-limits.step_rows // count), tokens))] * count)

    def run_common(self) -> None:
        """An empty step of each shape that is worth a CUDA graph from the start."""
        if self._staging.graphs and self._limits.shared_length:
            nothing = Batch([], self._limits.windows)
            for shape in dict.fromkeys(self._common_shapes()):
                self._run(nothing, shape, recurs=True)

    def _common_shapes(self) -> Iterator[Shape]:
        return shapes.common(self._limits)

    def _run(self, batch: Batch, shape: Shape, recurs: bool) -> Tensor:
        return self._staging.run(batch.pack(shape), functools.partial(self._logits, shape), shape if recurs else None)

    def _logits(self, shape: Shape, table: Tensor) -> Tensor:
        end = shape.work.start - shape.rows
        by_token = table[:end].view(-1, shape.tokens)
        slots = by_token[packing.SLOTS].long()
        for group, pages in enumerate(by_token[packing.PAGES :]):
            sizes = torch.tensor(shape.work._replace(group=group), device="cpu")
            self._forward.cache.direct(
                group, pages=pages.long(), slots=slots, table=table, sizes=sizes, expands=shape.expands
            )
        tokens = self._token_table.index_select(0, by_token[packing.TOKENS])[:, None]
        positions = by_token[packing.POSITIONS, :, None].long()
        return self._forward(tokens, positions, None, table[end : shape.work.start])
