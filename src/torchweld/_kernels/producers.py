"""Producers: device functions that yield columns of a row in fp32, rounded as eager code rounds them.

`produce(source, summary, row, columns, WIDTH, STORE)` yields zeros past the end of the row, and writes
its side outputs only if STORE. When `columns` is less than the whole row, `summary` is what
`summarize(source, row, WIDTH, BLOCK)` found; otherwise it is None.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from torchweld._kernels.operands import Rows, aligned, as_rows, load_row, round_to, triton_dtype
from torchweld._specs import AddRMSNorm, Producer, RMSNorm


class BoundProducer(NamedTuple):
    source: tuple[Any, ...]
    produce: Any
    summarize: Any = None


@triton.jit
def _unchanged(
    source: tl.tuple,
    summary: "tl.tensor | None",
    row: tl.tensor,
    columns: tl.tensor,
    WIDTH: tl.constexpr,
    STORE: tl.constexpr,
) -> tl.tensor:
    return load_row(source, row, columns, WIDTH)


def _bind_unchanged(rows: Producer[Tensor], outputs: dict[str, Tensor]) -> BoundProducer:
    return BoundProducer(as_rows(rows.x), _unchanged)


class _NormSource(NamedTuple):
    x: Rows
    weight: Tensor | None
    eps: float
    weight_offset: tl.constexpr
    normed_dtype: tl.constexpr
    dtype: tl.constexpr
    residual: Rows | None
    sum_out: Tensor | None
    round_sum: tl.constexpr


@triton.jit
def _norm_input(
    source: tl.tuple, row: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr, STORE: tl.constexpr
) -> tl.tensor:
    v = load_row(source.x, row, columns, WIDTH)
    if source.sum_out is not None:
        v += load_row(source.residual, row, columns, WIDTH)
        stored = v.to(source.sum_out.dtype.element_ty)
        if STORE:
            tl.store(source.sum_out + row * WIDTH + columns, stored, columns < WIDTH)
        if source.round_sum:
            v = stored.to(tl.float32)
    return v


@triton.jit
def _sum_of_squares(source: tl.tuple, row: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    squares = tl.zeros([BLOCK], tl.float32)
    for start in range(0, WIDTH, BLOCK):
        v = _norm_input(source, row, start + tl.arange(0, BLOCK), WIDTH, False)
        squares += v * v
    return tl.sum(squares)


@triton.jit
def _rms_norm(
    source: tl.tuple,
    summary: "tl.tensor | None",
    row: tl.tensor,
    columns: tl.tensor,
    WIDTH: tl.constexpr,
    STORE: tl.constexpr,
) -> tl.tensor:
    if source.weight is not None:
        weight = tl.load(source.weight + columns, columns < WIDTH, 0.0)
    v = _norm_input(source, row, columns, WIDTH, STORE)
    squares = tl.sum(v * v) if summary is None else summary
    value = round_to(v * tl.rsqrt(squares * (1.0 / WIDTH) + source.eps), source.normed_dtype)
    if source.weight is not None:
        weight = weight.to(tl.float32)
        if source.weight_offset != 0:
            weight += source.weight_offset
        value *= weight
    return round_to(value, source.dtype)


def _bind_rms_norm(norm: RMSNorm[Tensor], outputs: dict[str, Tensor]) -> BoundProducer:
    add = norm if isinstance(norm, AddRMSNorm) else None
    source = _NormSource(
        x=as_rows(norm.x),
        weight=None if norm.weight is None else aligned(norm.weight),
        eps=norm.eps,
        weight_offset=tl.constexpr(norm.weight_offset),
        normed_dtype=triton_dtype(norm.normed_dtype),
        dtype=triton_dtype(norm.dtype),
        residual=None if add is None else as_rows(add.residual),
        sum_out=outputs.get("residual"),
        round_sum=tl.constexpr(add is not None and add.round_sum),
    )
    return BoundProducer(source, _rms_norm, _sum_of_squares)


BINDERS: dict[type, Callable[[Any, dict[str, Tensor]], BoundProducer]] = {
    Producer: _bind_unchanged,
    RMSNorm: _bind_rms_norm,
    AddRMSNorm: _bind_rms_norm,
}
