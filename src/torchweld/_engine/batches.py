"""All that a batch's decode step reads, in two layouts. It changes in place, so that the step can be replayed."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchweld._engine import cuda_graph
from torchweld._hf.cache import BatchCache, LayerCache, RaggedLayerCache

Samples = Sequence[tuple[Tensor, Tensor]]  # keys and values of any length, for each layer
Prompts = Sequence[Sequence[int]]


class Step(NamedTuple):
    """The inputs of one forward."""

    tokens: Tensor
    positions: Tensor
    is_token: Tensor
    cache: BatchCache
    last: Tensor | None = None  # the index of the token whose logits count, if padding follows it


Forward = Callable[[Step], Tensor]


class Batch:
    def __init__(self, samples: Samples, rows: int, capacity: int) -> None:
        self.tokens = torch.zeros(rows, 1, dtype=torch.long, device=samples[0][0].device)
        self.is_token = torch.ones(rows, capacity, dtype=torch.bool, device=self.tokens.device)
        self.recording: cuda_graph.Recording | None = None
        self._tensors = [
            [sample.new_zeros(rows, sample.shape[1], capacity, sample.shape[3]) for sample in pair] for pair in samples
        ]

    def start(self, prompts: Prompts, forward: Forward) -> Tensor:
        """Prefills each prompt alone, so with the numbers that it has outside a batch. Returns their logits."""
        raise NotImplementedError

    def advance(self) -> None:
        raise NotImplementedError

    def step(self) -> Step:
        raise NotImplementedError

    def _prefill(self, prompt: Sequence[int], layers: list[LayerCache]) -> Step:
        tokens = torch.tensor([prompt], device=self.tokens.device)
        slots = torch.arange(len(prompt), device=tokens.device)
        cache = BatchCache(layers=layers).set_slots(slots=slots, start=0)
        return Step(tokens, slots[None], torch.ones_like(self.is_token[:1]), cache)


class RaggedBatch(Batch):
    """For torchweld's attention, which reads only the slots in use and needs no mask."""

    def __init__(self, samples: Samples, rows: int, capacity: int, windows: Sequence[int | None]) -> None:
        super().__init__(samples, rows, capacity)
        layers = zip(self._tensors, windows, strict=True)
        self.cache = BatchCache(layers=[RaggedLayerCache(keys, values, window) for (keys, values), window in layers])
        self._rows = torch.arange(rows, device=self.tokens.device)
        self._lengths = torch.ones_like(self._rows)
        self._layers_of_rows = [self._row(row) for row in range(rows)]

    def start(self, prompts: Prompts, forward: Forward) -> Tensor:
        def prefill(prompt: Sequence[int], layers: Sequence[LayerCache]) -> Tensor:
            step = self._prefill(prompt, list(layers))
            step.cache.set_slots(rows=None, lengths=None)
            if len(prompt) == 1:  # shares the graph that decodes one row
                step.cache.set_slots(rows=self._rows[:1].clone(), lengths=torch.ones_like(self._rows[:1]))
            return forward(step).clone()

        return self.start_by(prompts, prefill)

    def start_by(self, prompts: Prompts, prefill: Callable[[Sequence[int], list[RaggedLayerCache]], Tensor]) -> Tensor:
        self._lengths.copy_(torch.tensor([len(prompt) for prompt in prompts]))
        return torch.cat([prefill(*pair) for pair in zip(prompts, self._layers_of_rows, strict=True)])

    def _row(self, row: int) -> list[RaggedLayerCache]:
        # Detached, the row hides its batch from Dynamo, so one graph serves every batch.
        return [
            RaggedLayerCache(layer.keys[row : row + 1].detach(), layer.values[row : row + 1].detach(), layer.window)
            for layer in self.cache.layers
        ]

    def advance(self) -> None:
        self._lengths += 1

    def step(self) -> Step:
        slots = self._lengths - 1
        self.cache.set_slots(rows=self._rows, slots=slots, lengths=self._lengths, start=slots[0])
        return Step(self.tokens, slots[:, None].clone(), self.is_token, self.cache)


class PaddedBatch(Batch):
    """For a model's own attention. Prompts end at one slot, so that transformers can build every kind of mask."""

    def __init__(self, samples: Samples, rows: int, capacity: int) -> None:
        super().__init__(samples, rows, capacity)
        self.cache = BatchCache(layers=[LayerCache(*pair) for pair in self._tensors])
        self._padding, self._slot = torch.zeros_like(self.tokens), self.tokens.new_zeros(1)

    def start(self, prompts: Prompts, forward: Forward) -> Tensor:
        longest = max(map(len, prompts))
        torch._foreach_zero_(self.cache.tensors())  # unused slots are masked, but a NaN left in one would still spread
        self._slot.fill_(longest - 1)
        self._padding.copy_(torch.tensor([[longest - len(prompt)] for prompt in prompts]))
        self.is_token.copy_(torch.arange(self.is_token.shape[1], device=self.tokens.device) >= self._padding)
        if len(prompts) == 1:
            return forward(self._prefill(prompts[0], self.cache.layers))
        alone, logits = [LayerCache(*(torch.zeros_like(each[:1]) for each in pair)) for pair in self._tensors], []
        for row, prompt in enumerate(prompts):
            step = self._prefill(prompt, alone)
            logits.append(forward(step).clone())
            for own, written in zip(self.cache.tensors(), step.cache.tensors(), strict=True):
                own[row, :, longest - len(prompt) : longest] = written[0, :, : len(prompt)]
        return torch.cat(logits)

    def advance(self) -> None:
        self._slot += 1

    def step(self) -> Step:
        self.cache.set_slots(slots=self._slot, start=self._slot[0])
        return Step(self.tokens, self._slot - self._padding, self.is_token, self.cache)
