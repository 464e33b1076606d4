"""What an optimized model holds: its compiled paths, and the choice between them and transformers' own."""

import contextlib
import inspect
import logging
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel

from torchweld._compat import generation, live
from torchweld._engine.limits import Options
from torchweld._engine.live import forward, generate
from torchweld._engine.live.forward import LayeredForward, WholeForward
from torchweld._engine.live.lockstep import Lockstep
from torchweld._engine.live.runner import LiveRunner
from torchweld._hf.live import twin
from torchweld._hf.live.twin import Unsupported

_Result = TypeVar("_Result")
_log = logging.getLogger("torchweld")


class _InThread(threading.local):
    is_generating = has_sampled = False


class FastPaths:
    """Each is compiled by the first call that takes it."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._model, self._lock, self._said = model, threading.Lock(), set[tuple[str, str]]()
        self._runner: LiveRunner | None = None
        self._forward: LayeredForward | WholeForward | None = None
        self._refusals: dict[str, tuple[object, str]] = {}  # by method: the model's structure then, and the reason
        self._is_warm = False
        self._thread = _InThread()
        self._generating_kind: type[PreTrainedModel] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a copy of the model makes its own

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        model = self._model
        if not self._thread.is_generating:  # or else that call has said why it is slow
            with self._or_else("forward"), self._alone():
                inputs = _by_name(model, args, kwargs)
                forward.check(model, inputs)
                _check(model)
                return self._compiling("forward", lambda: self._current_forward()(inputs))
        try:
            return type(model).forward(model, *args, **kwargs)
        except Exception:
            self._refusals.pop("forward", None)  # the input was at fault, not the compiler
            raise

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """transformers prepares the call on a view of the model, whose class hands the decoding to `_sample`."""
        model, thread = self._model, self._thread
        if self._generating_kind is None or self._generating_kind.__base__ is not type(model):
            self._generating_kind = generation.with_sample(type(model), _sample)
        view = object.__new__(self._generating_kind)
        object.__setattr__(view, "__dict__", vars(model))
        was_generating, thread.is_generating, thread.has_sampled = thread.is_generating, True, False
        try:
            result = type(model).generate(view, *args, **kwargs)
        finally:
            thread.is_generating = was_generating
        if not thread.has_sampled:
            self._say("generate", "it does not decode greedily or by sampling, but with beams or another method")
        return result

    def sample(self, input_ids: Tensor, **kwargs: Any) -> Any:
        model, inputs, self._thread.has_sampled = self._model, dict(kwargs), True
        config: GenerationConfig = inputs.pop("generation_config")
        process, criteria = inputs.pop("logits_processor"), inputs.pop("stopping_criteria")
        streamer = inputs.pop("streamer", None)
        inputs.pop("tokenizer", None)
        inputs["synced_gpus"] = inputs.get("synced_gpus") or None
        with self._or_else("generate"), self._alone():
            generate.check(model, config, inputs)
            _check(model)
            runner = self._compiling("generate", self._current_runner)
            # The caller's own MaxLengthCriteria takes the place of the config's.
            prompts = generate.prompts_of(runner, input_ids, criteria.max_length, config, inputs)
            batch = Lockstep(runner, prompts, criteria.max_length - input_ids.shape[1])
            if not self._is_warm:  # after the cache has grown, which drops the graphs
                runner.record()
                self._is_warm = True
            return generate.decode(batch, input_ids, process, criteria, config, streamer, inputs)
        return getattr(type(model), generation.SAMPLE)(model, input_ids, **kwargs)

    def release(self) -> None:
        """Frees the cache and the graphs, once no call uses them."""
        with self._lock:
            self._drop()

    def _drop(self) -> None:
        """Both, since a twin keeps layers alive that the model has replaced."""
        runner, self._runner, self._forward = self._runner, None, None
        if runner is not None:
            runner.sleep()

    def _current_forward(self) -> LayeredForward | WholeForward:
        if self._forward is not None and self._forward.is_outdated():
            self._drop()
        if self._forward is None:
            self._forward = forward.for_model(self._model)
        return self._forward

    def _current_runner(self) -> LiveRunner:
        if self._runner is not None and self._runner.twin.is_outdated():
            self._drop()
        if self._runner is None:
            try:
                runner = LiveRunner(self._model, "torchweld", frozenset(), Options(enable_prefix_caching=False))
                if not runner.limits.has_own_caches:
                    runner.trace()
            except (torch.OutOfMemoryError, *live.COMPILE_ERRORS):
                raise
            except Exception as error:  # a trial forward may fail in any way
                is_ours = isinstance(error, ValueError)
                reason = str(error).partition(". Use ")[0] if is_ours else f"a trial forward failed ({error!r:.200})"
                raise _Lasting(reason) from error
            if runner.limits.has_own_caches:  # the loop of `generate` needs pages alone
                raise _Lasting(runner.why_own_caches)
            self._runner, self._is_warm = runner, False
        self._runner.follow()
        self._runner.note_new_weights()  # which costs less than finding out whether there are any
        return self._runner

    def _compiling(self, method: str, work: Callable[[], _Result]) -> _Result:
        """What could not be compiled is not tried again until the model changes."""
        if (refusal := self._refusals.get(method)) and refusal[0] == twin.structure(self._model):
            raise Unsupported(refusal[1])
        try:
            return work()
        except (_Lasting, *live.COMPILE_ERRORS) as error:
            is_ours = isinstance(error, _Lasting)
            reason = str(error) if is_ours else f"it does not compile ({str(error).strip().splitlines()[0]:.200})"
            self._refusals[method] = twin.structure(self._model), reason
            raise Unsupported(reason) from error

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        if not self._lock.acquire(blocking=False):
            raise Unsupported("another call is using the fast path")
        try:
            yield
        finally:
            self._lock.release()

    @contextlib.contextmanager
    def _or_else(self, method: str) -> Iterator[None]:
        try:
            yield
        except Unsupported as reason:
            self._say(method, str(reason))

    def _say(self, method: str, reason: str) -> None:
        if (method, reason) not in self._said:
            self._said.add((method, reason))
            _log.warning("%s.%s takes transformers' own path, since %s", type(self._model).__name__, method, reason)


class _Lasting(Exception):
    """The engine cannot run this model, whatever the call."""


def _sample(view: PreTrainedModel, input_ids: Tensor, **kwargs: Any) -> Any:
    return vars(view)[twin.STATE].sample(input_ids, **kwargs)


def _by_name(model: PreTrainedModel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments of `forward` that are not None."""
    _, *parameters = inspect.signature(type(model).forward).parameters.values()
    names = [each.name for each in parameters if each.kind == each.POSITIONAL_OR_KEYWORD][: len(args)]
    if len(names) < len(args) or kwargs.keys() & names:
        raise Unsupported("its arguments do not all have a name")
    return {name: each for name, each in (dict(zip(names, args, strict=True)) | kwargs).items() if each is not None}


def _check(model: PreTrainedModel) -> None:
    twin.check(model)
    for module in model.modules():
        # New modules, such as PEFT's, start in training mode, but only dropout minds.
        minds = module.p if isinstance(module, torch.nn.Dropout) else type(module).__module__.startswith("transformers")
        if module.training and (minds or module is model):
            raise Unsupported("the model is in training mode; call model.eval() if it need not be")
    kind = model.device.type
    if torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) != model.dtype:
        raise Unsupported("autocast is on, with another dtype than the model's")
