"""What the ops need of a process group beside its collectives."""

import json
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from torchweld._compat.distributed import store_of, timeout_of

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


def lost_rank(group: "ProcessGroup", device: torch.device, place: str) -> RuntimeError:
    return dist.DistError(
        f"rank {group.rank()} of {group.size()} could not finish {place}: another rank has died, or has not "
        f"come within the group's timeout of {timeout_of(group, device).total_seconds():g} s"
    )


def exchange(group: "ProcessGroup", device: torch.device, value: Any) -> list[Any]:
    """Each rank's JSON `value`. It goes through the group's store, since a collective could pair with a user's."""
    store, rank = store_of(group), group.rank()
    try:
        turn = store.add(f"torchweld/turns/{rank}", 1)
        keys = [f"torchweld/{turn}/{other}" for other in range(group.size())]
        store.set(keys[rank], json.dumps(value))
        store.wait(keys, timeout_of(group, device))
        return [json.loads(store.get(key)) for key in keys]
    except RuntimeError as error:
        raise lost_rank(group, device, "the set-up of the fused all-reduce, which every rank must compile") from error
