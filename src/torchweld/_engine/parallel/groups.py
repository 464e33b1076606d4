"""Makes the process groups of tensor-parallel ranks."""

import atexit
import datetime
import os
import weakref
from typing import Any

import torch
import torch.distributed as dist

from torchweld._hf.tensor_parallel.group import TensorParallelGroup, all_gather

TIMEOUT = datetime.timedelta(minutes=10)  # long enough for one rank to load or compile while the others wait
_LAUNCHER_VARIABLES = {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"}

_groups: weakref.WeakKeyDictionary[Any, dict[tuple[int, torch.device], "TensorParallelGroup"]] = (
    weakref.WeakKeyDictionary()
)
runners: weakref.WeakSet[Any] = weakref.WeakSet()  # those whose CUDA graphs may hold collectives


def is_launched() -> bool:
    """Whether this process is one of several ranks already, as under torchrun."""
    if dist.is_initialized():
        return dist.get_world_size() > 1
    return _LAUNCHER_VARIABLES.issubset(os.environ) and int(os.environ["WORLD_SIZE"]) > 1


def _connect() -> None:
    """Makes the default process group, unless the program has one."""
    if not dist.is_initialized():
        dist.init_process_group("gloo", timeout=TIMEOUT)
        atexit.register(_disconnect)


def _disconnect() -> None:
    for runner in runners:  # NCCL would wait for ever for the CUDA graphs that use it
        runner.drop_graphs()
    if dist.is_initialized():
        dist.destroy_process_group()


def is_first_process() -> bool:
    _connect()
    return dist.get_rank() == 0


def from_first_process(value: Any) -> Any:
    _connect()
    dist.broadcast_object_list(holder := [value])
    return holder[0]


def own_device(device: torch.device) -> torch.device:
    """A launched rank's GPU goes by its place on its node, unless `device` names one."""
    if device.type != "cuda" or device.index is not None:
        return device
    index, count = int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())), torch.cuda.device_count()
    if index >= count:
        raise ValueError(f"local rank {index} needs a GPU of its own, but PyTorch sees {count}")
    return torch.device("cuda", index)


def join(size: int, device: torch.device) -> TensorParallelGroup:
    """All ranks call it. Each run of `size` ranks is a group, which later models share."""
    _connect()
    if (world := dist.get_world_size()) % size:
        raise ValueError(f"tensor_parallel_size={size} does not divide the {world} processes that were launched")
    known = _groups.setdefault(dist.group.WORLD, {})
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if (size, device) not in known:
        uses_nccl = device.type == "cuda" and dist.is_nccl_available() and not _any_share_a_gpu(device)
        # Without `device_id`, newer NCCL groups take the GPU that has their rank's number.
        backend, device_id = ("cpu:gloo,cuda:nccl", device) if uses_nccl else ("gloo", None)
        runs = (list(range(first, first + size)) for first in range(0, world, size))
        made = [dist.new_group(ranks, TIMEOUT, backend, device_id=device_id) for ranks in runs]
        known[size, device] = TensorParallelGroup(made[dist.get_rank() // size], uses_nccl)
    return known[size, device]


def _any_share_a_gpu(device: torch.device) -> bool:
    """NCCL refuses that."""
    everyone = dist.new_group(timeout=TIMEOUT, backend="gloo")
    gpus = all_gather(str(torch.cuda.get_device_properties(device).uuid), everyone)
    return len(set(gpus)) < len(gpus)
