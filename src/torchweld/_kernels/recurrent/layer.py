"""The parts of a Gated DeltaNet layer that decode and prefill share. Each rounds where transformers' code does."""

from typing import NamedTuple

import triton
import triton.language as tl

from torchweld._ir import recurrent
from torchweld._kernels.common.steps import round_to

NO_SLOT = tl.constexpr(recurrent.NO_SLOT)
TILE = tl.constexpr(recurrent.TILE_TOKENS)
_LOG_ROWS = tl.constexpr(recurrent.LOG_ROWS)
_L2_EPS = tl.constexpr(recurrent.L2_EPS)
_SPAN_FIELDS = tl.constexpr(len(recurrent.Span._fields))


class Span(NamedTuple):
    first: tl.tensor
    tokens: tl.tensor
    position: tl.tensor
    slot: tl.tensor
    before: tl.tensor
    logged: tl.tensor
    defers: tl.tensor


@triton.jit
def read_span(layer: tl.tuple, index: tl.tensor) -> tl.tuple:
    """Safe before the dependency wait, since no kernel writes to the table."""
    row = layer.spans + index * _SPAN_FIELDS
    first, slot = tl.load(row).to(tl.int64), tl.load(row + 3).to(tl.int64)
    return Span(first, tl.load(row + 1), tl.load(row + 2), slot, tl.load(row + 4), tl.load(row + 5), tl.load(row + 6))


@triton.jit
def state_of(layer: tl.tuple, span: tl.tuple, head: tl.tensor, shape: tl.tuple) -> tl.tensor:
    return layer.states + (span.slot * shape.value_heads + head) * (shape.key_size * shape.value_size)


@triton.jit
def log_of(layer: tl.tuple, span: tl.tuple, head: tl.tensor, shape: tl.tuple) -> tl.tensor:
    return layer.logs + (span.slot * shape.value_heads + head) * (_LOG_ROWS * shape.log_row)


@triton.jit
def ring_row(layer: tl.tuple, span: tl.tuple, position: tl.tensor, shape: tl.tuple) -> tl.tensor:
    """Where the convolution's input at `position` is kept."""
    return layer.conv_states + span.slot * (shape.taps * shape.channels) + position % shape.taps * shape.channels


@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    return 1.0 / (1.0 + tl.exp(-x))


@triton.jit
def activated(total: tl.tensor, shape: tl.tuple) -> tl.tensor:
    total = round_to(total, shape.dtype)
    return round_to(total * _sigmoid(total), shape.dtype)


@triton.jit
def unit_length(heads: tl.tensor) -> tl.tensor:
    return heads * tl.rsqrt(tl.sum(heads * heads, -1, keep_dims=True) + _L2_EPS)


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    """For a small power, 1 + power loses the digits that a slow decay is made of."""
    power = tl.exp(-tl.abs(x))
    series = power * (1.0 + power * (power * (1 / 3 - power * 0.25) - 0.5))
    return tl.where(x < 0, 0.0, x) + tl.where(power < 1 / 32, series, tl.log(1.0 + power))


@triton.jit
def gates(layer: tl.tuple, tokens: tl.tensor, head: tl.tensor, inside: tl.tensor) -> tl.tuple:
    """The logarithm of the decay, and how much of its correction a token writes. Both are 0 outside."""
    a = tl.load(layer.a.pointer + tokens * layer.a.stride + head, inside, 0.0).to(tl.float32)
    b = tl.load(layer.b.pointer + tokens * layer.b.stride + head, inside, 0.0)
    rate, bias = tl.load(layer.a_log + head).to(tl.float32), tl.load(layer.dt_bias + head).to(tl.float32)
    log_decay, beta = -tl.exp(rate) * _softplus(a + bias), round_to(_sigmoid(b.to(tl.float32)), b.dtype)
    return tl.where(inside, log_decay, 0.0), tl.where(inside, beta, 0.0)


@triton.jit
def gated_norm(heads: tl.tensor, weight: tl.tensor, gate: tl.tensor, shape: tl.tuple) -> tl.tensor:
    normed = heads * tl.rsqrt(tl.sum(heads * heads, -1, keep_dims=True) * (1 / shape.value_size) + shape.eps)
    weighted = round_to(round_to(normed, shape.dtype) * weight.to(tl.float32), shape.weighted_dtype)
    gate = gate.to(tl.float32)
    return weighted * (gate * _sigmoid(gate))
