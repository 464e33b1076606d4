"""Runs the kernel beside the group's own all-reduce, to check it and to find the sizes at which it is faster."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from torchweld import _compat
from torchweld._ir import conventions
from torchweld._ir.operands import split
from torchweld._ir.specs import AllReduce, AllReduceOp, RowOp
from torchweld._ops.all_reduce import collective
from torchweld._ops.all_reduce.workspace import Workspace
from torchweld._ops.family import described
from torchweld._ops.rows import ROWS

_WIDTH, _DTYPE = 4096, torch.bfloat16
_CHECKED_ROWS = (1, 3, 300, 2)  # both sets of slots, each more than once
_TIMED_ROWS = (1, 4, 16, 64, 128, 256, 512, 1024, 2048)
TIMED_BYTES = [count * _WIDTH * _DTYPE.itemsize for count in _TIMED_ROWS]
_CALLS, _REPEATS = 10, 3
_HEAD_START_CYCLES = 20_000_000


def _paths(
    workspace: Workspace, count: int, group: str, device: torch.device, seed: int
) -> list[Callable[[], list[Tensor]]]:
    """The kernel's and the group's, on small whole numbers, whose sum is exact in any order."""
    generator = torch.Generator("cpu").manual_seed(seed)
    x, residual = torch.randint(-15, 16, (2, count, _WIDTH), generator=generator, device="cpu").to(device, _DTYPE)
    row_op = RowOp(conventions.rms_norm(x, x.new_ones(_WIDTH), 1e-5), add=conventions.add(x, residual))
    rows, tensors = split(row_op)
    op = AllReduceOp(described(rows, ROWS, tensors), AllReduce(group))
    return [functools.partial(plan, *tensors) for plan in (workspace.plan(op), collective.plan(op, device))]


def kernel_is_right(workspace: Workspace, group: str, rank: int, device: torch.device) -> bool:
    agreements = []
    for count in _CHECKED_ROWS:  # all of them, since the other ranks will not stop early
        (value, *sums), (expected, *expected_sums) = (
            run() for run in _paths(workspace, count, group, device, rank << 16 | count)
        )
        agreements += [
            *map(torch.equal, sums, expected_sums),
            torch.allclose(value, expected, torch.finfo(_DTYPE).eps, 0),
        ]
    return all(agreements)


def times(workspace: Workspace, group: str, device: torch.device) -> list[list[float]]:
    """Milliseconds of the kernel and of the collective, for each of TIMED_BYTES."""
    return [list(map(_milliseconds, _paths(workspace, count, group, device, 0))) for count in _TIMED_ROWS]


def _milliseconds(path: Callable[[], object]) -> float:
    """The GPU's time, as in a CUDA graph. None is recorded here, since one may be warming up around this call."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    results = []
    for _ in range(_REPEATS):
        _compat.sleep_on_gpu(_HEAD_START_CYCLES)  # so that the host queues all calls before the first runs
        path()  # brings the ranks into step
        start.record()
        for _ in range(_CALLS):
            path()
        end.record()
        end.synchronize()
        results.append(start.elapsed_time(end) / _CALLS)
    return min(results)
