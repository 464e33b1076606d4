"""Real processes in a gloo group over loopback, which run the functions of a test."""

import contextlib
import datetime
import gc
import multiprocessing.connection
import os
import tempfile
import traceback

import torch
import torch.distributed as dist

_PATIENCE = 600  # seconds; it only keeps a broken test from hanging

# Ranks are forked from one process that has done the slow imports. CUDA does not survive a fork.
_START_METHOD = "spawn" if torch.cuda.is_available() else "forkserver"
multiprocessing.set_forkserver_preload(["pytest", "torch.distributed.tensor", "torchweld.testing"])


def _serve(rank, size, folder, connection, environment):
    os.environ.update(environment)
    gc.freeze()
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=_PATIENCE)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, size, rank)
    with contextlib.suppress(EOFError):
        while True:
            function, arguments = connection.recv()
            torch.manual_seed(0)
            torch.compiler.reset()
            try:
                connection.send((None, function(*arguments)))
            except BaseException:
                connection.send((traceback.format_exc(), None))


class Ranks:
    """They start when first needed, and again after a failure, which may have left them out of step."""

    def __init__(self, size, start_method=_START_METHOD, **environment):
        self.size, self._context, self._processes = size, multiprocessing.get_context(start_method), []
        self._environment = {"GLOO_SOCKET_IFNAME": "lo", "TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES": "1", **environment}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process, connection in self._processes:
            process.kill()
            process.join()
            connection.close()
        if self._processes:
            self._folder.cleanup()
        self._processes = []

    def _start(self):
        self._folder, environment = tempfile.TemporaryDirectory(), {**os.environ, **self._environment}
        for rank in range(self.size):
            ours, theirs = self._context.Pipe()
            process = self._context.Process(
                target=_serve, args=(rank, self.size, self._folder.name, theirs, environment)
            )
            process.start()
            theirs.close()
            self._processes.append((process, ours))

    def run(self, function, *arguments, may_die=()):
        """Each rank's result, or None for one that died as it may."""
        if not self._processes:
            self._start()
        results, waiting = {}, {connection: rank for rank, (_, connection) in enumerate(self._processes)}
        try:
            for connection in waiting:
                connection.send((function, arguments))
            while waiting:
                ready = multiprocessing.connection.wait(waiting, _PATIENCE)
                assert ready, f"ranks {list(waiting.values())} hang"
                rank = waiting.pop(ready[0])
                try:
                    failure, results[rank] = ready[0].recv()
                except EOFError:
                    failure, results[rank] = None if rank in may_die else "it died", None
                assert failure is None, f"rank {rank}: {failure}"
        except BaseException:
            self.__exit__()
            raise
        if may_die:
            self.__exit__()
        return [results[rank] for rank in range(self.size)]


def part_of(rank, *shape, dtype=torch.bfloat16, device="cpu", seed=0):
    """A rank's term of a sum. Any rank can make any other's."""
    generator = torch.Generator().manual_seed(seed * 8 + rank)
    return torch.randn(*shape, generator=generator).to(device, dtype)


def own_part(*shape, **keywords):
    return part_of(dist.get_rank(), *shape, **keywords)


def group_with_timeout(seconds):
    """Of all ranks. They meet first, so that it is not their start that times out."""
    dist.barrier()
    return dist.new_group(timeout=datetime.timedelta(seconds=seconds))
