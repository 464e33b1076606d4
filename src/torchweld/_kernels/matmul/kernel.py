"""The matmul kernel. A program takes a tile of channels and tokens through the whole depth.

Channels take the tile's first axis, since tensor cores need 64 there and tokens may be few. Where that leaves too
few programs, a tile is folded: its rows hold fewer channels, each at several depths, and so do its columns with the
tokens. Only the blocks on the diagonal count, and their sum needs no second kernel and no atomics.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from torchweld._kernels.common.operands import Tile, store_rows
from torchweld._kernels.common.prefetch import prefetch_runs
from torchweld._kernels.common.producers import activate
from torchweld._kernels.common.steps import round_to


class WeightRows(NamedTuple):
    """Where each row of a tile finds its first codes and, with blocks, its first scale."""

    codes: tl.tensor
    scale: tl.tensor
    group_stride: tl.tensor


@triton.jit
def pick(choices: tl.tuple, which: tl.tensor) -> tl.tensor:
    picked = choices[0]
    for index in tl.static_range(1, len(choices)):
        picked = tl.where(which == index, choices[index], picked)
    return picked


@triton.jit
def locate(widths: tl.tuple, start: tl.tensor, CHANNELS: tl.constexpr) -> tl.tuple:
    """The weight and its channel, where all weights are laid end to end, each in whole tiles."""
    which = tl.cast(0, tl.int32)
    for index in tl.static_range(len(widths) - 1):
        is_past = (which == index) & (start >= widths[index])
        start -= tl.where(is_past, tl.cdiv(widths[index], CHANNELS) * CHANNELS, 0)
        which += is_past.to(tl.int32)
    return which, start


@triton.jit
def tile_channels(
    weights: tl.tuple, which: tl.tensor, start: tl.tensor, COUNT: tl.constexpr, shape: tl.tuple
) -> tl.tensor:
    """Past a weight's end, the last channel repeats, which needs no mask."""
    channels = start + tl.arange(0, COUNT) % shape.channels
    return tl.minimum(channels, pick(weights.widths, which) - 1) if shape.ragged else channels


@triton.jit
def _own_weight(weights: tl.tuple, which: tl.tensor, start: tl.tensor, shape: tl.tuple) -> tl.tuple:
    channels = tile_channels(weights, which, start, shape.folds * shape.channels, shape)
    fold = tl.arange(0, shape.folds * shape.channels) // shape.channels
    scale, group_stride = 0, 0
    if shape.blocked:
        group_stride = pick(weights.group_strides, which)
        offsets = channels // shape.block_channels * pick(weights.row_strides, which) + fold * group_stride
        scale = pick(weights.scales, which) + offsets
    codes = pick(weights.codes, which) + channels.to(tl.int64) * shape.depth + fold * shape.step
    return WeightRows(codes, scale, group_stride)


@triton.jit
def block_scale(weight: tl.tuple, step: tl.tensor) -> tl.tensor:
    return tl.load(weight.scale + step * weight.group_stride)


@triton.jit
def add_codes_product(
    total: tl.tensor, weight: tl.tuple, right: tl.tensor, scales: tl.tuple, step: tl.tensor, shape: tl.tuple
) -> tl.tensor:
    """With blocks, `scales` are the step's for each token and, if they are loaded already, for each channel."""
    columns = step * shape.step + tl.arange(0, shape.step)[None, :]
    if shape.depth % shape.step == 0:
        left = tl.load(weight.codes[:, None] + columns)
    else:
        left = tl.load(weight.codes[:, None] + columns, columns < shape.depth, 0.0)
    if shape.blocked:
        of_channel = scales[1] if len(scales) == 2 else block_scale(weight, step)
        total = tl.fma(tl.dot(left, right).to(tl.float32), scales[0][None, :] * of_channel[:, None], total)
    elif total.dtype == tl.int32:
        total = tl.dot(left, right, total, out_dtype=tl.int32)
    else:
        # Tensor cores keep about 14 bits of a sum of FP8 products. cuBLAS, too, adds runs of 128 in fp32.
        total = tl.dot(left, right, total, max_num_imprecise_acc=shape.step)
    return total


@triton.jit
def _scales_of_turn(of_groups: tl.tuple, own: tl.tuple, up: tl.tuple, first: tl.tensor, shape: tl.tuple) -> tl.tuple:
    """For each step of a turn of the loop, those of each weight. `of_groups` has the tokens' and their stride."""
    found = ()
    for index in tl.static_range(shape.steps):
        step = first + index * shape.folds
        if shape.blocked:
            of_group = tl.load(of_groups[0] + step * of_groups[1])
            found += (((of_group, block_scale(own, step)), (of_group, block_scale(up, step))),)
        else:
            found += (((), ()),)
    return found


@triton.jit
def _fetch_scale_and_bias(weights: tl.tuple, which: tl.tensor, start: tl.tensor, shape: tl.tuple) -> tl.tuple:
    channels, scale, bias = tile_channels(weights, which, start, shape.channels, shape)[:, None], 1.0, 0.0
    if shape.scaled:
        scale = tl.load(pick(weights.scales, which) + channels * pick(weights.row_strides, which))
    if shape.biased:
        bias = tl.load(pick(weights.biases, which) + channels)
    return scale, bias


@triton.jit
def diagonal_sum(total: tl.tensor, shape: tl.tuple) -> tl.tensor:
    """[channels, tokens], from a folded tile."""
    row_fold = tl.arange(0, total.shape[0])[:, None] // shape.channels
    column_fold = tl.arange(0, total.shape[1])[None, :] // shape.tokens
    diagonal = tl.where(row_fold == column_fold, total, 0)
    return tl.sum(tl.sum(tl.reshape(diagonal, [shape.folds, shape.channels, shape.folds, shape.tokens]), 2), 0)


@triton.jit
def _product(total: tl.tensor, of_token: tl.tensor, fetched: tl.tuple, shape: tl.tuple) -> tl.tensor:
    if shape.folds > 1:
        total = diagonal_sum(total, shape)
    if shape.scaled:
        total = total.to(tl.float32) * of_token[None, :] * fetched[0]
    return total + fetched[1].to(tl.float32) if shape.biased else total


@triton.jit(repr=lambda kernel: kernel.constants["NAME"], do_not_specialize=["token_count", "scale_group_stride"])
def matmul_kernel(
    codes: tl.tensor,
    scale: "tl.tensor | None",
    weights: tl.tuple,
    products: "tl.tuple | None",  # with an activation, the one place for its value
    activation: tl.tuple,
    sink: tl.tuple,
    token_count: tl.int32,
    scale_group_stride: tl.int32,
    finish: tl.constexpr,
    shape: tl.tuple,
    NAME: tl.constexpr,
    SOURCE_DIGEST: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    # Neighbouring programs share their channels, so that a weight is read from memory once.
    token_tiles = tl.cdiv(token_count, shape.tokens)
    first_token = tl.program_id(0) % token_tiles * shape.tokens
    start, which = tl.program_id(0) // token_tiles * shape.channels, tl.full([], 0, tl.int32)
    if not shape.activated:
        which, start = locate(weights.widths, start, shape.channels)
    own = _own_weight(weights, which, start, shape)
    up = _own_weight(weights, which + 1, start, shape) if shape.gated else own

    if DEPENDENT_LAUNCH:
        if shape.early_bytes > 0:
            for index in tl.static_range(2 if shape.gated else 1):
                rows = tile_channels(weights, which + index, start, shape.channels, shape).to(tl.int64)
                prefetch_runs(pick(weights.codes, which + index) + rows * shape.depth, shape.early_bytes)
        gdc_wait()
        gdc_launch_dependents()

    tokens = first_token + tl.arange(0, shape.tokens)
    is_token = tokens < token_count
    # Loaded here, so that their latency hides behind the weights'.
    scalar = None if sink.operand is None else tl.load(sink.operand).to(tl.float32)
    of_token = tl.load(scale + tokens * shape.scale_token_stride, is_token, 0.0) if shape.scaled else 1.0
    fetched = _fetch_scale_and_bias(weights, which, start, shape)
    fetched_up = _fetch_scale_and_bias(weights, which + 1, start, shape) if shape.gated else fetched

    folded = tl.arange(0, shape.folds * shape.tokens)
    fold, token = folded // shape.tokens, first_token + folded % shape.tokens
    exists = token < token_count
    codes += (token.to(tl.int64) * shape.depth + fold * shape.step)[None, :]
    total = tl.zeros([shape.folds * shape.channels, shape.folds * shape.tokens], shape.total_dtype)
    total_up = total
    STEPS: tl.constexpr = (shape.depth + shape.step - 1) // shape.step
    TURN: tl.constexpr = shape.steps * shape.folds
    of_groups = ()
    if shape.blocked:
        offsets = tl.minimum(token, token_count - 1) * shape.scale_token_stride + fold * scale_group_stride
        of_groups = (scale + offsets, scale_group_stride)
    coming = _scales_of_turn(of_groups, own, up, 0, shape)
    for first in tl.range(0, STEPS, TURN):
        # Scales are loaded a turn ahead, or each product would wait for them.
        scales, coming = coming, _scales_of_turn(of_groups, own, up, tl.minimum(first + TURN, STEPS - TURN), shape)
        for index in tl.static_range(shape.steps):
            step = first + index * shape.folds
            columns = step * shape.step + tl.arange(0, shape.step)[:, None]
            inside = exists[None, :] if shape.depth % shape.step == 0 else exists[None, :] & (columns < shape.depth)
            right = tl.load(codes + columns, inside, 0.0)
            total = add_codes_product(total, own, right, scales[index][0], step, shape)
            if shape.gated:
                total_up = add_codes_product(total_up, up, right, scales[index][1], step, shape)

    value, width = _product(total, of_token, fetched, shape), pick(weights.widths, which)
    rows, columns = tokens.to(tl.int64)[:, None], start + tl.arange(0, shape.channels)[None, :]
    stored = is_token[:, None] & (columns < width) if shape.ragged else is_token[:, None]
    if shape.activated:
        WIDTH: tl.constexpr = weights.widths[0]
        factor = round_to(_product(total_up, of_token, fetched_up, shape), shape.dtype) if shape.gated else 1.0
        value = tl.trans(activate(activation, round_to(value, shape.dtype), factor, (), WIDTH))
        value = tl.where(stored, value, 0.0) if shape.ragged else value
        # A token that does not exist starts past the row's end, and so stores no scales.
        tile = Tile(rows, columns, tl.where(is_token, start, WIDTH + shape.channels)[:, None], stored, token_count)
        if products is not None:
            store_rows(products[0], value, tile, WIDTH)
        finish(sink, scalar, value, None, tile, WIDTH)
    else:
        product = pick(products, which)
        tl.store(product + rows * width + columns, tl.trans(value.to(product.dtype.element_ty)), stored)
