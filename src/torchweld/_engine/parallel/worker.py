"""The program of one rank of `Workers`. Its arguments are the rank, and the descriptor of its pipe."""

import os
import pickle
import sys
import threading
import traceback
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any

import torch
import torch.distributed as dist
from transformers.utils.logging import disable_progress_bar

from torchweld._engine.parallel import groups
from torchweld._engine.sampling import SamplingParams
from torchweld._engine.settings import Settings


class _Commands:
    """Each yields its results."""

    def __init__(self, rank: int) -> None:
        self._rank = rank

    def start(self, of_ranks: Sequence[Settings], store: str) -> Iterator[object]:
        settings, size = of_ranks[self._rank], len(of_ranks)
        dist.init_process_group("gloo", None, groups.TIMEOUT, size, self._rank, dist.FileStore(store, size))
        self._engine = settings.engine(groups.join(size, torch.device(str(settings.device))))
        yield self._engine.processor[1:]

    def compile(self, batches: bool) -> Iterator[object]:
        self._engine.compile(batches)
        yield self._engine.report

    def run(self, asked: Sequence[tuple[list[int], SamplingParams]]) -> Iterator[object]:
        places = {self._engine.processor.request(*each): index for index, each in enumerate(asked)}
        for advanced in self._engine.run(list(places)):
            yield [(places[request], request.tokens[-1]) for request in advanced]


def _sendable(error: Exception, rank: int) -> Exception:
    note = f"On tensor-parallel rank {rank}:\n{traceback.format_exc()}"
    try:
        error = pickle.loads(pickle.dumps(error))
    except Exception:
        error = RuntimeError(f"{type(error).__name__}: {error}")
    error.add_note(note)
    return error


def _end_with_parent() -> None:
    """Even in the middle of a collective."""
    os.read(0, 1)
    os._exit(1)


def main(rank: int, pipe: "Connection[Any, Any]") -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    if rank:
        disable_progress_bar()
    commands = _Commands(rank)
    while True:
        failure = None
        try:
            name, *arguments = pipe.recv()
            for result in getattr(commands, name)(*arguments):
                if rank == 0:
                    pipe.send(("result", result))
        except Exception as error:
            failure = _sendable(error, rank)
        try:
            pipe.send(("end", failure))
        except OSError:
            os._exit(1)


if __name__ == "__main__":
    main(int(sys.argv[1]), Connection(int(sys.argv[2])))
