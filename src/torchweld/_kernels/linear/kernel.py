"""The linear kernel, and one that unpacks a weight for cuBLAS.

A program takes a tile of channels and tokens through the whole depth, and tiles are folded as in `matmul/kernel.py`.
Here the rows are decoded on their way, so folding also spreads that work over more threads.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from torchweld._kernels.common.prefetch import prefetch_runs
from torchweld._kernels.common.producers import activate
from torchweld._kernels.common.steps import round_to
from torchweld._kernels.common.weights import Weight, block_scale, load_tile, sum_scale
from torchweld._kernels.matmul.kernel import diagonal_sum, locate, pick, tile_channels


@triton.jit
def _weight(weights: tl.tuple, which: tl.tensor, format: tl.tuple) -> tl.tuple:
    scales = 0 if format.bits == 16 else pick(weights.scales, which)
    zeros = pick(weights.zeros, which) if format.has_zeros else 0
    global_scale = tl.load(pick(weights.global_scales, which)) if format.has_global_scale else 1.0
    return Weight(pick(weights.codes, which), scales, zeros, global_scale)


@triton.jit
def _fetch_scale_and_bias(
    weights: tl.tuple, weight: tl.tuple, which: tl.tensor, start: tl.tensor, format: tl.tuple, shape: tl.tuple
) -> tl.tuple:
    channels = tile_channels(weights, which, start, shape.channels, shape)[:, None]
    bias = tl.load(pick(weights.biases, which) + channels) if shape.biased else 0.0
    return sum_scale(weight, channels, format), bias


@triton.jit
def add_product(total: tl.tensor, left: tl.tensor, right: tl.tensor, scale: tl.tensor = 1.0) -> tl.tensor:
    """The sum is made outside the dot, so Triton waits for that within the step. It would fold a plain `+` back in.

    Otherwise Triton 3.6 decodes the next tile into registers that an H100's tensor cores have yet to read.
    """
    return tl.fma(tl.dot(left, right, input_precision="ieee"), scale, total)


@triton.jit
def _add_tile(
    total: tl.tensor, weight: tl.tuple, channels: tl.tensor, starts: tl.tensor, right: tl.tensor, format: tl.tuple
) -> tl.tensor:
    left = load_tile(weight, channels, starts, format, right.shape[0])
    if format.bits == 16:  # the tensor cores read these from shared memory
        total = tl.dot(left, right, total, input_precision="ieee")
    else:
        total = add_product(total, left, right, block_scale(weight, channels, starts, format))
    return total


@triton.jit
def _product(total: tl.tensor, fetched: tl.tuple, shape: tl.tuple) -> tl.tensor:
    total = (diagonal_sum(total, shape) if shape.folds > 1 else total) * fetched[0]
    return total + fetched[1].to(tl.float32) if shape.biased else total


@triton.jit(repr=lambda kernel: kernel.constants["NAME"], do_not_specialize=["token_count"])
def linear_kernel(
    x: tl.tensor,
    weights: tl.tuple,
    products: tl.tuple,  # with an activation, the one place for its value
    activation: "tl.tuple | None",
    token_count: tl.int32,
    format: tl.tuple,
    shape: tl.tuple,
    NAME: tl.constexpr,
    SOURCE_DIGEST: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    # Neighbouring programs share their channels, so that a weight is read from memory once.
    token_tiles = tl.cdiv(token_count, shape.tokens)
    first_token = tl.program_id(0) % token_tiles * shape.tokens
    start, which = tl.program_id(0) // token_tiles * shape.channels, tl.full([], 0, tl.int32)
    if not shape.gated:
        which, start = locate(weights.widths, start, shape.channels)
    SPAN: tl.constexpr = format.depth // shape.splits
    first_input = tl.program_id(1) * SPAN if shape.splits > 1 else 0

    if DEPENDENT_LAUNCH:
        if shape.early_bytes > 0:
            for index in tl.static_range(2 if shape.gated else 1):
                early = tile_channels(weights, which + index, start, shape.channels, shape).to(tl.int64)
                early = early * format.stride + first_input // (1 if format.bits == 16 else 32 // format.bits)
                prefetch_runs(pick(weights.codes, which + index) + early, shape.early_bytes)
        gdc_wait()
        gdc_launch_dependents()

    # Loaded here, so that their latency hides behind the weights'.
    own = _weight(weights, which, format)
    up = _weight(weights, which + 1, format) if shape.gated else own
    fetched = _fetch_scale_and_bias(weights, own, which, start, format, shape)
    fetched_up = _fetch_scale_and_bias(weights, up, which + 1, start, format, shape) if shape.gated else fetched

    channels = tile_channels(weights, which, start, shape.folds * shape.channels, shape)
    row_starts = tl.arange(0, shape.folds * shape.channels) // shape.channels * shape.step
    folded = tl.arange(0, shape.folds * shape.tokens)
    token = (first_token + folded % shape.tokens)[None, :]
    inputs = (folded // shape.tokens * shape.step)[None, :] + tl.arange(0, shape.step)[:, None]
    x += token.to(tl.int64) * format.depth + inputs
    total = tl.zeros([shape.folds * shape.channels, shape.folds * shape.tokens], tl.float32)
    total_up = total
    for passed in tl.range(0, SPAN, shape.folds * shape.step, num_stages=shape.stages):
        done = first_input + passed
        starts, inside = done + row_starts, token < token_count
        if format.depth % (shape.folds * shape.step) != 0:  # a fold past the end repeats the last tile, against zeros
            if format.bits < 16:  # values are masked instead, since an infinite one would give NaN
                starts = tl.minimum(starts, (format.depth - 1) // shape.step * shape.step)
            inside &= done + inputs < format.depth
        right = tl.load(x + done, inside, 0.0)
        total = _add_tile(total, own, channels, starts, right, format)
        if shape.gated:
            total_up = _add_tile(total_up, up, channels, starts, right, format)

    value, width = _product(total, fetched, shape), pick(weights.widths, which)
    if shape.activated:
        factor = round_to(_product(total_up, fetched_up, shape), format.dtype) if shape.gated else 1.0
        value = activate(activation, round_to(value, format.dtype), factor, (), 0)
    tokens, columns = first_token + tl.arange(0, shape.tokens)[:, None], start + tl.arange(0, shape.channels)[None, :]
    stored = (tokens < token_count) & (columns < width) if shape.ragged else tokens < token_count
    product, rows = pick(products, which), tokens.to(tl.int64) * shape.splits + tl.program_id(1)
    tl.store(product + rows * width + columns, tl.trans(value.to(product.dtype.element_ty)), stored)


@triton.jit(repr=lambda kernel: kernel.constants["NAME"])
def reduce_kernel(
    partials: tl.tuple,  # fp32 [tokens, splits, channels]
    weights: tl.tuple,
    products: tl.tuple,
    SPLITS: tl.constexpr,
    CHANNELS: tl.constexpr,
    NAME: tl.constexpr,
    SOURCE_DIGEST: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """Sums the splits of one token, in order."""
    which, start = locate(weights.widths, tl.program_id(0) * CHANNELS, CHANNELS)
    token, width, columns = tl.program_id(1), pick(weights.widths, which), start + tl.arange(0, CHANNELS)
    if DEPENDENT_LAUNCH:
        gdc_wait()
        gdc_launch_dependents()
    total, inside = tl.zeros([CHANNELS], tl.float32), columns < width
    for split in tl.static_range(SPLITS):
        total += tl.load(pick(partials, which) + (token * SPLITS + split) * width + columns, inside)
    if weights.biases is not None:
        total += tl.load(pick(weights.biases, which) + columns, inside).to(tl.float32)
    tl.store(pick(products, which) + token * width + columns, total, inside)


@triton.jit(repr=lambda kernel: kernel.constants["NAME"], do_not_specialize=["first", "count"])
def unpack_kernel(
    weights: tl.tuple,
    values: tl.tensor,
    first: tl.int32,
    count: tl.int32,
    format: tl.tuple,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    NAME: tl.constexpr,
    SOURCE_DIGEST: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """Writes `count` channels of one weight, from the `first`. Its neighbours are cuBLAS's, so it starts in turn."""
    ACROSS: tl.constexpr = (format.depth + WIDTH - 1) // WIDTH
    rows, start = tl.program_id(0) // ACROSS * ROWS + tl.arange(0, ROWS), tl.program_id(0) % ACROSS * WIDTH
    channels, starts = first + tl.minimum(rows, count - 1), tl.full([ROWS], start, tl.int32)
    tile = load_tile(_weight(weights, 0, format), channels, starts, format, WIDTH)
    columns = start + tl.arange(0, WIDTH)[None, :]
    inside = (rows[:, None] < count) & (columns < format.depth)
    tl.store(values + rows.to(tl.int64)[:, None] * format.depth + columns, tile, inside)
