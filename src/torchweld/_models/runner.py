"""Runs a model's forward for a batch: a prefill for each prompt, then decode steps for all."""

import contextlib
import gc
from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import PreTrainedModel

from torchweld._models import anatomy, cuda_graph
from torchweld._models.cache import BatchCache
from torchweld._models.layers import Backend, CompiledLayers
from torchweld._models.turns import SLOT_ALIGNMENT, round_up
from torchweld._report import Report

# Sizes that models are unlikely to have elsewhere, so the axes that vary can be told by them.
_WARM_UP_ROWS = 7
_WARM_UP_TOKENS = 11
_WARM_UP_CAPACITY = 13 * SLOT_ALIGNMENT


class _Batch:
    """All that a decode step reads. It changes in place, so that the step can be replayed."""

    def __init__(self, samples: Sequence[tuple[Tensor, Tensor]], rows: int, capacity: int) -> None:
        self.cache = BatchCache(samples, rows, capacity)
        self.tokens = torch.zeros(rows, 1, dtype=torch.long, device=samples[0][0].device)
        self.padding = torch.zeros_like(self.tokens)
        self.is_token = torch.ones(rows, capacity, dtype=torch.bool, device=self.tokens.device)
        self.slot = self.tokens.new_zeros(1)
        self.recording: cuda_graph.Recording | None = None


class Runner:
    """It leaves inference mode, whose tensors could not be updated by a later call outside it."""

    def __init__(
        self, model: PreTrainedModel, parts: anatomy.Anatomy, backend: Backend | None, cuda_graphs: bool
    ) -> None:
        self._model = model
        self._device = model.device
        self._samples = parts.cache_samples
        self._layers = None if backend is None else CompiledLayers(parts, backend)
        self._cache_keyword = anatomy.cache_keyword(model)
        self._last_logits_only = {"logits_to_keep": 1} if anatomy.accepts(model, "logits_to_keep") else {}
        self._wants_recording = cuda_graphs and self._device.type == "cuda"
        self._batch = _Batch(self._samples, 0, 0)

    @property
    def report(self) -> Report:
        return Report() if self._layers is None else self._layers.report()

    @torch.inference_mode(False)
    def compile(self, longest: int, batches: bool) -> None:
        """Traces every graph that sequences of up to `longest` tokens need. Dynamo treats a size of 1 apart."""
        if self._layers is None:
            return
        config = self._model.config.get_text_config()
        window = getattr(config, "sliding_window", None) or getattr(config, "attention_chunk_size", None) or 0
        capacities = [_WARM_UP_CAPACITY]
        # Prefill gets a mask only once the cache is as long as the window.
        if _WARM_UP_CAPACITY < window <= round_up(longest, SLOT_ALIGNMENT):
            capacities.append(round_up(window + 1, SLOT_ALIGNMENT))
        varying = (_WARM_UP_ROWS, _WARM_UP_TOKENS, *capacities)
        for capacity in capacities:
            self._prefill([0] * _WARM_UP_TOKENS, BatchCache(self._samples, 1, capacity), varying)
        for rows in (1, _WARM_UP_ROWS) if batches else (1,):
            self._decode_step(_Batch(self._samples, rows, _WARM_UP_CAPACITY), varying)
        gc.collect()  # tracing leaves cycles that hold those caches

    @torch.inference_mode(False)
    def start(self, prompts: Sequence[Sequence[int]], capacity: int) -> Tensor:
        """Begins sequences that share `capacity` slots, and returns the logits after each prompt."""
        batch = self._reserve(len(prompts), capacity)
        longest = max(map(len, prompts))
        batch.cache.clear()
        batch.slot.fill_(longest - 1)
        batch.padding.copy_(torch.tensor([[longest - len(prompt)] for prompt in prompts]))
        batch.is_token.copy_(torch.arange(capacity, device=self._device) >= batch.padding)
        if len(prompts) == 1:
            return self._prefill(prompts[0], batch.cache)
        # Alone, a prompt needs no padding, and gives the numbers that it would outside a batch.
        alone, logits = BatchCache(self._samples, 1, capacity), []
        for row, prompt in enumerate(prompts):
            logits.append(self._prefill(prompt, alone).clone())
            batch.cache.take(alone, len(prompt), row, longest - len(prompt))
        return torch.cat(logits)

    @torch.inference_mode(False)
    def decode(self, tokens: Tensor) -> Tensor:
        """The logits after one more token for each sequence. They last until the next call."""
        batch = self._batch
        torch.clamp(tokens[:, None], min=0, out=batch.tokens)
        batch.slot += 1
        return batch.recording.replay() if batch.recording else self._decode_step(batch)

    def _reserve(self, rows: int, capacity: int) -> _Batch:
        if self._batch.is_token.shape != (rows, capacity):
            self._batch = _Batch(self._samples, 0, 0)  # frees the old one first
            batch = _Batch(self._samples, rows, capacity)
            if self._wants_recording:
                batch.recording = cuda_graph.record(lambda: self._decode_step(batch), self._device)
                self._wants_recording = batch.recording is not None
            self._batch = batch
        return self._batch

    def _prefill(self, prompt: Sequence[int], cache: BatchCache, varying: Sequence[int] = ()) -> Tensor:
        slots = torch.arange(len(prompt), device=self._device)
        cache.aim(slots, 0)
        is_token = slots.new_ones(1, cache.capacity, dtype=torch.bool)
        return self._forward(torch.tensor([prompt], device=self._device), slots[None], is_token, cache, varying)

    def _decode_step(self, batch: _Batch, varying: Sequence[int] = ()) -> Tensor:
        batch.cache.aim(batch.slot, batch.slot[0])
        return self._forward(batch.tokens, batch.slot - batch.padding, batch.is_token, batch.cache, varying)

    @torch.no_grad()
    def _forward(
        self, tokens: Tensor, positions: Tensor, is_token: Tensor, cache: BatchCache, varying: Sequence[int]
    ) -> Tensor:
        with self._layers.in_use(cache, varying) if self._layers else contextlib.nullcontext():
            output = self._model(
                input_ids=tokens,
                position_ids=positions,
                attention_mask=is_token,
                use_cache=True,
                **{self._cache_keyword: cache},
                **self._last_logits_only,
            )
        return output.logits[:, -1]
