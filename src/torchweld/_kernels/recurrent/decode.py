"""A decode step of Gated DeltaNet in one kernel. A program takes one value head of one token."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from torchweld._kernels.common.prefetch import prefetch_range
from torchweld._kernels.common.steps import round_to
from torchweld._kernels.recurrent.layer import (
    NO_SLOT,
    activated,
    gated_norm,
    gates,
    log_of,
    read_span,
    ring_row,
    state_of,
    unit_length,
)


@triton.jit
def _convolve(layer: tl.tuple, span: tl.tuple, channels: tl.tensor, inside: tl.tensor, shape: tl.tuple) -> tl.tuple:
    """The token's own input, and the sum."""
    new = tl.load(layer.qkv.pointer + span.first * layer.qkv.stride + channels, inside, 0.0)
    total = tl.zeros(channels.shape, tl.float32)
    for tap in tl.static_range(shape.taps):
        value = new
        if tap < shape.taps - 1:
            position = span.position + (tap + 1 - shape.taps)
            value = tl.load(ring_row(layer, span, position, shape) + channels, inside & (position >= 0), 0.0)
        weight = tl.load(layer.conv_weight + channels * shape.taps + tap, inside, 0.0)
        total = tl.fma(value.to(tl.float32), weight.to(tl.float32), total)
    if layer.conv_bias is not None:
        total += tl.load(layer.conv_bias + channels, inside, 0.0).to(tl.float32)
    return new, total


@triton.jit
def _read_update(log: tl.tensor, index: tl.tensor, rows: tl.tensor, shape: tl.tuple) -> tl.tuple:
    """The key, the correction and the decay."""
    keys, values, exists = tl.arange(0, shape.key_block), tl.arange(0, shape.value_block), index < rows
    row = log + index * shape.log_row
    key = tl.load(row + keys, exists & (keys < shape.key_size), 0.0)
    correction = tl.load(row + shape.key_size + values, exists & (values < shape.value_size), 0.0)
    return key, correction, tl.load(row + shape.key_size + shape.value_size, exists, 1.0)


@triton.jit
def _step(layer: tl.tuple, span: tl.tuple, head: tl.tensor, shape: tl.tuple) -> tl.tensor:
    """Loads come before the first reduction, whose barrier would keep them from overlapping."""
    keys, values = tl.arange(0, shape.key_block), tl.arange(0, shape.value_block)
    is_key, is_value = keys < shape.key_size, values < shape.value_size
    sharers: tl.constexpr = shape.value_heads // shape.key_heads
    # The query and the key are one vector. Triton would convolve a shorter one again in every thread that reads it.
    both = tl.arange(0, 2 * shape.key_block)
    qk_channels = (
        both // shape.key_block * shape.key_heads + head // sharers
    ) * shape.key_size + both % shape.key_block
    is_qk = both % shape.key_block < shape.key_size
    columns = head * shape.value_size + values
    v_channels = 2 * shape.key_heads * shape.key_size + columns
    places = state_of(layer, span, head, shape) + keys[:, None] * shape.value_size + values[None, :]
    inside = is_key[:, None] & is_value[None, :]

    state = tl.load(places, inside & (span.position > 0), 0.0)
    log = log_of(layer, span, head, shape)
    update = _read_update(log, 0, span.logged, shape)
    gate = tl.load(layer.gate.pointer + span.first * layer.gate.stride + columns, is_value, 0.0)
    weight = tl.load(layer.norm_weight + values, is_value, 0.0)
    new_qk, qk = _convolve(layer, span, qk_channels, is_qk, shape)
    new_v, v = _convolve(layer, span, v_channels, is_value, shape)
    log_decay, beta = gates(layer, span.first, head, span.tokens > 0)

    # No program reads this row of the ring, so those that share a key head need not wait for each other.
    newest = ring_row(layer, span, span.position, shape)
    tl.store(newest + qk_channels, new_qk, is_qk & (head % sharers == 0))
    tl.store(newest + v_channels, new_v, is_value)

    q, k = tl.split(unit_length(activated(qk, shape).reshape(2, shape.key_block)).T)
    for index in range(span.logged):  # with the roundings below, so that no bit depends on when a state was stored
        following = _read_update(log, index + 1, span.logged, shape)
        state = tl.fma(update[0][:, None], update[1][None, :], state * update[2])
        update = following
    decay = tl.exp(log_decay)
    state *= decay
    correction = (activated(v, shape) - tl.sum(state * k[:, None], 0)) * beta
    state = tl.fma(k[:, None], correction[None, :], state)
    if span.defers != 0:
        log += span.logged * shape.log_row
        tl.store(log + keys, k, is_key)
        tl.store(log + shape.key_size + values, correction, is_value)
        tl.store(log + shape.key_size + shape.value_size, decay)
    else:
        tl.store(places, state, inside)
    return gated_norm(round_to(tl.sum(state * q[:, None], 0) * shape.scale, shape.dtype), weight, gate, shape)


@triton.jit(repr=lambda kernel: kernel.constants["NAME"])
def decode_kernel(
    layer: tl.tuple,
    output: tl.tensor,
    shape: tl.tuple,
    NAME: tl.constexpr,
    SOURCE_DIGEST: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    token, head = tl.program_id(0) // shape.value_heads, tl.program_id(0) % shape.value_heads
    span, values = read_span(layer, token), tl.arange(0, shape.value_block)
    if DEPENDENT_LAUNCH:
        if span.slot != NO_SLOT:
            size = tl.full([], shape.key_size * shape.value_size, tl.int32)
            prefetch_range(state_of(layer, span, head, shape), size)
        if span.logged > 0:
            prefetch_range(log_of(layer, span, head, shape), span.logged * shape.log_row)
        gdc_wait()
        gdc_launch_dependents()
    places = output + tl.program_id(0).to(tl.int64) * shape.value_size + values
    if span.slot == NO_SLOT:
        tl.store(places, 0.0, values < shape.value_size)
    else:
        tl.store(places, _step(layer, span, head, shape), values < shape.value_size)
