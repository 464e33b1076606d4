"""Dry runs, which find the kernels that some steps need, so that these can be built side by side."""

import contextlib
import contextvars
import functools
import os
import threading
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
import triton

from torchweld._compat import triton as compat
from torchweld._ir import source

_MOST_THREADS = 64  # enough to keep every worker process busy
_MOST_BUILDS = 8  # at once, in this process. Triton's front end is Python, so more would only wait for one another


class _Builders(ThreadPoolExecutor):
    """Each thread waits for a worker process to build its kernel, and reads it. Failing that, it builds the kernel.

    That waits for `may_start`: Triton's front end swaps the process's warning filters, which the dry run needs.
    """

    def __init__(self) -> None:
        super().__init__(_MOST_THREADS)
        self.may_start = threading.Event()
        self.builds: list[Future[Any]] = []
        self._turns = threading.Semaphore(min(os.cpu_count() or 1, _MOST_BUILDS))

    def submit(self, build: Callable[..., Any], /, *_: Any, **__: Any) -> Future[Any]:
        from torchweld._compat import triton_workers  # Inductor is slow to import, and an eager op needs none

        in_worker = triton_workers.offer(build, functools.partial(source.is_same, source.STAMP))
        self.builds.append(future := super().submit(self._run, build, in_worker))
        return future

    def _run(self, build: Callable[[], Any], in_worker: Callable[[], None]) -> Any:
        in_worker()
        self.may_start.wait()
        with self._turns:
            return build()


class DryRun:
    def __init__(self) -> None:
        self.builders = _Builders()
        self.context = contextvars.Context()  # only in here does Triton put builds off
        self._noted: set[object] = set()

    def note(self, key: object, build: Callable[[], object]) -> None:
        if key not in self._noted:
            self._noted.add(key)
            self.context.run(build)


_current = contextvars.ContextVar[DryRun | None]("torchweld_dry_run", default=None)


def current() -> DryRun | None:
    """None while a CUDA graph is recorded, since its replays would lack the kernels that were skipped."""
    if (run := _current.get()) is not None and torch.cuda.is_current_stream_capturing():
        run.builders.may_start.set()  # after Triton 3.6, a launch waits for a build that was put off
        return None
    return run


@contextlib.contextmanager
def dry_run(device: torch.device) -> Iterator[None]:
    """Inside the block, a kernel that has never run is skipped, so results mean nothing. At its end all are built.

    A build that fails is left to its first real launch, which raises the error.
    """
    builders = (run := DryRun()).builders
    run.context.run((mode := triton.AsyncCompileMode(builders, ignore_errors=True)).__enter__)
    token = _current.set(run)
    try:
        yield
    finally:
        _current.reset(token)
        with warnings.catch_warnings(), builders:
            builders.may_start.set()
            run.context.run(mode.__exit__, None, None, None)
    for build in builders.builds:  # now, so that none loads while a CUDA graph is recorded
        if build.exception() is None:
            with contextlib.suppress(triton.OutOfResources):  # each launch raises it again
                compat.load(build.result(), device)
