"""The path that works everywhere: the group's own all-reduce, and then the row op."""

from dataclasses import replace

from torch import Tensor

from torchweld import _compat
from torchweld._compat.distributed import group_by_name
from torchweld._ir.specs import AllReduceOp
from torchweld._ops import rows
from torchweld._ops.all_reduce import groups


def run(op: AllReduceOp[Tensor]) -> dict[str, Tensor]:
    x, name = op.rows.producer.x, op.all_reduce.group
    started = _compat.collectives.all_reduce(x, "sum", name)
    try:
        reduced = _compat.collectives.wait_tensor(started)
    except RuntimeError as error:
        raise groups.lost_rank(group_by_name(name), x.device, "the all-reduce") from error
    return rows.run(replace(op.rows, producer=replace(op.rows.producer, x=reduced))) | {"reduced": reduced}
