"""Runs a model's forward for one sequence: a prefill, then decode steps."""

import contextlib
from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import PreTrainedModel

from torchweld._models import anatomy, cuda_graph
from torchweld._models.cache import SequenceCache, bytes_per_token
from torchweld._models.layers import Backend, CompiledLayers
from torchweld._report import Report

_SMALLEST_CAPACITY = 256
# Sizes that models are unlikely to have elsewhere, so the axes that vary can be told by them.
_WARM_UP_TOKENS = 11
_WARM_UP_CAPACITY = 13 * 16


class Runner:
    def __init__(self, model: PreTrainedModel, backend: Backend | None, cuda_graphs: bool) -> None:
        self._model = model
        self._device = model.device
        self._anatomy = anatomy.examine(model)
        self._layers = None if backend is None else CompiledLayers(self._anatomy, backend)
        self._cache_keyword = anatomy.cache_keyword(model)
        self._last_logits_only = {"logits_to_keep": 1} if anatomy.accepts(model, "logits_to_keep") else {}
        self._wants_recording = cuda_graphs and self._device.type == "cuda"
        self._recording: cuda_graph.Recording | None = None
        # The decode step reads its inputs from these, so that it can be replayed.
        self._token = torch.zeros(1, dtype=torch.long, device=self._device)
        self._position = torch.zeros_like(self._token)
        self._cache = SequenceCache(self._anatomy.cache_samples, _WARM_UP_CAPACITY)
        if self._layers is not None:
            self._compile()

    @property
    def report(self) -> Report:
        return Report() if self._layers is None else self._layers.report()

    @property
    def cache_bytes_per_token(self) -> int:
        return bytes_per_token(self._anatomy.cache_samples)

    def prefill(self, prompt: Sequence[int], length: int, most_slots: int) -> Tensor:
        """Starts a sequence that may grow to `length` tokens, and returns the logits after `prompt`."""
        self._reserve(length, most_slots)
        self._cache.clear()
        self._position.fill_(len(prompt) - 1)
        tokens = torch.tensor(prompt, device=self._device)
        return self._forward(tokens, torch.arange(len(prompt), device=self._device), start=0)

    def decode(self, token: int) -> Tensor:
        """The logits after one more token. They last until the next call."""
        self._token.fill_(token)
        self._position += 1
        return self._recording.replay() if self._recording else self._decode_step()

    def _compile(self) -> None:
        varying = (_WARM_UP_TOKENS, _WARM_UP_CAPACITY)
        for count in (_WARM_UP_TOKENS, 1):
            slots = torch.arange(count, device=self._device)
            self._forward(torch.zeros_like(slots), slots, 0, varying)

    def _reserve(self, length: int, most_slots: int) -> None:
        """Attention reads the whole cache, so its capacity follows the request, in powers of two."""
        capacity = max(_SMALLEST_CAPACITY, min(1 << (length - 1).bit_length(), most_slots))
        if capacity == self._cache.capacity:
            return
        self._recording = None
        self._cache = SequenceCache(self._anatomy.cache_samples, 0)  # frees the old one first
        self._cache = SequenceCache(self._anatomy.cache_samples, capacity)
        if self._wants_recording:
            self._position.zero_()
            self._recording = cuda_graph.record(self._decode_step, self._device)
            self._wants_recording = self._recording is not None

    def _decode_step(self) -> Tensor:
        return self._forward(self._token, self._position, start=self._position[0])

    @torch.no_grad()
    def _forward(self, tokens: Tensor, slots: Tensor, start: Tensor | int, varying_sizes: Sequence[int] = ()) -> Tensor:
        self._cache.aim(slots, start)
        with self._layers.in_use(self._cache, varying_sizes) if self._layers else contextlib.nullcontext():
            output = self._model(
                input_ids=tokens[None],
                position_ids=slots[None],
                use_cache=True,
                **{self._cache_keyword: self._cache},
                **self._last_logits_only,
            )
        return output.logits[0, -1]
