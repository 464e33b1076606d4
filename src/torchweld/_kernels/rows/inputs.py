"""The first stage of the row kernel: read x, and add the residual if there is one."""

from typing import NamedTuple

import triton
import triton.language as tl

from torchweld._ir.operands import Operand
from torchweld._ir.specs import Add
from torchweld._kernels.common.launcher import Pointer
from torchweld._kernels.common.operands import Rows, as_rows, constants, load_rows, pointer, store_rows
from torchweld._kernels.common.steps import round_to

_UNUSED = tl.constexpr(None)


class Input(NamedTuple):
    x: Rows
    residual: Rows | None = None
    sum_out: Pointer | None = None
    round_sum: tl.constexpr = _UNUSED
    branch_scale: tl.constexpr = _UNUSED


def bind(x: Operand, add: Add[Operand] | None, outputs: dict[str, Operand]) -> Input:
    if add is None:
        return Input(as_rows(x))
    settings = constants(round_sum=add.round_sum, branch_scale=add.branch_scale)
    return Input(as_rows(x), as_rows(add.residual), pointer(outputs["residual"]), **settings)


@triton.jit
def read(reader: tl.tuple, tile: tl.tuple) -> tl.tensor:
    return add_residual(reader, load_rows(reader.x, tile), tile)


@triton.jit
def add_residual(reader: tl.tuple, v: tl.tensor, tile: tl.tuple) -> tl.tensor:
    if reader.sum_out is not None:
        if reader.branch_scale != 1:
            v = round_to(v * reader.branch_scale, reader.x.pointer.dtype.element_ty)
        v += load_rows(reader.residual, tile)
        if reader.round_sum:
            v = round_to(v, reader.sum_out.dtype.element_ty)
    return v


@triton.jit
def store_sum(reader: tl.tuple, v: tl.tensor, tile: tl.tuple, WIDTH: tl.constexpr) -> None:
    if reader.sum_out is not None:
        store_rows(reader.sum_out, v, tile, WIDTH)
