"""A runner on a live model's twin, and how an engine keeps up with that model."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.nn import Module
from transformers import PreTrainedModel

from torchweld._checkpoint import files
from torchweld._checkpoint.files import Source
from torchweld._compat import live
from torchweld._engine.engine import Engine
from torchweld._engine.limits import Options
from torchweld._engine.runner import Runner
from torchweld._hf import architectures, gated_delta
from torchweld._hf.compiled_layers import Backend
from torchweld._hf.decoder import Decoder
from torchweld._hf.live import adapters, twin
from torchweld._hf.live.twin import Twin, Unsupported
from torchweld._hf.live.weights import Weights
from torchweld._hf.slots import PackedSlotCache, SlotCache


class LiveRunner(Runner):
    def __init__(self, model: PreTrainedModel, backend: Any, disabled: frozenset[str], options: Options) -> None:
        architectures.check_causal_lm(model)
        self.twin = Twin(model)
        self.successor = functools.partial(LiveRunner, model, backend, disabled, options)
        self._caches_prefixes = options.enable_prefix_caching is not False
        self._versions, self._checksums = self.twin.versions(), list[int]()
        super().__init__(self.twin.model, backend, disabled, options)
        self._must_retrace = False

    def follow(self) -> bool:
        """Catches up with tensors that have moved, and adapters that were switched. True if there were any."""
        self._must_retrace |= self.twin.follow()  # it stays set if tracing fails
        self.wait_for_caller()
        if not self._must_retrace:
            return False
        if isinstance(self.cache, PackedSlotCache):
            self._repeat_trial()
        self.retrace()
        self.note_new_weights()
        self._must_retrace = False
        return True

    def has_new_values(self, is_new_call: bool) -> bool:
        """Before a new call, it reads every weight, since a cached prefix could otherwise outlive them."""
        before = self._versions, self._checksums
        self._versions = self.twin.versions()
        if is_new_call and self._caches_prefixes:
            self._checksums = self.twin.checksums()
        return before != (self._versions, self._checksums)

    def _set_up_slot_steps(self, parts: Decoder, modules: list[Module], backend: Backend | None) -> None:
        super()._set_up_slot_steps(parts, modules, backend)
        self._slot_set_up, self._tried = (parts, modules, backend), gated_delta.attributes(modules)

    def _repeat_trial(self) -> None:
        """Layers that the op no longer fits go back to their own code. The limits stay, so open streams can go on."""
        parts, modules, backend = self._slot_set_up
        now = gated_delta.attributes(modules)
        if all(map(twin.has_same_entries, now, self._tried)):
            return
        if gated_delta.modules(parts):
            self._tried = now
            return
        self.sleep()
        self.cache = SlotCache(parts, self.device)
        self._set_up_slot_steps(parts, [], backend)

    def _dequantize_latents(self) -> None:
        """A copy could go stale, since not every write to a live model can be seen."""

    def _weights(self) -> Weights:
        return Weights(self.twin.source)

    def _own_tensors(self) -> list[Tensor]:
        return []


def source_of(model: Any, caller: str) -> PreTrainedModel:
    """The transformers model that `model` is, or that PEFT has wrapped in it."""
    if not isinstance(inner := adapters.unwrapped(model), PreTrainedModel):
        raise TypeError(f"{caller} takes a transformers model or a PEFT model, but got a {type(model).__name__}")
    return inner


def runner_for(model: Any, backend: Any, disabled: frozenset[str], options: Options) -> LiveRunner:
    source = source_of(model, "LLM")
    with _naming(source):
        if problem := adapters.problem_with(model):
            raise Unsupported(problem)
        return LiveRunner(source, backend, disabled, options)


def tokenizer_of(model: Any, trust_remote_code: bool) -> Source | None:
    """The one beside the files that `model` came from, if they are still there."""
    source = source_of(model, "LLM")
    with contextlib.suppress(OSError):
        if source.name_or_path:
            return files.resolve_tokenizer(source.name_or_path, trust_remote_code, live.commit_of(source.config))
    return None


def catch_up(engine: Engine, is_new_call: bool = False) -> None:
    """Has the steps from now on see the model as it is. It does nothing for a model that the engine loaded."""
    if not isinstance(engine.executor, LiveRunner):
        return
    with engine.paused(), _naming(engine.executor.twin.source):
        engine.check_awake()
        runner: Any = engine.executor
        twin.check(runner.twin.source)
        if runner.twin.is_outdated():
            engine.check_idle("the model's layers, dtype, device or config cannot change")
            engine.recompute()
            runner.sleep()
            try:
                engine.start(runner := runner.successor())
            except BaseException:
                engine.executor.wake_up()  # the owner may undo the change
                raise
            runner.warm_up()
        has_moved = runner.follow()
        if runner.has_new_values(is_new_call) or has_moved:
            engine.recompute()
            runner.note_new_weights()
        if has_moved:
            engine.report = runner.report  # its layers may be on another path


@contextlib.contextmanager
def _naming(model: PreTrainedModel) -> Iterator[None]:
    try:
        yield
    except Unsupported as error:
        message = f"LLM cannot run this {type(model).__name__}: {error}. Use the model's own generate()"
        raise ValueError(message) from None
