"""Chooses between the kernel and the group's own all-reduce. Every rank comes to the same choice.

What can differ between ranks is exchanged once, at a group's first call. After that only the op's arguments count.
"""

import itertools
import logging
import socket
import warnings
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from torchweld._compat.distributed import group_by_name, timeout_of
from torchweld._ir.gpus import Gpu, Needs
from torchweld._ir.operands import Operand
from torchweld._ir.specs import MOST_RANKS, AllReduceOp
from torchweld._ops.all_reduce import groups, links, trials, workspace
from torchweld._ops.all_reduce.workspace import Workspace
from torchweld._ops.family import gpu_for

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
_Result = TypeVar("_Result")

_log = logging.getLogger("torchweld")


class _NoKernel(Exception):
    """Raised on every rank. The message is for the user."""


@dataclass
class _SetUp:
    workspace: Workspace | None = None
    obstacle: str = ""
    most_bytes: int | None = None  # that the kernel is faster for; None until it has been timed


_set_ups: "weakref.WeakKeyDictionary[ProcessGroup, dict[torch.device, _SetUp]]" = weakref.WeakKeyDictionary()
_shared_with: list[str] = []  # the groups that this process has shared memory with


def workspace_for(op: AllReduceOp[Operand], x: Tensor) -> Workspace | None:
    """None if the op is to use the group's own all-reduce."""
    if op.all_reduce.path == "collective":
        return None
    try:
        return _workspace(op, x)
    except _NoKernel as obstacle:
        if op.all_reduce.path == "kernel":
            raise ValueError(f"the option torchweld.all_reduce asks for the kernel, but {obstacle}") from None
        return None


def _workspace(op: AllReduceOp[Operand], x: Tensor) -> Workspace:
    group, needs_timing = group_by_name(op.all_reduce.group), op.all_reduce.path == "auto"
    if not 2 <= group.size() <= MOST_RANKS:
        raise _NoKernel(f"that takes 2 to {MOST_RANKS} ranks, and the group has {group.size()}")
    if not _is_nvidia(x.device):
        raise _NoKernel(f"that needs NVIDIA GPUs, and the input is on {x.device}")
    if dist.get_backend(group) == "fake":
        raise _NoKernel("the process group is a fake one")
    known = _set_ups.setdefault(group, {})
    if x.device not in known:
        _check_not_recording(x.device)
        known[x.device] = _set_up(group, x.device)
    set_up = known[x.device]
    if set_up.workspace is None:
        raise _NoKernel(set_up.obstacle)

    from torchweld._kernels.all_reduce.plan import widest_row  # only now is Triton known to be there

    if x.shape[-1] > widest_row(x.dtype):
        raise _NoKernel(f"that takes rows of up to {widest_row(x.dtype)} values, and these have {x.shape[-1]}")
    if set_up.workspace.gpu.lack(Needs.of(op.rows.epilogue)):
        raise _NoKernel("the GPU has no FP8")
    if needs_timing:
        if set_up.most_bytes is None:
            _check_not_recording(x.device)
            set_up.most_bytes = _most_bytes(set_up.workspace, group, x.device)
        if x.nbytes > set_up.most_bytes:
            raise _NoKernel("the group's own all-reduce is faster at this size")
    return set_up.workspace


def _is_nvidia(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.version.hip


def _check_not_recording(device: torch.device) -> None:
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise _NoKernel("it cannot be set up while a CUDA graph is recorded; run the function once before")


def _set_up(group: "ProcessGroup", device: torch.device) -> _SetUp:
    def on_every_rank(step: Callable[[], _Result]) -> _Result:
        try:
            result, failure = step(), None
        except dist.DistError:
            raise
        except Exception as error:  # the group's own all-reduce still works
            failure = str(error) if isinstance(error, _NoKernel) else f"its set-up failed with {error!r:.300}"
        for rank, reason in enumerate(groups.exchange(group, device, failure)):
            if reason is not None:
                raise _NoKernel(f"on rank {rank}, {reason}")
        return result

    def checked(made: Workspace) -> Workspace:
        if not trials.kernel_is_right(made, group.group_name, group.rank(), device):
            message = "the kernel's results differ from those of the group's own all-reduce"
            warnings.warn(f"torchweld will not use its all-reduce kernel on {device}: {message}", stacklevel=2)
            raise _NoKernel(message)
        return made

    seconds = timeout_of(group, device).total_seconds()
    ranks = [_RankInfo(*each) for each in groups.exchange(group, device, _rank_info(device))]
    try:
        gpu = on_every_rank(lambda: _check_reach(ranks, device))
        share = on_every_rank(lambda: workspace.allocate(device))
        _shared_with.append(group.group_name)
        made = on_every_rank(lambda: Workspace(share(group.group_name), group.rank(), gpu, seconds))
        # The kernel would wait for a lost flag until the timeout, and then take the CUDA context with it.
        flags = on_every_rank(made.signal_peers)
        on_every_rank(lambda: _check_arrival(flags))
        return _SetUp(on_every_rank(lambda: checked(made)))
    except _NoKernel as obstacle:
        _log.info("process group %s uses its own all-reduce: %s", group.group_name, obstacle)
        return _SetUp(obstacle=str(obstacle))


class _RankInfo(NamedTuple):
    node: str
    model: str
    gpu: str
    earlier_groups: int = 0


def _rank_info(device: torch.device) -> _RankInfo:
    gpu = torch.cuda.get_device_properties(device)
    node = f"{socket.gethostname()} {_BOOT_ID.read_text() if _BOOT_ID.exists() else ''}"
    return _RankInfo(node, f"{gpu.name} {gpu.multi_processor_count}", str(gpu.uuid), len(_shared_with))


def _check_reach(ranks: list[_RankInfo], device: torch.device) -> Gpu:
    if len({rank.node for rank in ranks}) > 1:
        raise _NoKernel("not all ranks are on this node")
    if len({rank.model for rank in ranks}) > 1:  # they might build different kernels, and so get different bits
        raise _NoKernel("the ranks' GPUs are of different models")
    if len({rank.earlier_groups for rank in ranks}) > 1:  # PyTorch pairs the ranks' buffers by a count of its own
        raise _NoKernel("the ranks have set it up for unequal numbers of other groups")
    if (gpu := gpu_for(device, Needs.KERNELS)) is None:
        raise _NoKernel("no kernel runs on this GPU")
    if not _reachable_gpus(device).issuperset(rank.gpu for rank in ranks):
        raise _NoKernel("the GPU has no access with native atomics to the memory of all others")
    return gpu


def _check_arrival(flags: Tensor) -> None:
    if lost := [rank for rank, flag in enumerate(flags.tolist()) if not flag]:
        raise _NoKernel(f"the writes of rank {lost[0]} to this GPU's memory do not arrive")


def _reachable_gpus(device: torch.device) -> set[str]:
    visible = (torch.device("cuda", index) for index in range(torch.cuda.device_count()))
    return {_rank_info(each).gpu for each in visible if each == device or links.has_native_atomics(device, each)}


def _most_bytes(made: Workspace, group: "ProcessGroup", device: torch.device) -> int:
    """The last size before the kernel first loses. A path takes as long as on its slowest rank."""
    gathered: list[Any] = groups.exchange(group, device, trials.times(made, group.group_name, device))
    slowest = [[max(path) for path in zip(*size, strict=True)] for size in zip(*gathered, strict=True)]
    wins = itertools.takewhile(lambda times: times[0] < times[1], slowest)
    most = [0, *trials.TIMED_BYTES][len(list(wins))]
    _log.info("process group %s uses torchweld's all-reduce kernel for up to %d bytes", group.group_name, most)
    return most
