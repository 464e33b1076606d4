"""Process groups and symmetric memory."""

import datetime
from typing import Any

import torch
import torch.distributed as dist


def group_by_name(name: Any) -> Any:
    return dist.distributed_c10d._resolve_process_group(name)


def store_of(group: Any) -> Any:
    return dist.distributed_c10d._get_process_group_store(group)


def timeout_of(group: Any, device: torch.device) -> datetime.timedelta:
    options = getattr(group._get_backend(device), "options", None)
    return getattr(options, "_timeout", dist.constants.default_pg_timeout)


def symmetric_memory() -> Any:
    return torch._C._distributed_c10d._SymmetricMemory
