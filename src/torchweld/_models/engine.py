"""Generates tokens for one prompt at a time. `LLM` and the command line are faces of this."""

import functools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch._dynamo import lookup_backend
from transformers import PreTrainedModel

from torchweld._backend import entry
from torchweld._models.layers import Backend
from torchweld._models.runner import Runner
from torchweld._models.sampling import SamplingParams, sample
from torchweld._models.text import Codec
from torchweld._report import Report

_SLOT_ALIGNMENT = 16  # attention kernels compile anew for a cache that is not a multiple of this


def choose_backend(backend: Any, disabled: Iterable[str], device: torch.device) -> Backend | None:
    if backend is None:
        return None
    if backend != "torchweld":
        if disabled:
            raise ValueError("disable= names torchweld's fusions, so it needs backend='torchweld'")
        return lookup_backend(backend)
    if device.type == "cpu":  # a C++ build takes a minute, and the matmuls would be no faster for it
        return functools.partial(entry.uncompiled, disabled=disabled)
    return functools.partial(entry.backend, options={"torchweld.disable": disabled})


class Engine:
    def __init__(
        self,
        model: PreTrainedModel,
        codec: Codec,
        backend: Backend | None,
        max_model_len: int | None = None,
        gpu_memory_utilization: float = 0.9,
        cuda_graphs: bool = True,
    ) -> None:
        self.codec = codec
        self._vocabulary = model.get_input_embeddings().num_embeddings
        configured = model.generation_config.eos_token_id
        self._end_tokens = {codec.end_token, *(configured if isinstance(configured, list) else [configured])}
        context = getattr(model.config.get_text_config(), "max_position_embeddings", None)
        if max_model_len and context and max_model_len > context:
            raise ValueError(f"max_model_len={max_model_len} is more than the model's {context} positions")
        if not (longest := max_model_len or context):
            raise ValueError("the model's config gives no max_position_embeddings, so pass max_model_len")
        self._runner = Runner(model, backend, cuda_graphs)
        self._max_length: int = longest
        if model.device.type == "cuda":
            fitting = self._tokens_that_fit(model.device, gpu_memory_utilization)
            if fitting < (max_model_len or _SLOT_ALIGNMENT):
                raise ValueError(
                    f"gpu_memory_utilization={gpu_memory_utilization} leaves room for a cache of only "
                    f"{max(fitting, 0)} tokens; raise it, or lower max_model_len"
                )
            self._max_length = min(longest, fitting)

    def _tokens_that_fit(self, device: torch.device, utilization: float) -> int:
        free, total = torch.cuda.mem_get_info(device)
        allocated = torch.cuda.memory_allocated(device)
        available = min(utilization * total, free + torch.cuda.memory_reserved(device)) - allocated
        return int(available) // self._runner.cache_bytes_per_token

    @property
    def report(self) -> Report:
        return self._runner.report

    def tokenize(self, prompt: str | Sequence[int], as_chat: bool = False) -> list[int]:
        """The tokens of a prompt that the model can continue."""
        if isinstance(prompt, str):
            tokens = self.codec.encode(prompt, as_chat) if prompt else []
        else:
            try:
                tokens = [operator.index(token) for token in prompt]
            except TypeError:
                raise TypeError(f"a prompt is a string or a list of token ids, not {prompt!r:.80}") from None
        if not tokens:
            raise ValueError("the prompt is empty")
        if len(tokens) >= self._max_length:
            raise ValueError(
                f"the prompt has {len(tokens)} tokens, but the limit is {self._max_length} with the answer"
            )
        if unknown := [token for token in tokens if not 0 <= token < self._vocabulary]:
            raise ValueError(f"token id {unknown[0]} is outside the model's vocabulary of {self._vocabulary}")
        return tokens

    def generate(self, prompt: list[int], params: SamplingParams) -> Iterator[int]:
        """Yields tokens up to and including an end token. A new call ends the sequence of the last."""
        count = min(params.max_tokens, self._max_length - len(prompt))
        most_slots = self._max_length + -self._max_length % _SLOT_ALIGNMENT
        token = sample(self._runner.prefill(prompt, len(prompt) + count, most_slots), params)
        yield token
        for _ in range(count - 1):
            if token in self._end_tokens:
                return
            token = sample(self._runner.decode(token), params)
            yield token
