"""The program of one rank of `Workers`. Its arguments are the rank, and the descriptor of its pipe."""

import os
import pickle
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any

import torch
import torch.distributed as dist
from transformers.utils.logging import disable_progress_bar

from torchweld._engine.parallel import groups
from torchweld._engine.runner import Facts, Step
from torchweld._engine.sampler import Sampled
from torchweld._engine.settings import Settings
from torchweld._hf.live.weights import Spec


class _Commands:
    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._launched: dict[int, Callable[[], Sampled]] = {}

    def load(self, of_ranks: Sequence[Settings], store: str) -> None:
        settings, size = of_ranks[self._rank], len(of_ranks)
        dist.init_process_group("gloo", None, groups.TIMEOUT, size, self._rank, dist.FileStore(store, size))
        self._runner = settings.runner(groups.join(size, torch.device(str(settings.device))))

    def start(self) -> Facts:
        return self._runner.start()

    def warm_up(self) -> None:
        self._runner.warm_up()

    def launch(self, serial: int, step: Step) -> None:
        self._launched.pop(serial - 2, None)  # an interrupted caller never collects its steps
        self._launched[serial] = self._runner.launch(step)

    def weight_specs(self) -> dict[str, Spec]:
        return self._runner.weight_specs()

    def write_weights(self, update: dict[str, torch.Tensor]) -> None:
        self._runner.write_weights(update)

    def sleep(self) -> None:
        self._runner.sleep()

    def wake_up(self) -> None:
        self._runner.wake_up()

    def collect(self, serial: int) -> Sampled:
        return self._launched.pop(serial)()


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
        result = failure = None
        try:
            name, *arguments = pipe.recv()
            result = getattr(commands, name)(*arguments)
        except Exception as error:
            failure = _sendable(error, rank)
        try:
            pipe.send((None if rank else result, failure))
        except OSError:
            os._exit(1)


if __name__ == "__main__":
    main(int(sys.argv[1]), Connection(int(sys.argv[2])))
