"""The experts kernel. A program takes a tile of one expert's channels, and some of its pairs, through the whole depth.

A pair is a row and one of its choices. The grid is an upper bound that the host knows without reading the choices, and
programs that find no pairs end at once. Choices that name no expert count as one more expert, which gives zeros.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from torchweld._kernels.common.weights import Weight, load_tile, sum_scale
from torchweld._kernels.linear.kernel import add_product
from torchweld._kernels.matmul.kernel import WeightRows, add_codes_product, pick


@triton.jit
def _experts(ids: tl.tensor, shape: tl.tuple) -> tl.tensor:
    return tl.where((ids >= 0) & (ids < shape.experts), ids, shape.experts).to(tl.int32)


@triton.jit
def _among_few(chosen: tl.tensor, tile: tl.tensor, pair_count: tl.tensor, shape: tl.tuple) -> tl.tuple:
    """The tile's expert, its pairs and their number. Each pair has a tile, and the first of each run does the run."""
    every = tl.arange(0, shape.span)
    expert = _experts(tl.load(chosen + tile), shape)
    is_same = (every < pair_count) & (_experts(tl.load(chosen + every, every < pair_count, 0), shape) == expert)
    first = tl.sum((is_same & (every < tile)).to(tl.int32))
    places = tl.where(is_same, tl.cumsum(is_same.to(tl.int32), 0) - 1 - first, -1)
    pairs = tl.sum(tl.where(places[None, :] == tl.arange(0, shape.pairs)[:, None], every[None, :], 0), 1)
    return expert, pairs, tl.where(first % shape.pairs == 0, tl.max(places) + 1, 0)


@triton.jit
def _among_sorted(order: tl.tensor, bounds: tl.tensor, tile: tl.tensor, shape: tl.tuple) -> tl.tuple:
    """As `_among_few`. Expert e has the pairs of `order` from `bounds[e]` up to `bounds[e + 1]`."""
    every = tl.arange(0, shape.span)
    starts, ends = (
        tl.load(bounds + every, every <= shape.experts, 0),
        tl.load(bounds + every + 1, every <= shape.experts, 0),
    )
    tiles = tl.cdiv(ends - starts, shape.pairs)
    own_tile = tile - (tl.cumsum(tiles, 0) - tiles)
    is_own = (own_tile >= 0) & (own_tile < tiles)
    first = tl.sum(tl.where(is_own, starts + own_tile * shape.pairs, 0))
    count, places = tl.sum(tl.where(is_own, ends, 0)) - first, tl.arange(0, shape.pairs)
    return tl.sum(tl.where(is_own, every, 0)), tl.load(order + first + places, places < count, 0).to(tl.int32), count


@triton.jit
def _with_values(
    x: tl.tensor,
    rows: tl.tensor,
    weights: tl.tuple,
    which: tl.tensor,
    expert: tl.tensor,
    channels: tl.tensor,
    format: tl.tuple,
    shape: tl.tuple,
) -> tl.tensor:
    """fp32 [channels, pairs], for a packed weight."""
    top = expert * shape.width
    weight = Weight(
        pick(weights.codes, which) + top * format.stride,
        pick(weights.scales, which) + top * format.groups,
        pick(weights.zeros, which) + top * format.groups if format.has_zeros else 0,
        tl.load(pick(weights.global_scales, which) + expert) if format.has_global_scale else 1.0,
    )
    scale, inputs = sum_scale(weight, channels[:, None], format), tl.arange(0, shape.step)[:, None]
    x += rows[None, :] * shape.depth + inputs
    total = tl.zeros([shape.channels, shape.pairs], tl.float32)
    for done in tl.range(0, shape.depth, shape.step, num_stages=shape.stages):
        right = (
            tl.load(x + done) if shape.depth % shape.step == 0 else tl.load(x + done, done + inputs < shape.depth, 0.0)
        )
        left = load_tile(weight, channels, tl.zeros_like(channels) + done, format, shape.step)
        if right.dtype == tl.float32:
            total = tl.dot(left, right, total, input_precision="ieee")
        else:
            total = add_product(total, left, right)
    return total * scale


@triton.jit
def _with_codes(
    x: tl.tuple,
    rows: tl.tensor,
    weights: tl.tuple,
    which: tl.tensor,
    expert: tl.tensor,
    channels: tl.tensor,
    shape: tl.tuple,
) -> tl.tensor:
    """fp32 [channels, pairs], for 8-bit codes on both sides. `x` has the codes and their scales."""
    blocks = expert * tl.cdiv(shape.width, shape.block_rows) + channels // shape.block_rows
    codes = pick(weights.codes, which) + (expert * shape.width + channels) * shape.depth
    weight = WeightRows(codes, pick(weights.scales, which) + blocks * shape.groups, 1)
    own_codes, own_scales = x[0] + rows[None, :] * shape.depth, x[1] + rows * shape.input_groups
    total = tl.zeros([shape.channels, shape.pairs], shape.total_dtype)
    for step in tl.range(0, tl.cdiv(shape.depth, shape.step), num_stages=shape.stages):
        inputs = step * shape.step + tl.arange(0, shape.step)[:, None]
        if shape.depth % shape.step == 0:
            right = tl.load(own_codes + inputs)
        else:
            right = tl.load(own_codes + inputs, inputs < shape.depth, 0.0)
        of_group = tl.load(own_scales + step * (shape.input_groups > 1)) if shape.blocked else 1.0
        total = add_codes_product(total, weight, right, of_group, step, shape)
    if not shape.blocked:
        total = total.to(tl.float32) * tl.load(own_scales)[None, :] * tl.load(weight.scale)[:, None]
    return total


@triton.jit(repr=lambda kernel: kernel.constants["NAME"], do_not_specialize=["pair_count"])
def experts_kernel(
    x: tl.tensor,
    scale: "tl.tensor | None",
    routing: tl.tuple,  # the choices, or the pairs sorted by expert and each expert's bounds
    weights: tl.tuple,
    products: tl.tuple,
    pair_count: tl.int32,
    format: "tl.tuple | None",
    shape: tl.tuple,
    NAME: tl.constexpr,
    SOURCE_DIGEST: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    # Neighbouring programs share their pairs, and the next run of them may find the same expert in the L2 cache.
    ACROSS: tl.constexpr = (shape.width + shape.channels - 1) // shape.channels
    start, rest = tl.program_id(0) % ACROSS * shape.channels, tl.program_id(0) // ACROSS
    which, tile = rest % len(products), rest // len(products)
    if DEPENDENT_LAUNCH:
        gdc_wait()
        gdc_launch_dependents()
    if len(routing) == 1:
        expert, pairs, count = _among_few(routing[0], tile, pair_count, shape)
    else:
        expert, pairs, count = _among_sorted(routing[0], routing[1], tile, shape)
    if count <= 0:
        return

    # Places past the last pair or channel repeat a real one, which needs no mask.
    columns, rows = start + tl.arange(0, shape.channels), (pairs // shape.choices).to(tl.int64)
    channels = columns if shape.width % shape.channels == 0 else tl.minimum(columns, shape.width - 1)
    real = tl.minimum(expert, shape.experts - 1).to(tl.int64)
    if scale is None:
        total = _with_values(x, rows, weights, which, real, channels, format, shape)
    else:
        total = _with_codes((x, scale), rows, weights, which, real, channels, shape)

    product, stored = pick(products, which), (tl.arange(0, shape.pairs) < count)[:, None]
    if shape.width % shape.channels != 0:
        stored &= columns[None, :] < shape.width
    value = tl.trans(tl.where(expert < shape.experts, total, 0.0).to(product.dtype.element_ty))
    tl.store(product + pairs.to(tl.int64)[:, None] * shape.width + columns[None, :], value, stored)
