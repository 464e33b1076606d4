"""The model runner: owns a model and its KV cache on one device, and runs the steps that it is given."""

import contextlib
import functools
import gc
import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from transformers import PreTrainedModel

from torchweld._checkpoint import skipped_inputs
from torchweld._compat import hf
from torchweld._compat.compiler import lookup_backend
from torchweld._compiler.backend import entry
from torchweld._compiler.report import Remark, Report
from torchweld._engine import invariance, memory
from torchweld._engine.forward import Forward
from torchweld._engine.gated_delta import GatedDeltaSteps
from torchweld._engine.general import GeneralSteps, OwnCaches
from torchweld._engine.invariant_steps import InvariantSteps, TokenSteps
from torchweld._engine.limits import Limits, Options
from torchweld._engine.offload import Offload
from torchweld._engine.packed import PackedSteps, dummy_chunk
from torchweld._engine.padded import PaddedSteps
from torchweld._engine.recurrent import RecurrentSteps
from torchweld._engine.sampler import Draw, Sampled, Sampler
from torchweld._engine.scheduler import Chunk
from torchweld._engine.staging import Staging
from torchweld._hf import architectures, decoder, gated_delta
from torchweld._hf.attention import interface, kv_codes, kv_rounding, latent, probe
from torchweld._hf.cache import PackedLayerCache, PaddedLayerCache, PagedCache
from torchweld._hf.compiled_ends import CompiledEnds
from torchweld._hf.compiled_layers import Backend, CompiledLayers
from torchweld._hf.experts import stacked, unquantized
from torchweld._hf.live.weights import Spec, Weights
from torchweld._hf.loading import kv_scales
from torchweld._hf.slots import PackedSlotCache, SlotCache
from torchweld._hf.tensor_parallel.group import TensorParallelGroup
from torchweld._ir.gpus import Needs
from torchweld._ops.family import gpu_for

_GENERATION_FIELDS = {"max_new_tokens": "max_tokens"} | {
    name: name for name in ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
}

_log = logging.getLogger("torchweld")


class Step(NamedTuple):
    chunks: Sequence[Chunk]
    draws: Sequence[Draw]  # for each row of logits
    pages: int  # that the pool has now
    running: Collection[int] | None = None  # the first page of each sequence that goes on, if they have own caches


class Facts(NamedTuple):
    """What the engine needs to know of a runner, which may be in another process."""

    limits: Limits
    end_tokens: frozenset[int]
    default_sampling: dict[str, Any]
    report: Report


def choose_backend(backend: Any, disabled: Iterable[str], device: torch.device) -> Backend | None:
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
    else:
        probe.absorb_latents(model)
    support = probe.support_of(model)
    holds_codes = support.windows and kv_codes.has_fp8(model.device)  # or else each step would widen the whole cache
    if options.kv_cache_dtype != "auto":
        if not holds_codes:
            lack = f"{model.device} has no FP8" if support.windows else support.remarks[0].reason
            lack = "the model has recurrent state" if decoder.has_recurrent_state(model) else lack
            raise ValueError(f"kv_cache_dtype={options.kv_cache_dtype!r} needs torchweld's FP8 attention, but {lack}")
        kv_scales.install_unit_scales(model, len(support.windows))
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
        self._replaces_matmuls = backend == "torchweld" and "matmul" not in disabled
        # Another backend may look at the numbers, and ranks do when they try their all-reduce.
        may_run_dry = backend == "torchweld" and tp is None and self.device.type == "cuda"
        self._may_run_dry = may_run_dry and gpu_for(self.device, Needs.KERNELS) is not None
        self._fixes_sums = options.batch_invariant and invariance.has_kernels(self.device)
        choose = invariance.choose_backend if self._fixes_sums else choose_backend
        backend = choose(backend, disabled, self.device)
        self._ends: CompiledEnds | None = None
        self._offload, self._dequantized = Offload(), list[Tensor]()
        self._compiled: CompiledLayers | None = None
        # Any thread may run a step, whatever stream it is on.
        self._stream = torch.cuda.Stream(self.device) if self.device.type == "cuda" else None
        support = _set_up_attention(model, disabled, options)
        try:
            parts = decoder.inspect_decoder(model, for_steps=tp is None)
            if options.batch_invariant:
                invariance.check_model(model, parts, support)
            if not parts.states:
                self._set_up_pages(parts, support, backend)
            elif "attention" in disabled:
                raise decoder.NotPlain("it has recurrent state, and attention is disabled")
            else:
                self._set_up_slots(parts, backend)
        except decoder.NotPlain as reason:
            self._set_up_own_caches(str(reason))

    def _set_up_pages(self, parts: decoder.Decoder, support: probe.AttentionSupport, backend: Backend | None) -> None:
        model, options, tp = self.model, self._options, self.tp
        self._remarks = [] if support.windows else list(support.remarks)
        packs = bool(support.windows) and not parts.counts_slots
        if packs:
            hf.set_attention(model, interface.PAGED)
        self._windows = support.windows if packs else (None,) * len(parts.cache_samples)
        self.cache: Any = PagedCache(
            PackedLayerCache if packs else PaddedLayerCache, parts.cache_samples, self._windows
        )
        self.limits = memory.before_profiling(model, parts, self.cache, options, tp)
        if options.batch_invariant:
            invariance.check_limits(model, self.limits)
            self._ends = CompiledEnds(model, parts.layers, backend) if self._fixes_sums and backend else None
            self._set_up_steps(InvariantSteps if self._fixes_sums else TokenSteps, parts, backend)
        else:
            self._set_up_steps(PackedSteps if packs else PaddedSteps, parts, backend)

    def _set_up_slots(self, parts: decoder.Decoder, backend: Backend | None) -> None:
        model, modules = self.model, gated_delta.modules(parts)
        cache = (PackedSlotCache if modules else SlotCache)(parts, self.device)
        if parts.cache_samples and (lack := probe.lack_beside(model, parts.states)):
            raise decoder.NotPlain(lack)
        self.cache, self.limits = cache, memory.for_slots(model, parts, cache, self._options)
        if self.limits.shared_length < self.limits.length:
            raise decoder.NotPlain("it has recurrent state, and its numbers would depend on its batch")
        self._set_up_slot_steps(parts, modules, backend)

    def _set_up_slot_steps(self, parts: decoder.Decoder, modules: list[Module], backend: Backend | None) -> None:
        """`modules` are those that the Gated DeltaNet op runs."""
        model = self.model
        message = f"{type(model).__name__} has recurrent state, so its prompts run one at a time, and are not compiled"
        self._remarks = [
            Remark("attention", parts.names[index], probe.source_of(parts.layers[index]), message)
            for index in ([] if modules else parts.states)
        ]
        self._windows = (None,) * len(parts.cache_samples)
        hf.set_attention(model, interface.PAGED)
        kind = functools.partial(GatedDeltaSteps, modules) if modules else functools.partial(RecurrentSteps, model)
        self._set_up_steps(kind, parts, backend)

    def _set_up_steps(self, kind: Callable[..., Any], parts: decoder.Decoder, backend: Backend | None) -> None:
        """For a cache with pages, whose limits are known."""
        model, tp = self.model, self.tp
        self._remarks += unquantized.remarks(model) if self._replaces_matmuls else []
        self.layers = dict(zip(parts.names, parts.layers, strict=True))
        self._slot_bytes = [sum(each[0, :, 0].nbytes for each in pair) for pair in parts.cache_samples]
        self._compiled = None if backend is None else CompiledLayers(parts, backend, tp and tp.group)
        with self._setting_up(self._options.cuda_graphs and self._stream is not None and (tp is None or tp.uses_nccl)):
            self._dequantize_latents()
            self.cache.reserve(2)
            forward = Forward(model, self.cache, self._compiled, self._replaces_matmuls, self._ends)
            self._steps = kind(forward, self.limits, self._sampler.table, self._staging)

    def _set_up_own_caches(self, reason: str) -> None:
        model, kind = self.model, type(self.model).__name__
        if self._options.batch_invariant:
            invariance.refuse(model, f"it takes the general path, since {reason}")
        if self.tp is not None or self._options.kv_cache_dtype != "auto":
            asked = "kv_cache_dtype" if self.tp is None else "tensor_parallel_size"
            raise ValueError(f"{asked} needs torchweld's cache, which {kind} cannot use: {reason}")
        self.layers = {name: model.get_submodule(name) for name in decoder.layer_names(model)}
        message = f"{kind} takes the general path, where nothing is compiled: {reason}"
        self._remarks = [
            Remark("attention", name, probe.source_of(each), message) for name, each in self.layers.items()
        ]
        self._windows, self._slot_bytes = (), []
        self.cache, self.limits = OwnCaches(), memory.for_own_caches(model, self._options, reason)
        with self._setting_up(records=False):
            self._steps = GeneralSteps(model, self.cache, self.limits.length, self._sampler.table)

    @contextlib.contextmanager
    def _setting_up(self, records: bool) -> Iterator[None]:
        if self._stream is not None:
            torch.cuda.synchronize(self.device)
        with self._running():
            rows = memory.most_rows(self.limits)
            self._sampler = Sampler(self.limits.vocabulary, rows, self.device, self._options.batch_invariant)
            self._staging = Staging(self.device, records)
            yield

    def trace(self) -> None:
        """Compiles every graph that any step will need."""
        try:
            with self._running():
                self._steps.trace()
        except Exception as error:
            if not isinstance(self.cache, SlotCache) or isinstance(error, torch.OutOfMemoryError):
                raise
            self._give_up_slots(f"its decode step does not run on slots ({error!r:.200})")
        self._check_graphs()
        gc.collect()  # tracing leaves cycles that hold tensors

    def _give_up_slots(self, reason: str) -> None:
        self._compiled = None
        hf.set_attention(self.model, probe.support_of(self.model).own)
        self._set_up_own_caches(reason)
        _log.warning(self._remarks[0].reason)

    def retrace(self) -> None:
        """For when the model's tensors are elsewhere. It compiles only if a graph does not fit them."""
        with self._running():
            if self._staging.graphs:
                self._staging.graphs.forget()
            self._steps.trace()
        self._check_graphs()

    def _check_graphs(self) -> None:
        if self._ends and self._compiled:
            invariance.check_graphs(self.model, self._compiled.report().missed + self._ends.missed)

    def start(self) -> Facts:
        """Traces, and then sizes the KV cache by what the largest step leaves."""
        with self._dry_run():
            self.trace()
            with self._running():
                if not isinstance(self.cache, OwnCaches):
                    largest = self._steps.run_largest
                    self.limits = memory.plan(self.limits, largest, self.cache, self._options, self.device, self.tp)
        if self._may_run_dry and isinstance(self.cache, SlotCache):
            self.trace()  # a kernel that does not build raises only now, which sends the model to the general path
        with self._running():
            if isinstance(self.cache, SlotCache) and not self.limits.pages:
                self._give_up_slots("its pages cannot hold max_model_len tokens; lower that, or give it more memory")
            if isinstance(self.cache, OwnCaches):
                self._steps.try_out()
            self.cache.reserve(self.limits.first_pages + 1)
            if self._fixes_sums:
                invariance.check_bits(self.model, self._steps, self.limits, self._reserve)
        config = self.model.generation_config
        ends = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
        stated = config.to_diff_dict()
        defaults = {ours: stated[name] for name, ours in _GENERATION_FIELDS.items() if stated.get(name) is not None}
        return Facts(self.limits, frozenset(ends) - {None}, defaults, self.report)

    def record(self, also: Callable[[], None] = lambda: None) -> None:
        """The first run of each common step finds its kernels, and the second is recorded."""
        for manner in (self._dry_run, contextlib.nullcontext):
            with manner(), self._running():
                self._steps.run_common()
                also()

    def warm_up(self) -> None:
        """Records the CUDA graphs of common steps and builds their kernels, so that no request waits for that."""
        if self._stream is None:
            return
        with self._running():
            logits = self._steps([dummy_chunk(1, len(self.limits.windows))]).clone()
        self.record(functools.partial(self._sampler.warm_up, logits, self.limits.sequences))

    @property
    def report(self) -> Report:
        layers = Report() if self._compiled is None else self._compiled.report()
        return Report(
            layers.fused,
            self._remarks + layers.missed + skipped_inputs.remarks(self.model) + stacked.remarks(self.model),
            layers.expected,
        )

    @property
    def why_own_caches(self) -> str:
        """For a runner whose sequences share no cache."""
        has_slots = isinstance(self.cache, SlotCache)
        return f"{type(self.model).__name__} has recurrent state" if has_slots else self._remarks[0].reason

    def cache_bytes(self, length: int) -> int:
        """What a decode step must move of the cache, for a sequence of `length` tokens."""
        layers = zip(self._slot_bytes, self._windows, strict=True)
        state = self.cache.step_bytes if isinstance(self.cache, SlotCache) else 0
        return state + sum(size * min(length, window or length) for size, window in layers)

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

    def logits_for_caller(self, step: Step, pending: Tensor | None) -> Tensor:
        """Starts `step` in order with the caller's stream. Its pending ids stand for the tokens in `pending`."""
        self.wait_for_caller()
        with self._running():
            if pending is not None:
                self._sampler.table[self.limits.vocabulary :][: len(pending)] = pending
            logits = self._logits(step)
        if self._stream is not None:
            torch.cuda.current_stream(self.device).wait_stream(self._stream)
        return logits

    def reserve(self, pages: int) -> None:
        """Grows the cache to `pages`, if it has fewer."""
        self.wait_for_caller()  # it may have yet to copy logits whose memory the new pages will take
        with self._running():
            self._reserve(pages)

    def weight_specs(self) -> dict[str, Spec]:
        return self._weights().specs()

    def write_weights(self, update: dict[str, Tensor]) -> None:
        """`update` has passed `weights.checked`."""
        self.synchronize()  # a step may still read the old ones
        try:
            for name, value in (own := self._weights()).detach_from(update).items():
                with self._offload.visiting(own.tensors(name)):
                    own.write(name, value)
        finally:
            self.note_new_weights()

    def note_new_weights(self) -> None:
        self.wait_for_caller()
        with self._running():
            self.cache.clear_null_page()  # the old ones may have left a NaN there
            if self.cache.page_count:  # or else it sleeps
                self._dequantize_latents()

    def sleep(self) -> None:
        """Frees the cache and the CUDA graphs, and moves the weights that are the runner's own to the host."""
        self.synchronize()
        self.drop_graphs()
        self.cache.release()
        if self.device.type == "cuda":
            self._offload.move_out(self._own_tensors())
            gc.collect()
            torch.cuda.empty_cache()

    def wake_up(self) -> None:
        self._offload.move_back()
        self.reserve(self.limits.first_pages)
        self.note_new_weights()  # any that came while it slept

    def _dequantize_latents(self) -> None:
        self._dequantized = latent.dequantize(self.model)

    def _weights(self) -> Weights:
        return Weights(self.model, self.tp)

    def _own_tensors(self) -> list[Tensor]:
        tensors = (*self.model.parameters(), *self.model.buffers(), *self._dequantized)
        return [each for each in tensors if each.device == self.device]

    def wait_for_caller(self) -> None:
        if self._stream is not None:
            self._stream.wait_stream(torch.cuda.current_stream(self.device))

    def synchronize(self) -> None:
        if self._stream is not None:
            self._stream.synchronize()

    def drop_graphs(self) -> None:
        with self._running():
            self._staging.drop_graphs()

    def _logits(self, step: Step) -> Tensor:
        self._reserve(step.pages)
        logits = self._steps(step.chunks)
        if step.running is not None:
            self.cache.keep_only(step.running)
        return logits

    def _reserve(self, pages: int) -> None:
        if pages >= self.cache.page_count:
            self._staging.drop_graphs()
            self.cache.reserve(pages + 1)

    @contextlib.contextmanager
    def _dry_run(self) -> Iterator[None]:
        """For steps whose results nobody reads. Their kernels are then built side by side."""
        if not self._may_run_dry:
            yield
            return
        from torchweld._kernels.common import builds  # a CPU needs no Triton

        with builds.dry_run(self.device):
            yield
        with self._running():
            self.cache.clear_null_page()  # a skipped kernel's output may be NaN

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
