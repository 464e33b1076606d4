"""Producers: device functions from the input `v` to the value, in fp32 but rounded as eager code rounds it.

fetch(source, tile)                             loads other operands, before anything waits for a load
term(source, v, sums, tile, WIDTH)              what to add up for the next of the row's sums
apply(source, v, fetched, sums, WIDTH)          the value
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import triton
import triton.language as tl

from torchweld._ir.formulas import reads_up
from torchweld._ir.operands import Operand
from torchweld._ir.specs import Activate, Activation, LayerNorm, Norm, Producer, RMSNorm
from torchweld._kernels.common.formulas import device_function
from torchweld._kernels.common.launcher import Pointer
from torchweld._kernels.common.operands import Rows, Runs, aligned, as_rows, as_runs, constants, load_after, load_runs
from torchweld._kernels.common.steps import follow, quotient, round_to


class BoundProducer(NamedTuple):
    source: tuple[Any, ...] | None
    fetch: Any
    apply: Any
    term: Any = None
    sums: int = 0
    operands: tuple[Rows, ...] = ()  # beside the input


@triton.jit
def _fetch_nothing(source: None, tile: tl.tuple) -> tl.tensor:
    return 0.0


@triton.jit
def _unchanged(source: None, v: tl.tensor, fetched: tl.tensor, sums: tl.tuple, WIDTH: tl.constexpr) -> tl.tensor:
    return v


class _NormSource(NamedTuple):
    weight: Pointer | Runs | None
    bias: Pointer | Runs | None
    eps: float
    square_dtype: tl.constexpr
    normed_dtype: tl.constexpr
    weighted_dtype: tl.constexpr
    dtype: tl.constexpr
    centered: tl.constexpr
    averages: tl.constexpr
    root_steps: tl.constexpr
    divides: tl.constexpr
    weight_steps: tl.constexpr
    weight_first: tl.constexpr
    modulates_weight: tl.constexpr
    modulates_bias: tl.constexpr
    has_weight: tl.constexpr  # Triton cannot compare a tuple with None
    has_bias: tl.constexpr


@triton.jit
def _fetch(operand: "tl.tensor | tl.tuple", tile: tl.tuple, MODULATES: tl.constexpr) -> tl.tensor:
    return load_runs(operand, tile) if MODULATES else tl.load(operand + tile.columns, tile.inside, 0.0)


@triton.jit
def fetch_weight_and_bias(source: tl.tuple, tile: tl.tuple) -> tl.tuple:
    weight = _fetch(source.weight, tile, source.modulates_weight) if source.has_weight else 1.0
    bias = _fetch(source.bias, tile, source.modulates_bias) if source.has_bias else 0.0
    return weight, bias


@triton.jit
def norm_term(source: tl.tuple, v: tl.tensor, sums: tl.tuple, tile: tl.tuple, WIDTH: tl.constexpr) -> tl.tensor:
    if source.centered and len(sums) == 0:
        term = v
    else:
        if source.centered:
            v = tl.where(tile.inside, v - sums[0] * (1.0 / WIDTH), 0.0)
        term = round_to(v * v, source.square_dtype)
    return term


@triton.jit
def normalize(source: tl.tuple, v: tl.tensor, fetched: tl.tuple, sums: tl.tuple, WIDTH: tl.constexpr) -> tl.tensor:
    if source.centered:
        v -= sums[0] * (1.0 / WIDTH)
    squares = sums[len(sums) - 1]
    root = follow(source.root_steps, squares * (1.0 / WIDTH) if source.averages else squares, source.eps)
    if source.has_weight:
        weight = follow(source.weight_steps, fetched[0].to(tl.float32), None)
    if source.weight_first:
        v = round_to(v * weight, source.normed_dtype)
    value = quotient(v, root, True) if source.divides else v * root
    if not source.weight_first:
        value = round_to(value, source.normed_dtype)
        if source.has_weight:
            value *= weight
    if source.has_bias:
        value = round_to(value, source.weighted_dtype) + fetched[1].to(tl.float32)
    return round_to(value, source.dtype)


def _bind_norm(norm: Norm[Operand]) -> BoundProducer:
    centered = isinstance(norm, LayerNorm)
    known = vars(norm) | {
        "centered": centered,
        "has_weight": norm.weight is not None,
        "has_bias": norm.bias is not None,
    }
    weight, bias = ((as_runs if name in norm.modulations else aligned)(vars(norm)[name]) for name in ("weight", "bias"))
    source = _NormSource(weight, bias, norm.eps, **constants(**{name: known[name] for name in _NormSource._fields[3:]}))
    return BoundProducer(source, fetch_weight_and_bias, normalize, norm_term, sums=1 + centered)


class _ActivationSource(NamedTuple):
    up: Rows | None
    function: tl.constexpr
    has_up: tl.constexpr
    gated: tl.constexpr  # `up` multiplies the function's result
    inner_dtype: tl.constexpr
    activated_dtype: tl.constexpr
    dtype: tl.constexpr
    lead: tl.constexpr  # the columns that pass unchanged


@triton.jit
def activate(source: tl.tuple, v: tl.tensor, up: tl.tensor, sums: tl.tuple, WIDTH: tl.constexpr) -> tl.tensor:
    value = round_to(source.function(round_to(v, source.inner_dtype), up), source.activated_dtype)
    return round_to(value * up if source.gated else value, source.dtype)


@triton.jit
def _fetch_up(source: tl.tuple, tile: tl.tuple) -> tl.tuple:
    return load_after(source.up, tile, source.lead) if source.has_up else 1.0, tile.columns


@triton.jit
def _activate_row(source: tl.tuple, v: tl.tensor, fetched: tl.tuple, sums: tl.tuple, WIDTH: tl.constexpr) -> tl.tensor:
    value = activate(source, v, fetched[0], sums, WIDTH)
    return tl.where(fetched[1] < source.lead, v, value) if source.lead > 0 else value


def activation_source(
    spec: Activation[Operand] | Activate, is_gated: bool, up: Rows | None = None, lead: int = 0
) -> tuple[Any, ...]:
    """Without `up`, for a kernel that computes that itself."""
    return _ActivationSource(
        up,
        **constants(function=device_function(spec.function), lead=lead),
        **constants(has_up=is_gated, gated=is_gated and not reads_up(spec.function)),
        **constants(inner_dtype=spec.inner_dtype, activated_dtype=spec.activated_dtype, dtype=spec.dtype),
    )


def _bind_activation(spec: Activation[Operand]) -> BoundProducer:
    up = None if spec.up is None else as_rows(spec.up)
    source = activation_source(spec, up is not None, up, 0 if spec.lead is None else spec.lead.shape[-1])
    return BoundProducer(source, _fetch_up, _activate_row, operands=() if up is None else (up,))


BINDERS: dict[type, Callable[[Any], BoundProducer]] = {
    Producer: lambda rows: BoundProducer(None, _fetch_nothing, _unchanged),
    RMSNorm: _bind_norm,
    LayerNorm: _bind_norm,
    Activation: _bind_activation,
}
