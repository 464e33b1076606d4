"""Generates tokens for batches of prompts. `LLM` and the command line are faces of this."""

import functools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._dynamo import lookup_backend
from transformers import PreTrainedModel
from transformers.utils.logging import tqdm

from torchweld._backend import entry
from torchweld._models import anatomy, kv_rounding, limits, readback, turns
from torchweld._models.attention import interface, survey
from torchweld._models.layers import Backend
from torchweld._models.requests import Request
from torchweld._models.runner import Runner
from torchweld._models.sampling import NO_TOKEN, Sampler, SamplingParams
from torchweld._models.text import Codec
from torchweld._report import Report

_PADDING_DEVICES = ("cuda",)  # elsewhere no CUDA graph would make up for the padding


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
        if max_model_len is not None and (not isinstance(max_model_len, int) or max_model_len < 2):
            raise ValueError(f"max_model_len must be a whole number of 2 or more, but is {max_model_len!r}")
        self.codec = codec
        self._device, self._dtype = model.device, model.dtype
        self._vocabulary = model.get_input_embeddings().num_embeddings
        configured = model.generation_config.eos_token_id
        end_tokens = [codec.end_token, *(configured if isinstance(configured, list) else [configured])]
        self._end_tokens = {token for token in end_tokens if token is not None}
        verdict = survey.verdict_on(model)
        self._remarks = [] if verdict.windows else list(verdict.remarks)
        if verdict.windows:
            survey.use(model, interface.WITH_LENGTHS)
            kv_rounding.cache_codes(model)
        parts = anatomy.examine(model)
        self._limits = limits.measure(model, parts, bool(verdict.windows), max_model_len, gpu_memory_utilization)
        self._slot_bytes = [sum(each[0, :, 0].nbytes for each in pair) for pair in parts.cache_samples]
        self._windows = verdict.windows or (None,) * len(parts.layers)
        may_pad = self._device.type in _PADDING_DEVICES and self._limits.shared_length > 0
        self._runner = Runner(model, parts, verdict.windows, backend, cuda_graphs, may_pad)

    def compile(self, batches: bool = True) -> None:
        """Without `batches`, the graph for several rows waits until it is needed."""
        self._runner.compile(self._limits.length, batches)

    @property
    def device(self) -> torch.device:
        return self._device

    @property
    def report(self) -> Report:
        layers = self._runner.report
        return Report(layers.fused, self._remarks + layers.missed)

    def cache_bytes(self, length: int) -> int:
        """What a decode step must read of the cache, for a sequence of `length` tokens."""
        layers = zip(self._slot_bytes, self._windows, strict=True)
        return sum(size * min(length, window or length) for size, window in layers)

    def runs_together(self, prompts: Iterable[Sequence[int]], params: SamplingParams) -> bool:
        return len(list(turns.plan([self.request(prompt, params) for prompt in prompts], self._limits))) == 1

    def request(self, prompt: str | Sequence[int], params: SamplingParams, is_rendered_chat: bool = False) -> Request:
        """Raises unless the model can continue `prompt`."""
        if isinstance(prompt, str):
            tokens = self.codec.encode(prompt, add_special_tokens=not is_rendered_chat) if prompt else []
        else:
            try:
                tokens = list(map(operator.index, prompt))
            except TypeError:
                raise TypeError(f"a prompt is a string or a list of token ids, not {prompt!r:.80}") from None
        limit = self._limits.length
        if not tokens:
            raise ValueError(f"the prompt is empty; it needs 1 to {limit - 1} tokens")
        if len(tokens) >= limit:
            raise ValueError(f"the prompt is too long: {len(tokens)} tokens, but the limit is {limit} with the answer")
        for token in (min(tokens), max(tokens), *(params.stop_token_ids or ())):
            if not 0 <= token < self._vocabulary:
                raise ValueError(f"token id {token} is outside the model's vocabulary of {self._vocabulary}")
        if params.stop:
            self.codec.require("stop strings")
        return Request(tokens, params, limit - len(tokens), self._end_tokens, self.codec)

    def run(self, requests: Sequence[Request], show_progress: bool = False) -> Iterator[None]:
        """Finishes `requests`, and yields after each step. A new call ends the sequences of the last."""
        total = sum(request.most_tokens for request in requests)
        with tqdm(total=total, desc="Generating", unit="token", disable=not (show_progress and requests)) as bar:
            for turn in turns.plan(requests, self._limits):
                for tokens in readback.as_lists(self._steps(turn)):
                    pairs = zip(turn.requests, tokens, strict=True)
                    bar.update(sum(self._advance(*pair) for pair in pairs if pair[0].finish_reason is None))
                    yield
                    if all(request.finish_reason for request in turn.requests):
                        break

    def _steps(self, turn: turns.Turn) -> Iterator[Tensor]:
        sampler = Sampler([each.params for each in turn.requests], turn.steps, self._device)
        prompts, capacity = [each.prompt for each in turn.requests], self._limits.capacity(turn)
        chosen = [sampler(self._runner.start(prompts, capacity), 0)]
        yield chosen[-1]
        longest_prompt = turn.longest_prompt
        for step in range(1, turn.steps):
            if longest_prompt + step - 1 == self._limits.rope_switch:  # the cached keys are out of date
                (prompt,) = prompts
                logits = self._runner.start([prompt + torch.cat(chosen).clamp(min=0).tolist()], capacity)
            else:
                logits = self._runner.decode(chosen[-1])
            chosen.append(sampler(logits, step))
            yield chosen[-1]

    def _advance(self, request: Request, token: int) -> int:
        """Returns how many of the request's tokens this settles."""
        if token == NO_TOKEN:
            raise FloatingPointError(
                f"the model's logits are not finite: its weights are damaged, or {self._dtype} overflowed"
            )
        request.accept(token)
        return 1 if request.finish_reason is None else 1 + request.most_tokens - len(request.tokens)
