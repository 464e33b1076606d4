"""The path that works everywhere: the group's own all-reduce, and then the row op."""

from dataclasses import replace

import torch
from torch import Tensor

from torchweld._ops import rows
from torchweld._ops.all_reduce import groups
from torchweld._specs import AllReduceOp


def run(op: AllReduceOp[Tensor]) -> dict[str, Tensor]:
    x, name = op.rows.producer.x, op.all_reduce.group
    started = torch.ops._c10d_functional.all_reduce(x, "sum", name)
    try:
        reduced = torch.ops._c10d_functional.wait_tensor(started)
    except RuntimeError as error:
        raise groups.lost_rank(groups.by_name(name), x.device, "the all-reduce") from error
    return rows.run(replace(op.rows, producer=replace(op.rows.producer, x=reduced))) | {"reduced": reduced}
