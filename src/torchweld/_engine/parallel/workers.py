"""An executor whose ranks are child processes. The caller is none of them, so it outlives any that fails."""

import contextlib
import functools
import itertools
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import connection
from typing import Any, NamedTuple

import torch

from torchweld._engine.runner import Facts, Step
from torchweld._engine.sampler import Sampled
from torchweld._engine.settings import Settings
from torchweld._hf.live.weights import Spec
from torchweld._hf.tensor_parallel.group import TensorParallelGroup

_MESSAGE_BYTES = 256 << 20
_DYING_SECONDS = 1  # a rank's peers may notice its end before the system reports it


class _Worker(NamedTuple):
    process: subprocess.Popen[bytes]
    pipe: connection.Connection


class Workers:
    def __init__(self, settings: Sequence[Settings]) -> None:
        """`settings` has an entry for each rank."""
        first = settings[0]
        if not _is_importable(first.backend):
            raise ValueError("other processes need the backend, so give its name or an importable function")
        self.device = torch.device(str(first.device))
        self.tp: TensorParallelGroup | None = None  # the ranks are given each step, so they cannot disagree
        self._workers: list[_Worker] = []
        self._ended_by = ""
        self._serials = itertools.count()
        self._messenger = ThreadPoolExecutor(1)  # no interrupt reaches it, so none cuts a message short
        folder = tempfile.TemporaryDirectory(prefix="torchweld-")
        self._end = weakref.finalize(self, _end, self._workers, folder)
        self._workers.extend(_spawn(rank, len(settings)) for rank in range(len(settings)))
        self._set_up("load", list(settings), os.path.join(folder.name, "store"))

    def start(self) -> Facts:
        return self._set_up("start")

    def warm_up(self) -> None:
        self._set_up("warm_up")

    def launch(self, step: Step) -> Callable[[], Sampled]:
        self._ask("launch", serial := next(self._serials), step)
        return functools.partial(self._ask, "collect", serial)

    def weight_specs(self) -> dict[str, Spec]:
        return self._ask("weight_specs")

    def write_weights(self, update: dict[str, torch.Tensor]) -> None:
        part: dict[str, torch.Tensor] = {}
        for count, (name, value) in enumerate(update.items(), 1):
            part[name] = value.to("cpu", copy=True)  # a view's pickle would hold all of its storage
            if count == len(update) or sum(each.nbytes for each in part.values()) > _MESSAGE_BYTES:
                self._ask("write_weights", part)
                part = {}

    def sleep(self) -> None:
        self._ask("sleep")

    def wake_up(self) -> None:
        self._ask("wake_up")

    def _set_up(self, *command: Any) -> Any:
        """It may take minutes, so an interrupt ends the ranks and does not wait for them."""
        return self._exchange(pickle.dumps(command))

    def _ask(self, *command: Any) -> Any:
        return self._messenger.submit(self._exchange, pickle.dumps(command)).result()

    def _exchange(self, command: bytes) -> Any:
        """Has every rank run a command, and returns the first one's result."""
        if not self._end.alive:
            raise RuntimeError(f"this LLM's processes were ended by {self._ended_by}; make a new LLM")
        try:
            for rank, worker in enumerate(self._workers):
                with self._watching(rank):
                    worker.pipe.send_bytes(command)
            busy, results = {worker.pipe: rank for rank, worker in enumerate(self._workers)}, {}
            while busy:
                pipe: Any = connection.wait(list(busy))[0]
                with self._watching(rank := busy.pop(pipe)):
                    results[rank], failure = pipe.recv()
                if failure is not None:
                    raise self._cause_of(failure)
        except BaseException as error:
            self._ended_by = f"an earlier error ({error})" if isinstance(error, Exception) else "an interruption"
            self._end()
            raise
        return results[0]

    @contextlib.contextmanager
    def _watching(self, rank: int) -> Iterator[None]:
        try:
            yield
        except (EOFError, OSError) as error:
            raise self._death(rank) from error

    def _cause_of(self, error: Exception) -> Exception:
        """A collective fails on the ranks that are left."""
        if isinstance(error, RuntimeError):
            for rank, worker in enumerate(self._workers):
                with contextlib.suppress(subprocess.TimeoutExpired):
                    worker.process.wait(_DYING_SECONDS / len(self._workers))
                    return self._death(rank)
        return error

    def _death(self, rank: int) -> Exception:
        how = "closed its connection"
        with contextlib.suppress(subprocess.TimeoutExpired):
            status = self._workers[rank].process.wait(_DYING_SECONDS)
            how = f"exited with status {status}" if status >= 0 else f"died ({signal.strsignal(-status)})"
        return ChildProcessError(f"tensor-parallel rank {rank} of {len(self._workers)} {how}")


def _is_importable(backend: Any) -> bool:
    try:
        return b"__main__" not in pickle.dumps(backend)  # a worker's is another program
    except (pickle.PicklingError, AttributeError, TypeError):
        return False


def _spawn(rank: int, ranks: int) -> _Worker:
    defaults = {
        "OMP_NUM_THREADS": str(max(torch.get_num_threads() // ranks, 1)),
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
    }
    ours, theirs = connection.Pipe()
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", f"{__package__}.worker", str(rank), str(theirs.fileno())],
            stdin=subprocess.PIPE,  # it ends when this closes
            stdout=2,
            env=defaults | dict(os.environ, PYTHONPATH=os.pathsep.join(map(os.path.abspath, sys.path))),
            pass_fds=[theirs.fileno()],
            start_new_session=True,  # Ctrl-C is for the caller
        )
    return _Worker(process, ours)


def _end(workers: list[_Worker], folder: tempfile.TemporaryDirectory[str]) -> None:
    for worker in workers:
        worker.process.kill()
    for worker in workers:
        worker.process.communicate()
        worker.pipe.close()
    folder.cleanup()
