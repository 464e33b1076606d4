"""The path that works everywhere: the group's own all-reduce, and then the row op."""

import torch
from torch import Tensor

from torchweld import _compat
from torchweld._compat.distributed import group_by_name
from torchweld._ir.operands import Operand
from torchweld._ir.specs import AllReduceOp
from torchweld._ops.all_reduce import groups
from torchweld._ops.family import Plan
from torchweld._ops.rows import ROWS


def summed(x: Tensor, group: str) -> Tensor:
    started = _compat.collectives.all_reduce(x, "sum", group)
    try:
        return _compat.collectives.wait_tensor(started)
    except RuntimeError as error:
        raise groups.lost_rank(group_by_name(group), x.device, "the all-reduce") from error


def plan(op: AllReduceOp[Operand], device: torch.device) -> Plan:
    rows, first = ROWS.prepare(op.rows, device), op.rows.producer.x.index

    def run(*tensors: Tensor) -> list[Tensor]:
        reduced = summed(tensors[first], op.all_reduce.group)
        return rows(*tensors[:first], reduced, *tensors[first + 1 :]) + [reduced] * op.all_reduce.store_reduced

    return run
