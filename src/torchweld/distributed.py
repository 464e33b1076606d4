"""Collectives for tensor-parallel models."""

import torch.distributed as dist
from torch import Tensor

from torchweld import _compat

__all__ = ["all_reduce"]


def all_reduce(x: Tensor, group: "dist.ProcessGroup | None" = None) -> Tensor:
    """The sum of `x` over the ranks of `group`, or of the default group, as a new tensor.

    Under torchweld's backend, it fuses with an RMSNorm that follows.
    """
    group = dist.group.WORLD if group is None else group
    if group is None:
        raise ValueError("all_reduce needs a process group; call torch.distributed.init_process_group first")
    if isinstance(group, int):
        raise ValueError("all_reduce was given a process group that this rank is not in")
    collectives = _compat.collectives
    return collectives.wait_tensor(collectives.all_reduce(x, "sum", group.group_name))
