"""Runs a step of a model with recurrent state: decode tokens as one batch, and each prompt as `generate` would."""

from array import array
from collections.abc import Container, Iterator, Sequence

import torch
from torch import Tensor
from transformers import PreTrainedModel

from torchweld._compat import hf
from torchweld._compat.generation import Decoding
from torchweld._engine import shapes
from torchweld._engine.forward import Forward
from torchweld._engine.limits import Limits
from torchweld._engine.packed import TRACED_TOKENS, PackedSteps, dummy_chunk
from torchweld._engine.packing import Batch, Shape
from torchweld._engine.scheduler import Chunk
from torchweld._engine.staging import Staging
from torchweld._hf.attention import interface, probe
from torchweld._hf.slots import SlotCache
from torchweld._ir.paging import PAGE_SIZE


class RecurrentSteps(PackedSteps):
    """Many recurrent layers cannot go on from their state by several tokens, so a prompt runs whole, on its own cache.

    That cache then moves to pages and a slot. A sequence is known by its first page, and keeps its slot for as long as
    each step brings its next token.
    """

    def __init__(
        self, model: PreTrainedModel, forward: Forward, limits: Limits, token_table: Tensor, staging: Staging
    ) -> None:
        super().__init__(forward, limits, token_table, staging)
        assert isinstance(forward.cache, SlotCache)
        self._model, self._cache = model, forward.cache
        self._slots = max(shapes.decode_size(limits.sequences), TRACED_TOKENS)
        self._holders: list[tuple[int, int]] = []  # of each slot: the sequence, and its count of tokens

    def __call__(self, chunks: Sequence[Chunk], order: None = None) -> Tensor:  # type: ignore[override]
        for chunk in chunks:
            tokens = self._cache.tokens.setdefault(chunk.block_table[0], array("q"))
            tokens[chunk.start :] = chunk.tokens
        held = set(self._holders)
        decodes = [each for each in chunks if len(each.tokens) == 1 and _holder(each) in held]
        places = {_holder(each): index for index, each in enumerate(decodes)}
        self._keep_only(places)
        if decodes:  # first, since its padding writes to free slots
            logits = super().__call__(decodes, [places[each] for each in self._holders])
            self._holders = [(sequence, length + 1) for sequence, length in self._holders]
            if len(decodes) == len(chunks):
                return logits
            rows = logits.split([each.logits for each in decodes])
        wanted = [each for each in chunks if each.logits]
        pieces = [rows[places[_holder(each)]] if _holder(each) in places else self._prefill(each) for each in wanted]
        return torch.cat(pieces or [torch.empty(0, 0)])

    def run_largest(self) -> None:
        """Of decode. A prompt's activations have no bound."""
        super().__call__([dummy_chunk(1, 1)] * self._limits.sequences)

    def _keep_only(self, holders: Container[tuple[int, int]]) -> None:
        """The last slot fills each gap."""
        for slot in reversed(range(len(self._holders))):
            if self._holders[slot] not in holders:
                last = self._holders.pop()
                if slot < len(self._holders):
                    self._cache.move(len(self._holders), slot)
                    self._holders[slot] = last

    def _prefill(self, chunk: Chunk) -> Tensor:
        tokens, device = self._cache.tokens[chunk.block_table[0]], self._token_table.device
        if len(tokens) != chunk.start + len(chunk.tokens) or max(tokens[:-1], default=0) >= self._limits.vocabulary:
            raise RuntimeError("a sequence has lost its recurrent state, and was not started again")
        decoding = Decoding(self._model, self._limits.length)
        hf.set_attention(self._model, probe.support_of(self._model).own)
        try:
            logits = decoding.prefill(self._token_table[torch.tensor([tokens], device=device)], chunk.logits)
        finally:
            hf.set_attention(self._model, interface.PAGED)
        positions = torch.arange(len(tokens), device=device)
        pages = torch.tensor(chunk.block_table, device=device)[positions // PAGE_SIZE]
        self._cache.reserve_slots(self._slots)
        self._cache.adopt(decoding.cache, len(self._holders), pages, positions % PAGE_SIZE)
        self._holders.append((chunk.block_table[0], len(tokens)))
        return logits

    def _common_shapes(self) -> Iterator[Shape]:
        return (shape for shape in super()._common_shapes() if not (shape.work.prefills or shape.work.prefixes))

    def _run(self, batch: Batch, shape: Shape, recurs: bool) -> Tensor:
        self._cache.reserve_slots(self._slots)
        return super()._run(batch, shape, recurs)

    def _logits(self, shape: Shape, table: Tensor) -> Tensor:
        self._cache.show(shape.tokens)
        return super()._logits(shape, table)


def _holder(chunk: Chunk) -> tuple[int, int]:
    return chunk.block_table[0], chunk.start
