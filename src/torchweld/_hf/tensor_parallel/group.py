"""The ranks that run one model together."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from torchweld._ops.all_reduce.groups import lost_rank


@dataclass(frozen=True)
class TensorParallelGroup:
    group: Any  # a process group
    uses_nccl: bool  # gloo's collectives cannot be recorded in a CUDA graph

    @property
    def rank(self) -> int:
        return self.group.rank()

    @property
    def size(self) -> int:
        return self.group.size()

    def all_gather(self, value: Any) -> list[Any]:
        return all_gather(value, self.group)

    def broadcast(self, tensor: Tensor) -> Tensor:
        dist.broadcast(tensor, group=self.group, group_src=0)
        return tensor

    @contextlib.contextmanager
    def naming_lost_ranks(self) -> Iterator[None]:
        """gloo's own errors speak of sockets."""
        try:
            yield
        except RuntimeError as error:
            if "/gloo/" not in str(error):
                raise
            raise lost_rank(self.group, torch.device("cpu"), "a collective") from error


def all_gather(value: Any, group: Any) -> list[Any]:
    values: list[Any] = [None] * group.size()
    dist.all_gather_object(values, value, group)
    return values
