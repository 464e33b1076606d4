"""The first stage of the row kernel: read x, and add the residual or join the leading columns if there are any."""

from typing import NamedTuple

import triton
import triton.language as tl

from torchweld._ir.operands import Operand
from torchweld._ir.specs import Add
from torchweld._kernels.common.launcher import Pointer
from torchweld._kernels.common.operands import (
    Rows,
    Runs,
    Tile,
    as_rows,
    as_runs,
    constants,
    load_after,
    load_rows,
    load_runs,
    pointer,
    store_rows,
)
from torchweld._kernels.common.steps import round_to

_UNUSED, _NO_COLUMNS = tl.constexpr(None), tl.constexpr(0)


class Input(NamedTuple):
    x: Rows
    residual: Rows | None = None
    sum_out: Pointer | None = None
    gate: Runs | None = None
    lead: Rows | None = None
    round_sum: tl.constexpr = _UNUSED
    branch_scale: tl.constexpr = _UNUSED
    gated: tl.constexpr = _UNUSED
    gated_dtype: tl.constexpr = _UNUSED
    lead_width: tl.constexpr = _NO_COLUMNS


def bind(x: Operand, add: Add[Operand] | None, lead: Operand | None, outputs: dict[str, Operand]) -> Input:
    if lead is not None:
        return Input(as_rows(x), lead=as_rows(lead), lead_width=tl.constexpr(lead.shape[-1]))
    if add is None:
        return Input(as_rows(x))
    gate = None if add.gate is None else as_runs(add.gate)
    settings = constants(round_sum=add.round_sum, branch_scale=add.branch_scale, gated_dtype=add.gated_dtype)
    settings |= constants(gated=gate is not None)
    return Input(as_rows(x), as_rows(add.residual), pointer(outputs["residual"]), gate, **settings)


@triton.jit
def read(reader: tl.tuple, tile: tl.tuple) -> tl.tensor:
    v = load_after(reader.x, tile, reader.lead_width)
    if reader.lead_width > 0:
        leads = tile.columns < reader.lead_width
        v = tl.where(leads, load_rows(reader.lead, Tile(tile.rows, tile.columns, 0, leads, 0)), v)
    return add_residual(reader, v, tile)


@triton.jit
def add_residual(reader: tl.tuple, v: tl.tensor, tile: tl.tuple) -> tl.tensor:
    if reader.sum_out is not None:
        if reader.branch_scale != 1:
            v = round_to(v * reader.branch_scale, reader.x.pointer.dtype.element_ty)
        if reader.gated:
            v = round_to(v * load_runs(reader.gate, tile).to(tl.float32), reader.gated_dtype)
        v += load_rows(reader.residual, tile)
        if reader.round_sum:
            v = round_to(v, reader.sum_out.dtype.element_ty)
    return v


@triton.jit
def store_sum(reader: tl.tuple, v: tl.tensor, tile: tl.tuple, WIDTH: tl.constexpr) -> None:
    if reader.sum_out is not None:
        store_rows(reader.sum_out, v, tile, WIDTH)
