"""Generates tokens for batches of prompts. `LLM` and the command line are faces of this."""

import contextlib
import functools
import hashlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from torchweld._compat import hf
from torchweld._compat.compiler import lookup_backend
from torchweld._compiler.backend import entry
from torchweld._compiler.report import Report
from torchweld._engine import batching, limits, readback
from torchweld._engine.parallel.groups import runners
from torchweld._engine.requests import InputProcessor, Request, progress_bar
from torchweld._engine.runner import Runner
from torchweld._engine.sampling import NO_TOKEN, Sampler, SamplingParams
from torchweld._engine.text import Tokenizer
from torchweld._hf import architectures, decoder
from torchweld._hf.attention import interface, kv_codes, kv_rounding, probe
from torchweld._hf.compiled_layers import Backend, CompiledLayers
from torchweld._hf.tensor_parallel.group import TensorParallelGroup

_PADDING_DEVICES = ("cuda",)  # elsewhere no CUDA graph would make up for the padding


def _choose_backend(backend: Any, disabled: Iterable[str], device: torch.device) -> Backend | None:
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
        tokenizer: Tokenizer,
        backend: Any,
        disabled: frozenset[str],
        max_model_len: int | None = None,
        gpu_memory_utilization: float = 0.9,
        cuda_graphs: bool = True,
        tp: TensorParallelGroup | None = None,
    ) -> None:
        """With a `tp`, `model` is this rank's part, and all ranks must make the same calls."""
        if max_model_len is not None and (not isinstance(max_model_len, int) or max_model_len < 2):
            raise ValueError(f"max_model_len must be a whole number of 2 or more, but is {max_model_len!r}")
        architectures.check_causal_lm(model)
        self.device, self.dtype, self._tp = model.device, model.dtype, tp
        backend = _choose_backend(backend, disabled, self.device)
        if "attention" in disabled:
            probe.keep_own(model, "attention is disabled")
        support = probe.support_of(model)
        self._remarks = [] if support.windows else list(support.remarks)
        if support.windows:
            hf.set_attention(model, interface.WITH_LENGTHS)
            if kv_codes.has_fp8(self.device):  # elsewhere each step would widen the whole cache
                kv_rounding.cache_codes(model)
        parts = decoder.inspect_decoder(model)
        self.layers = dict(zip(parts.names, parts.layers, strict=True))
        self._limits = limits.measure(model, parts, bool(support.windows), max_model_len, gpu_memory_utilization, tp)
        configured = model.generation_config.eos_token_id
        ends = [tokenizer.end_token, *(configured if isinstance(configured, list) else [configured])]
        end_tokens = {token for token in ends if token is not None}
        self.processor = InputProcessor(
            tokenizer, model.get_input_embeddings().num_embeddings, end_tokens, self._limits.length
        )
        self._slot_bytes = [sum(each[0, :, 0].nbytes for each in pair) for pair in parts.cache_samples]
        self._windows = support.windows or (None,) * len(parts.layers)
        may_pad = self.device.type in _PADDING_DEVICES and self._limits.shared_length > 0
        layers = None if backend is None else CompiledLayers(parts, backend, tp and tp.group)
        records = cuda_graphs and (tp is None or tp.uses_nccl)
        self._runner = Runner(model, parts, support.windows, layers, records, may_pad)
        self._watching = contextlib.nullcontext if tp is None else tp.naming_lost_ranks
        if tp is not None:
            runners.add(self._runner)

    def compile(self, batches: bool = True) -> None:
        """Without `batches`, the graph for several rows waits until it is needed."""
        with self._watching():
            self._runner.compile(self._limits.length, batches)

    @property
    def report(self) -> Report:
        layers = self._runner.report
        return Report(layers.fused, self._remarks + layers.missed)

    def cache_bytes(self, length: int) -> int:
        """What a decode step must read of the cache, for a sequence of `length` tokens."""
        layers = zip(self._slot_bytes, self._windows, strict=True)
        return sum(size * min(length, window or length) for size, window in layers)

    def runs_together(self, prompts: Iterable[Sequence[int]], params: SamplingParams) -> bool:
        return (
            len(list(batching.plan([self.processor.request(prompt, params) for prompt in prompts], self._limits))) == 1
        )

    def run(self, requests: Sequence[Request], show_progress: bool = False) -> Iterator[list[Request]]:
        """Finishes `requests`, and yields those that each step advanced. A new call ends the sequences of the last."""
        with self._watching(), progress_bar(requests, show_progress and not (self._tp and self._tp.rank)) as bar:
            if self._tp is not None:
                _check_alike(requests, self._tp)
            for turn in batching.plan(requests, self._limits):
                for tokens in readback.as_lists(self._steps(turn), in_step=self._tp is not None):
                    pairs = [pair for pair in zip(turn.requests, tokens, strict=True) if not pair[0].finish_reason]
                    bar.update(sum(self._advance(*pair) for pair in pairs))
                    yield [request for request, _ in pairs]
                    if all(request.finish_reason for request in turn.requests):
                        break

    @property
    def longest_followed(self) -> int:
        """Past a switch of RoPE's frequencies, the cached keys would be out of date."""
        return min(self._limits.length, self._limits.rope_switch or self._limits.length)

    def follow(self, rows: Tensor, prompt_length: int) -> Iterator[Tensor]:
        """The logits for each token after the prompts, given the tokens of `rows` before it."""
        rows, capacity = rows.to(self.device), batching.round_up(rows.shape[1], batching.SLOT_ALIGNMENT)
        yield self._runner.start(rows[:, :prompt_length].tolist(), capacity).clone()
        for tokens in rows[:, prompt_length:-1].t():
            yield self._runner.decode(tokens).clone()

    def _steps(self, turn: batching.RequestBatch) -> Iterator[Tensor]:
        sampler = Sampler([each.params for each in turn.requests], turn.steps, self.device)
        prompts, capacity = [each.prompt for each in turn.requests], self._limits.capacity(turn)
        chosen = [self._agreed(sampler(self._runner.start(prompts, capacity), 0))]
        yield chosen[-1]
        longest_prompt = turn.longest_prompt
        for step in range(1, turn.steps):
            if longest_prompt + step - 1 == self._limits.rope_switch:  # the cached keys are out of date
                (prompt,) = prompts
                logits = self._runner.start([prompt + torch.cat(chosen).clamp(min=0).tolist()], capacity)
            else:
                logits = self._runner.decode(chosen[-1])
            chosen.append(self._agreed(sampler(logits, step)))
            yield chosen[-1]

    def _agreed(self, tokens: Tensor) -> Tensor:
        """Each rank has random numbers of its own."""
        return tokens if self._tp is None else self._tp.broadcast(tokens)

    def _advance(self, request: Request, token: int) -> int:
        """Returns how many of the request's tokens this settles."""
        if token == NO_TOKEN:
            raise FloatingPointError(
                f"the model's logits are not finite: its weights are damaged, or {self.dtype} overflowed"
            )
        return request.accept(token)


def _check_alike(requests: Sequence[Request], tp: TensorParallelGroup) -> None:
    """Or the ranks would add up the activations of different prompts."""
    # Only the first rank's sampling counts, but any rank's stops would end its own part.
    asked = [(each.prompt, each.most_tokens, each.stops) for each in requests]
    if len(set(tp.all_gather(hashlib.sha256(repr(asked).encode()).digest()))) > 1:
        raise ValueError("the tensor-parallel ranks must all be given the same prompts, max_tokens and stops")
