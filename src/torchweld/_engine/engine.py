"""The engine: calls from any number of threads share one running batch. `LLM` and the command line are its faces.

It has no thread of its own. Of the callers that wait, one runs the next step for all.
"""

import contextlib
import dataclasses
import gc
import hashlib
import itertools
import random
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sized
from typing import Protocol

import torch
from transformers.utils.logging import tqdm

from torchweld._compiler.report import Report
from torchweld._engine.core import Core
from torchweld._engine.limits import Limits, Options
from torchweld._engine.requests import InputProcessor, Request
from torchweld._engine.runner import Facts, Step
from torchweld._engine.sampler import Sampled
from torchweld._engine.scheduler import Stats
from torchweld._engine.text import Tokenizer
from torchweld._hf.live import weights
from torchweld._hf.live.weights import Spec
from torchweld._hf.tensor_parallel.group import TensorParallelGroup

_BACKLOG = 4096  # requests of one call that the scheduler holds


class Executor(Protocol):
    """A runner, or several in other processes."""

    device: torch.device
    tp: TensorParallelGroup | None  # if this process is one of several ranks that each run an engine

    def start(self) -> Facts: ...
    def warm_up(self) -> None: ...
    def launch(self, step: Step) -> Callable[[], Sampled]: ...
    def weight_specs(self) -> dict[str, Spec]: ...
    def write_weights(self, update: dict[str, torch.Tensor]) -> None: ...
    def sleep(self) -> None: ...
    def wake_up(self) -> None: ...


class _Call:
    def __init__(self) -> None:
        self.thread, self.is_closed = threading.current_thread(), False
        self.arrived: list[Request] = []  # that the scheduler has yet to get
        self.open: dict[Request, None] = {}  # that it has, until the caller hears that they are finished
        self.news: dict[Request, None] = {}


class Engine:
    def __init__(self, executor: Executor, tokenizer: Tokenizer, options: Options) -> None:
        self.stats, self._tokenizer = Stats(), tokenizer
        self._seeds = None if options.seed is None else random.Random(options.seed)
        self._caches = options.enable_prefix_caching in (None, True)
        self.lock = threading.Condition()  # guards the calls, and the state of their requests
        self._calls: list[_Call] = []
        self._call_of: dict[Request, _Call] = {}
        self._leader: _Call | None = None  # only its thread may touch the core
        self._pauses = 0  # threads that wait for the steps to pause
        self._is_sound = True  # False during a step, and so after one that raised
        self._forgets = self.is_asleep = False
        self.start(executor)

    def start(self, executor: Executor) -> None:
        """An executor after the first needs a pause, with no call open."""
        limits, ends, self.default_sampling, report = executor.start()
        self.executor, self.device = executor, executor.device
        self.limits: Limits = limits
        self.report: Report = report
        ends |= set() if self._tokenizer.end_token is None else {self._tokenizer.end_token}
        self.processor = InputProcessor(self._tokenizer, limits.vocabulary, ends, limits.length, self._seeds)
        self._pages = limits.first_pages  # that the cache is known to have
        self._core = Core(executor.launch, limits, self._pages, self.stats, self._caches)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Inside the block no thread starts a step, and no call begins."""
        with self.lock:
            self._pauses += 1
            try:
                self.lock.wait_for(lambda: self._leader is None)
                yield
            finally:
                self._pauses -= 1
                self.lock.notify_all()

    def recompute(self) -> None:
        """In a pause: nothing in the cache counts any more. Open requests go on from the tokens that they have."""
        self._is_sound = False

    def check_idle(self, purpose: str) -> None:
        if any(not call.is_closed for call in self._calls):
            raise RuntimeError(f"{purpose} while a call or a stream is under way; finish or close that first")

    def check_awake(self) -> None:
        if self.is_asleep:
            raise RuntimeError("this LLM is asleep; call wake_up() first")

    def update_weights(self, named_tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
        with self.paused():
            specs = self.executor.weight_specs()
        update = weights.checked(named_tensors, specs)  # outside a pause, since a generator may take long
        with self.paused():
            self.recompute()
            self.executor.write_weights(update)

    def sleep(self) -> None:
        with self.paused():
            self.check_idle("an LLM cannot sleep")
            self.is_asleep, self._pages = True, self.limits.first_pages
            self.recompute()
            self._core = Core(self.executor.launch, self.limits, self._pages, self.stats, self._caches)
            self.executor.sleep()

    def wake_up(self) -> None:
        with self.paused():
            if self.is_asleep:
                self.executor.wake_up()
                self.is_asleep = False

    def runs_together(self, count: int, length: int) -> bool:
        limits = self.limits
        fits = count * (limits.pages_to_hold(length) + len(limits.windows)) <= limits.pages
        return fits and count <= limits.sequences and length <= (limits.shared_length if count > 1 else limits.length)

    def reset_prefix_cache(self) -> None:
        """It takes effect before the next step."""
        self._forgets = True

    def run(self, requests: Iterable[Request], show_progress: bool = False) -> Generator[list[Request], None, None]:
        """Yields the requests that have advanced since the last yield. Closing it cancels those that are left."""
        tp, remaining, call, unfinished = self.executor.tp, iter(requests), _Call(), 0
        if tp is not None and any(each.thread is not call.thread and not each.is_closed for each in self._calls):
            raise RuntimeError("ranks that a launcher started must run the same steps, so only one thread may call")
        total = len(requests) if isinstance(requests, Sized) else None
        is_shown = show_progress and total != 0 and not (tp and tp.rank)
        try:
            with self.lock:
                self.check_awake()
                self._calls.append(call)
            with tqdm(total=total, desc="Generating", unit="prompt", disable=not is_shown) as bar:
                while True:
                    if unfinished <= _BACKLOG // 2:
                        unfinished += self._submit(call, list(itertools.islice(remaining, _BACKLOG - unfinished)))
                    if not unfinished:
                        return
                    advanced, finished = self._wait(call)
                    unfinished -= finished
                    bar.update(finished)
                    yield advanced
        finally:
            call.is_closed = True
            with self.lock:
                if self._leader is call:  # it was interrupted as it took the lead, or gave it up
                    self._leader = None
                if self._leader is None and self._is_sound:
                    self._as_leader(call, self._hear_calls)
                self.lock.notify_all()

    def _submit(self, call: _Call, requests: list[Request]) -> int:
        if requests:
            if self.executor.tp is not None:
                _check_alike(requests, self.executor.tp)
            with self.lock:
                call.arrived += requests
                self.stats.prompt_tokens += sum(len(request.prompt) for request in requests)
        return len(requests)

    def _wait(self, call: _Call) -> tuple[list[Request], int]:
        """The requests of `call` that have advanced, and how many of those are finished."""
        while True:
            with self.lock:
                self.lock.wait_for(lambda: call.news or (self._leader is None and not self._pauses))
                if call.news:
                    advanced, call.news = list(call.news), {}
                    finished = [request for request in advanced if request.finished]
                    for request in finished:
                        del call.open[request], self._call_of[request]
                    return advanced, len(finished)
                self._leader = call
            self._as_leader(call, self._step)

    def _as_leader(self, call: _Call, work: Callable[[], None]) -> None:
        try:
            self._leader = call
            if not self._is_sound:
                self._recover(self.limits.pages)
            self._is_sound = False
            work()
            self._is_sound = True
        finally:
            with self.lock:
                self._leader = None
                self.lock.notify_all()

    def _step(self) -> None:
        self._hear_calls()
        try:
            with _without_collections():
                launched = self._core.launch()
        except torch.OutOfMemoryError:
            was_growing = (
                self._core.pool.size > self._pages and self.executor.tp is None
            )  # or the ranks would part ways
            if not was_growing or self.limits.pages_to_hold(self.limits.length) > self._pages:
                raise
            return self._recover(self._pages)  # other code has taken the memory that the cache was to grow into
        self._pages = self._core.pool.size
        if launched is not None:
            sampled = launched.result()
            with self.lock:
                for request in self._core.retire(launched, sampled):
                    self._call_of[request].news[request] = None

    def _hear_calls(self) -> None:
        with self.lock:
            if self._forgets:
                self._forgets = False
                self._core.pool.forget()
            for call in list(self._calls):
                if call.is_closed:
                    for request in call.open:
                        self._core.remove(request)
                        self._call_of.pop(request, None)
                    self._calls.remove(call)
                elif call.arrived:
                    call.open |= dict.fromkeys(call.arrived)
                    self._call_of |= dict.fromkeys(call.arrived, call)
                    arrived, call.arrived = call.arrived, []
                    self._core.add(arrived)

    def _recover(self, most_pages: int) -> None:
        """Trusts nothing but each answer's tokens, and computes the open requests again from those."""
        with self.lock:
            self.limits = dataclasses.replace(self.limits, pages=most_pages)
            self._core = Core(self.executor.launch, self.limits, self._pages, self.stats, self._caches)
            for call in (each for each in self._calls if not each.is_closed):
                call.open |= dict.fromkeys(call.arrived)
                call.arrived = []
                for request in call.open:
                    request.repair()
                    self._call_of[request] = call
                call.news |= dict.fromkeys(request for request in call.open if request.finished)
                self._core.add([request for request in call.open if not request.finished], is_new=False)


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """A step makes a few objects for each sequence, and frees them itself.

    Python's collector would count those that it meets as long-lived, and so go through all of PyTorch's objects every
    thousand steps or so. The GPU would idle for 0.4 s each time.
    """
    was_enabled = gc.isenabled()
    try:
        if was_enabled:  # or another engine's pause may have just ended, and this one would last for good
            gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()


def _check_alike(requests: list[Request], tp: TensorParallelGroup) -> None:
    """Or the ranks would add up the activations of different prompts."""
    # Only the first rank's sampling counts, but any rank's stops would end its own part.
    asked = [
        (each.prompt, each.most_tokens, sorted(each.stop_tokens), sorted(each.params.stop or ()), *_counts(each))
        for each in requests
    ]
    with tp.naming_lost_ranks():
        digests = tp.all_gather(hashlib.sha256(repr(asked).encode()).digest())
    if len(set(digests)) > 1:
        raise ValueError("the tensor-parallel ranks must all be given the same prompts, max_tokens and stops")


def _counts(request: Request) -> tuple[int, int, bool]:
    return request.params.n, request.params.min_tokens, request.prompt_logprobs is None
