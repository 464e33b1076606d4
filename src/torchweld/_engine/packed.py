"""Runs a step as one packed batch, with torchweld's attention."""

import functools
import warnings
from array import array
from collections.abc import Sequence

import torch
from torch import Tensor

from torchweld._compat.compiler import maybe_mark_dynamic
from torchweld._engine import cuda_graph, packing, shapes
from torchweld._engine.forward import Forward
from torchweld._engine.limits import Limits
from torchweld._engine.packing import Batch, Shape
from torchweld._engine.scheduler import Chunk
from torchweld._ir.paging import NULL_PAGE, pages_for

_FIRST_TABLE = 1 << 20
_TRACED_TOKENS = 11  # a size that models are unlikely to have elsewhere, so the axes that vary can be told by it


def dummy_chunk(tokens: int, groups: int, logits: int = 1) -> Chunk:
    """It touches no page of any sequence."""
    return Chunk(array("q", [0] * tokens), 0, array("i", [NULL_PAGE] * pages_for(tokens) * groups), logits)


class PackedSteps:
    """The model sees a row for each token. So a step of any lengths looks to it like a decode step."""

    def __init__(self, forward: Forward, limits: Limits, token_table: Tensor, cuda_graphs: bool) -> None:
        """`token_table` turns placeholders into tokens."""
        self._forward, self._limits, self._token_table = forward, limits, token_table
        self._graphs = cuda_graph.CudaGraphs(forward.device) if cuda_graphs else None
        self._pads = forward.device.type == "cuda"  # with or without graphs, so that they change no number
        self._reserve(_FIRST_TABLE)

    def __call__(self, chunks: Sequence[Chunk]) -> Tensor:
        """The logits that `chunks` ask for. They last until the next step."""
        batch = Batch(chunks, self._limits.windows)
        may_pad = self._pads and chunks[0].start + len(chunks[0].tokens) <= self._limits.shared_length
        recurring = shapes.recurring(batch, self._limits) if may_pad or (self._pads and batch.tokens == 1) else None
        return self._run(batch, recurring or shapes.exact(batch, may_pad), recurring is not None)[: batch.rows]

    def trace(self) -> None:
        """Dynamo treats a size of 1 apart."""
        self._forward.varying = (_TRACED_TOKENS,)
        for tokens in (_TRACED_TOKENS, 1):
            batch = Batch([dummy_chunk(tokens, len(self._limits.windows))], self._limits.windows)
            self._run(batch, shape := shapes.exact(batch, may_pad=False), recurs=False)
        self._forward.varying = ()
        if self._graphs and cuda_graph.waits_for_gpu(functools.partial(self._logits, shape)):
            warnings.warn("this model reads GPU values on the host, so it runs without CUDA graphs", stacklevel=2)
            self._graphs = None

    def record(self) -> None:
        nothing = Batch([], self._limits.windows)
        for shape in dict.fromkeys(shapes.common(self._limits) if self._graphs and self._limits.shared_length else ()):
            for _ in range(2):
                self._run(nothing, shape, recurs=True)

    def drop_graphs(self) -> None:
        if self._graphs:
            self._graphs.clear()

    def _reserve(self, size: int) -> None:
        self.drop_graphs()
        self._table = torch.empty(size, dtype=torch.int32, device=self._forward.device)
        maybe_mark_dynamic(self._table, 0)

    def _run(self, batch: Batch, shape: Shape, recurs: bool) -> Tensor:
        packed = torch.from_numpy(batch.pack(shape))
        if len(packed) > len(self._table):
            self._reserve(2 * len(packed))
        self._table[: len(packed)].copy_(packed.pin_memory() if self._table.is_cuda else packed, non_blocking=True)
        step = functools.partial(self._logits, shape)
        return self._graphs.run(shape, step) if self._graphs and recurs else step()

    def _logits(self, shape: Shape) -> Tensor:
        end = shape.work.start - shape.rows
        by_token = self._table[:end].view(-1, shape.tokens)
        slots = by_token[packing.SLOTS].long()
        for group, pages in enumerate(by_token[packing.PAGES :]):
            sizes = torch.tensor(shape.work._replace(group=group), device="cpu")
            self._forward.cache.direct(group, pages=pages.long(), slots=slots, table=self._table, sizes=sizes)
        tokens = self._token_table.index_select(0, by_token[packing.TOKENS])[:, None]
        positions = by_token[packing.POSITIONS, :, None].long()
        return self._forward(tokens, positions, None, self._table[end : shape.work.start])
