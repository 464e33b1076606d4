"""Runs a model's forward for a batch: a prefill for each prompt, then decode steps for all."""

import contextlib
import functools
import gc
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from transformers import PreTrainedModel

from torchweld._compat import hf
from torchweld._compiler.report import Report
from torchweld._engine import cuda_graph
from torchweld._engine.batches import Batch, PaddedBatch, Prompts, RaggedBatch, Step
from torchweld._engine.batching import SLOT_ALIGNMENT, round_up
from torchweld._engine.prefill import RoundedPrefill
from torchweld._hf import decoder
from torchweld._hf.compiled_layers import CompiledLayers

# Sizes that models are unlikely to have elsewhere, so the axes that vary can be told by them.
_WARM_UP_ROWS = 7
_WARM_UP_TOKENS = 11
_WARM_UP_CAPACITY = 13 * SLOT_ALIGNMENT


class Runner:
    """It leaves inference mode, whose tensors could not be updated by a later call outside it."""

    def __init__(
        self,
        model: PreTrainedModel,
        parts: decoder.Decoder,
        windows: Sequence[int | None],
        layers: CompiledLayers | None,
        cuda_graphs: bool,
        may_pad: bool,
    ) -> None:
        """`windows` has one entry for each layer, or none if the model keeps its own attention.

        `may_pad` says that more tokens after a prompt would not change its numbers.
        """
        self._model = model
        self._device = model.device
        samples = parts.cache_samples
        self._new_batch: Callable[[int, int], Batch] = (
            functools.partial(RaggedBatch, samples, windows=windows)
            if windows
            else functools.partial(PaddedBatch, samples)
        )
        self._has_masks = not windows
        self._layers = layers
        self._cache_keyword = hf.cache_keyword(model)
        self._chooses_logits = decoder.accepts(model, "logits_to_keep")
        self._rounded_prefill = RoundedPrefill() if may_pad and decoder.takes_logit_indices(model) else None
        self._wants_recording = cuda_graphs and self._device.type == "cuda"
        self._batch: Batch = self._new_batch(0, 0)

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
        if self._has_masks and _WARM_UP_CAPACITY < window <= round_up(longest, SLOT_ALIGNMENT):
            capacities.append(round_up(window + 1, SLOT_ALIGNMENT))
        forward = functools.partial(self._forward, varying=(_WARM_UP_ROWS, _WARM_UP_TOKENS, *capacities))
        for capacity in capacities:
            self._new_batch(1, capacity).start([[0] * _WARM_UP_TOKENS], forward)
        for rows in (1, _WARM_UP_ROWS) if batches else (1,):
            forward(self._new_batch(rows, _WARM_UP_CAPACITY).step())
        gc.collect()  # tracing leaves cycles that hold those caches

    @torch.inference_mode(False)
    def start(self, prompts: Prompts, capacity: int) -> Tensor:
        """Begins sequences of up to `capacity` tokens, and returns the logits after each prompt."""
        batch = self._reserve(len(prompts), capacity)
        if self._rounded_prefill is None or not isinstance(batch, RaggedBatch):
            return batch.start(prompts, self._forward)
        return batch.start_by(prompts, functools.partial(self._rounded_prefill, self._forward, self._wants_recording))

    @torch.inference_mode(False)
    def decode(self, tokens: Tensor) -> Tensor:
        """The logits after one more token for each sequence. They last until the next call."""
        batch = self._batch
        torch.clamp(tokens[:, None], min=0, out=batch.tokens)
        batch.advance()
        return batch.recording.replay() if batch.recording else self._forward(batch.step())

    def drop_recordings(self) -> None:
        self._batch.recording = None
        self._rounded_prefill = self._rounded_prefill and RoundedPrefill()

    def _reserve(self, rows: int, capacity: int) -> Batch:
        if self._batch.is_token.shape != (rows, capacity):
            self._batch = self._new_batch(0, 0)  # frees the old one first
            batch = self._new_batch(rows, capacity)
            if self._wants_recording:
                batch.recording = cuda_graph.record(lambda: self._forward(batch.step()), self._device)
                self._wants_recording = batch.recording is not None
            self._batch = batch
        return self._batch

    @torch.no_grad()
    def _forward(self, step: Step, varying: Sequence[int] = ()) -> Tensor:
        kept = {"logits_to_keep": 1 if step.last is None else step.last} if self._chooses_logits else {}
        with self._layers.in_use(step.cache, varying) if self._layers else contextlib.nullcontext():
            output = self._model(
                input_ids=step.tokens,
                position_ids=step.positions,
                attention_mask=step.is_token,
                use_cache=True,
                **{self._cache_keyword: step.cache},
                **kept,
            )
        return output.logits[:, -1]
