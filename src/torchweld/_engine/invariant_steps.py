"""Two ways to run a step so that no token's logits depend on the others."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from torchweld._engine.packed import TRACED_TOKENS, PackedSteps, dummy_chunk
from torchweld._engine.packing import Shape
from torchweld._engine.scheduler import Chunk


class InvariantSteps(PackedSteps):
    """For layers whose ops sum in one order. No step has a single token, for which Dynamo would make a second graph."""

    _TRACED = (TRACED_TOKENS,)

    def __call__(self, chunks: Sequence[Chunk], order: list[int] | None = None) -> Tensor:
        if len(chunks) == len(chunks[0].tokens) == 1:
            chunks = [*chunks, dummy_chunk(1, len(self._limits.windows), logits=0)]
        return super().__call__(chunks)

    def _common_shapes(self) -> Iterator[Shape]:
        return (shape for shape in super()._common_shapes() if shape.tokens > 1)


class TokenSteps(PackedSteps):
    """For a device without our kernels. PyTorch's own give the same bits only for the same shapes."""

    _TRACED = (1,)

    def __call__(self, chunks: Sequence[Chunk], order: list[int] | None = None) -> Tensor:
        logits = []
        for tokens, start, block_table, wanted in chunks:
            for index in range(len(tokens)):
                one = Chunk(tokens[index : index + 1], start + index, block_table, int(index >= len(tokens) - wanted))
                logits.append(super().__call__([one]).clone())
        return torch.cat(logits)

    def run_largest(self) -> None:
        self([dummy_chunk(1, len(self._limits.windows))])

    def _common_shapes(self) -> Iterator[Shape]:
        return (shape for shape in super()._common_shapes() if shape.tokens == 1)
