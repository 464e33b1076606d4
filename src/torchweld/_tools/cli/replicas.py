"""Shares a job among the ranks of torchrun. Only the first reads and writes, so the nodes need no common disk."""

import contextlib
import datetime
import itertools
import pickle
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

import torch.distributed as dist

from torchweld._tools.cli.answers import Answer, Task

Deliver = Callable[[list[Answer]], None]

_CHUNK_TASKS = 64  # for each replica
_SPOOL_BYTES = 1 << 20
_NO_TIMEOUT = datetime.timedelta(days=365)  # a replica may finish long before another; a dead one closes its socket


class Replicas:
    """`dp` copies of a model, each on `tp` ranks in a row. Without a launcher, this process is all of it."""

    def __init__(self, dp: int, tp: int) -> None:
        from torchweld._engine.parallel import groups

        for flag, value in (("--dp", dp), ("--tp (tensor_parallel_size)", tp)):
            if value < 1:
                raise ValueError(f"{flag} must be a whole number of 1 or more, but is {value}")
        self._dp, self._tp = dp, tp
        self._is_launched = dp * tp > 1 and groups.is_launched()
        self.is_first = not self._is_launched or groups.is_first_process()
        self._rank, world = (dist.get_rank(), dist.get_world_size()) if self._is_launched else (0, 1)
        if dp > 1 and world != dp * tp:
            raise ValueError(
                f"--dp {dp} with --tp {tp} needs {dp * tp} processes, but has {world}; "
                f"start it with torchrun --nproc-per-node {dp * tp} -m torchweld generate"
            )

    def own_device(self, device: str | None) -> str | None:
        from torchweld._engine.parallel import groups
        from torchweld._hf.loading import loader

        return device if self._dp == 1 else str(groups.own_device(loader.resolve_device(device)))

    def share(self, tasks: Iterable[Task]) -> tuple[int, Iterator[Task]]:
        """Deals out the first rank's `tasks` in turn. Returns their count, and this replica's, which wait on disk."""
        replica, remaining, count = self._rank // self._tp % self._dp, iter(tasks), 0
        spool = tempfile.SpooledTemporaryFile(_SPOOL_BYTES)  # noqa: SIM115
        while chunk := self._from_first(list(itertools.islice(remaining, _CHUNK_TASKS * self._dp))):
            count += len(chunk)
            pickle.dump(chunk[replica :: self._dp], spool)
        return count, _unspooled(spool)

    @contextlib.contextmanager
    def collecting(self, write: Deliver) -> Iterator[Deliver]:
        """Yields a function that takes this replica's answers to `write` on the first rank."""
        if self._dp == 1:
            yield write if self.is_first else _discard
            return
        with _naming_lost("another rank"):
            group = dist.new_group(timeout=_NO_TIMEOUT, backend="gloo")
        if self.is_first:
            with _receiving(write, range(self._tp, self._tp * self._dp, self._tp), group) as deliver:
                yield deliver
        elif self._rank % self._tp == 0:
            yield lambda answers: _send(answers, group)
            _send(None, group)
        else:
            yield _discard
        with _naming_lost("another rank"):
            dist.barrier(group)  # torchrun gives up on a node that outlasts another by minutes

    def _from_first(self, value: Any) -> Any:
        from torchweld._engine.parallel import groups

        with _naming_lost("another rank"):
            return groups.from_first_process(value) if self._is_launched else value


def _unspooled(spool: IO[bytes]) -> Iterator[Task]:
    with spool, contextlib.suppress(EOFError):
        spool.seek(0)
        while True:
            yield from pickle.load(spool)


def _discard(answers: list[Answer]) -> None:
    """Another rank of this replica has the same answers."""


def _send(answers: list[Answer] | None, group: Any) -> None:
    with _naming_lost("rank 0"):
        dist.send_object_list([answers], 0, group)


def _receive(rank: int, group: Any) -> list[Answer] | None:
    holder = [None]
    with _naming_lost(f"rank {rank}"):
        dist.recv_object_list(holder, rank, group)
    return holder[0]


@contextlib.contextmanager
def _receiving(write: Deliver, ranks: range, group: Any) -> Iterator[Deliver]:
    """A thread for each other replica, so that none waits for a step of this one."""
    lock = threading.Lock()
    errors: list[Exception] = []

    def deliver(answers: list[Answer]) -> None:
        with lock:
            if errors:
                raise errors[0]
            try:
                write(answers)
            except Exception as error:  # nothing may follow a torn line
                errors.append(error)
                raise

    def serve(rank: int) -> None:
        try:
            while (answers := _receive(rank, group)) is not None:
                deliver(answers)
        except Exception as error:
            errors.append(error)

    threads = [threading.Thread(target=serve, args=[rank], daemon=True) for rank in ranks]
    try:
        for thread in threads:
            thread.start()
        yield deliver
        for thread in threads:
            thread.join()
        if errors:
            raise errors[0]
    finally:
        with lock:
            errors.append(InterruptedError("the job has ended"))


@contextlib.contextmanager
def _naming_lost(who: str) -> Iterator[None]:
    """gloo's own errors speak of sockets."""
    try:
        yield
    except RuntimeError as error:
        raise ConnectionError(f"{who} has ended or cannot be reached, so the job stops") from error
