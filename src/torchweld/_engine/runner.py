"""The model runner: owns a model and its KV cache on one device, and runs the steps that it is given."""

import contextlib
import functools
import gc
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from torchweld._compat import hf
from torchweld._compat.compiler import lookup_backend
from torchweld._compiler.backend import entry
from torchweld._compiler.report import Report
from torchweld._engine import memory
from torchweld._engine.forward import Forward
from torchweld._engine.limits import Limits, Options
from torchweld._engine.packed import PackedSteps, dummy_chunk
from torchweld._engine.padded import PaddedSteps
from torchweld._engine.sampler import Draw, Sampled, Sampler
from torchweld._engine.sampling import SamplingParams
from torchweld._engine.scheduler import Chunk
from torchweld._engine.staging import Staging
from torchweld._hf import architectures, decoder
from torchweld._hf.attention import interface, kv_codes, kv_rounding, probe
from torchweld._hf.cache import PackedLayerCache, PaddedLayerCache, PagedCache
from torchweld._hf.compiled_layers import Backend, CompiledLayers
from torchweld._hf.loading import kv_scales
from torchweld._hf.tensor_parallel.group import TensorParallelGroup

_GENERATION_FIELDS = {"max_new_tokens": "max_tokens"} | {
    name: name for name in ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
}


class Step(NamedTuple):
    chunks: Sequence[Chunk]
    draws: Sequence[Draw]  # for each row of logits
    pages: int  # that the pool has now


class Facts(NamedTuple):
    """What the engine needs to know of a runner, which may be in another process."""

    limits: Limits
    end_tokens: frozenset[int]
    default_sampling: dict[str, Any]
    report: Report


def _choose_backend(backend: Any, disabled: Iterable[str], device: torch.device) -> Backend | None:
    if backend is None:
        return None
    if backend != "torchweld":
        if disabled:
            raise ValueError("disable= names torchweld's fusions, so it needs backend='torchweld'")
        return lookup_backend(backend)
    if device.type == "cpu":  # a C++ build takes a minute, and the matmuls would be no faster for it
        return functools.partial(entry.for_cpu_engine, disabled=disabled)
    return functools.partial(entry.backend, options={"torchweld.disable": disabled})


def _set_up_attention(model: PreTrainedModel, disabled: frozenset[str], options: Options) -> probe.AttentionSupport:
    if "attention" in disabled:
        probe.keep_own(model, "attention is disabled")
    support = probe.support_of(model)
    holds_codes = support.windows and kv_codes.has_fp8(model.device)  # or else each step would widen the whole cache
    if options.kv_cache_dtype != "auto":
        if not holds_codes:
            lack = f"{model.device} has no FP8" if support.windows else support.remarks[0].reason
            raise ValueError(f"kv_cache_dtype={options.kv_cache_dtype!r} needs torchweld's FP8 attention, but {lack}")
        kv_scales.install_unit_scales(model)
    if support.windows:
        hf.set_attention(model, interface.WITH_MASKS)
    if holds_codes:
        kv_rounding.cache_codes(model)
    return support


class Runner:
    def __init__(
        self,
        model: PreTrainedModel,
        backend: Any,
        disabled: frozenset[str],
        options: Options,
        tp: TensorParallelGroup | None = None,
    ) -> None:
        """With a `tp`, `model` is this rank's part, and all ranks must make the same calls."""
        architectures.check_causal_lm(model)
        self.model, self.device, self.tp, self._options = model, model.device, tp, options
        backend = _choose_backend(backend, disabled, self.device)
        support = _set_up_attention(model, disabled, options)
        self._remarks = [] if support.windows else list(support.remarks)
        parts = decoder.inspect_decoder(model)
        self.layers = dict(zip(parts.names, parts.layers, strict=True))
        packs = bool(support.windows) and not parts.counts_slots
        if packs:
            hf.set_attention(model, interface.PAGED)
        self._windows = support.windows if packs else (None,) * len(parts.layers)
        self._slot_bytes = [sum(each[0, :, 0].nbytes for each in pair) for pair in parts.cache_samples]
        self.cache = PagedCache(PackedLayerCache if packs else PaddedLayerCache, parts.cache_samples, self._windows)
        self._limits = limits = memory.before_profiling(model, parts, self.cache, options, tp)
        self._compiled = None if backend is None else CompiledLayers(parts, backend, tp and tp.group)
        # Any thread may run a step, whatever stream it is on.
        self._stream = torch.cuda.Stream(self.device) if self.device.type == "cuda" else None
        if self._stream is not None:
            torch.cuda.synchronize(self.device)
        with self._running():
            self.cache.reserve(2)
            self._sampler = Sampler(limits.vocabulary, memory.most_rows(limits), self.device)
            records = options.cuda_graphs and self._stream is not None and (tp is None or tp.uses_nccl)
            self._staging, forward = Staging(self.device, records), Forward(model, self.cache, self._compiled)
            self._steps = (PackedSteps if packs else PaddedSteps)(forward, limits, self._sampler.table, self._staging)

    def trace(self) -> None:
        """Compiles every graph that any step will need."""
        with self._running():
            self._steps.trace()
        gc.collect()  # tracing leaves cycles that hold tensors

    def start(self) -> Facts:
        """Traces, and then sizes the KV cache by what the largest step leaves."""
        self.trace()
        with self._running():
            largest = self._steps.run_largest
            self._limits = memory.plan(self._limits, largest, self.cache, self._options, self.device, self.tp)
            self.cache.reserve(self._limits.first_pages + 1)
        config = self.model.generation_config
        ends = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
        stated = config.to_diff_dict()
        defaults = {ours: stated[name] for name, ours in _GENERATION_FIELDS.items() if stated.get(name) is not None}
        return Facts(self._limits, frozenset(ends) - {None}, defaults, self.report)

    def warm_up(self) -> None:
        """Records the CUDA graphs of common steps and builds their kernels, so that no request waits for that."""
        if self._stream is None:
            return
        with self._running():
            self._steps.record()
            logits = self._steps([dummy_chunk(1, len(self._limits.windows))])
            for params in (SamplingParams(temperature=0), SamplingParams(top_p=0.5)):
                for rows in (1, self._limits.sequences):
                    self._sampler(logits.repeat(rows, 1), [Draw(params)] * rows)()

    @property
    def report(self) -> Report:
        layers = Report() if self._compiled is None else self._compiled.report()
        return Report(layers.fused, self._remarks + layers.missed)

    def cache_bytes(self, length: int) -> int:
        """What a decode step must read of the cache, for a sequence of `length` tokens."""
        layers = zip(self._slot_bytes, self._windows, strict=True)
        return sum(size * min(length, window or length) for size, window in layers)

    def launch(self, step: Step) -> Callable[[], Sampled]:
        """Starts `step` on the device, and returns a function that waits for its tokens."""
        with self._running():
            logits = self._logits(step)
            if not step.draws:
                return lambda: Sampled([], {})
            # Each rank has seeds of its own.
            return self._sampler(logits, step.draws, None if self.tp is None else self.tp.broadcast)

    def logits(self, step: Step) -> Tensor:
        """Runs `step` to its end, and samples nothing."""
        with self._running():
            logits = self._logits(step).clone()
            self.synchronize()
        return logits

    def synchronize(self) -> None:
        if self._stream is not None:
            self._stream.synchronize()

    def drop_graphs(self) -> None:
        with self._running():
            self._staging.drop_graphs()

    def _logits(self, step: Step) -> Tensor:
        if step.pages >= self.cache.page_count:
            self._staging.drop_graphs()
            self.cache.reserve(step.pages + 1)
        return self._steps(step.chunks)

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        """Leaves the caller's modes: no later call could update an inference tensor, and autocast would retrace."""
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast(self.device.type, enabled=False),
            contextlib.nullcontext() if self._stream is None else torch.cuda.stream(self._stream),
            contextlib.nullcontext() if self.tp is None else self.tp.naming_lost_ranks(),
        ):
            yield
