"""An engine whose ranks are child processes. The caller is none of them, so it outlives any that fails."""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import replace
from multiprocessing import connection
from typing import Any, NamedTuple

import torch

from torchweld._compiler.report import Report
from torchweld._engine.requests import InputProcessor, Request, progress_bar
from torchweld._engine.sampling import SamplingParams
from torchweld._engine.settings import Settings
from torchweld._engine.text import Tokenizer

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
        tokenizer = Tokenizer(first.source)
        self.device = torch.device(str(first.device))
        self.report = Report()
        self._workers: list[_Worker] = []
        self._ended_by = ""
        folder = tempfile.TemporaryDirectory(prefix="torchweld-")
        self._end = weakref.finalize(self, _end, self._workers, folder)
        self._workers.extend(_spawn(rank, len(settings)) for rank in range(len(settings)))
        (facts,) = self._ask("start", list(settings), os.path.join(folder.name, "store"))
        self.processor = InputProcessor(tokenizer, *facts)

    def compile(self, batches: bool = True) -> None:
        (self.report,) = self._ask("compile", batches)

    def run(self, requests: Sequence[Request], show_progress: bool = False) -> Iterator[object]:
        """Finishes `requests`, and yields after each step."""
        asked = [(each.prompt, _seeded(each.params)) for each in requests]
        with progress_bar(requests, show_progress) as bar, contextlib.closing(self._ask("run", asked)) as steps:
            for new_tokens in steps:
                bar.update(sum(requests[index].accept(token) for index, token in new_tokens))
                yield None

    def _ask(self, *command: Any) -> Any:
        """Has every rank run a command, and yields what the first one sends on the way."""
        if not self._end.alive:
            raise RuntimeError(f"this LLM's processes were ended by {self._ended_by}; make a new LLM")
        shared_error = None
        try:
            for rank, worker in enumerate(self._workers):
                with self._watching(rank):
                    worker.pipe.send(command)
            busy = {worker.pipe: rank for rank, worker in enumerate(self._workers)}
            while busy:
                pipe: Any = connection.wait(list(busy))[0]
                with self._watching(busy[pipe]):
                    kind, content = pipe.recv()
                if kind == "result":
                    yield content
                    continue
                del busy[pipe]
                if isinstance(content, FloatingPointError):  # all ranks see the same token, and so stay in step
                    shared_error = content
                elif content is not None:
                    raise self._cause_of(content)
        except BaseException as error:
            self._ended_by = f"an earlier error ({error})" if isinstance(error, Exception) else "an interruption"
            self._end()
            raise
        if shared_error is not None:
            raise shared_error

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


def _seeded(params: SamplingParams) -> SamplingParams:
    """So that sampling follows this process's generator."""
    if params.seed is not None or params.temperature == 0:
        return params
    return replace(params, seed=int(torch.randint(1 << 62, (), device="cpu")))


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
