"""The experts kernels. A program takes a tile of channels through the whole depth, for gate and up at once.

Each grid is an upper bound that the host knows without reading the choices.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from torchweld._kernels.common.operands import Tile, store_rows
from torchweld._kernels.experts.products import Columns, Rows, biased, gated, load_bias, multiply, weighted
from torchweld._kernels.experts.sort import find_tile, named_experts


@triton.jit
def _channels(start: tl.tensor, COUNT: tl.constexpr, shape: tl.tuple) -> tl.tensor:
    """Past the last channel it repeats, which needs no mask."""
    channels = start + tl.arange(0, COUNT) % shape.channels
    return channels if shape.width % shape.channels == 0 else tl.minimum(channels, shape.width - 1)


@triton.jit
def _store(
    products: tl.tuple, is_named: tl.tensor, tile: tl.tuple, ending: tl.tuple, finish: tl.constexpr, shape: tl.tuple
) -> None:
    """`products` are [pairs, channels], for the first stack and the second."""
    products = tl.where(is_named, products[0], 0.0), tl.where(is_named, products[1], 0.0)
    if not shape.activated:
        for index in tl.static_range(len(ending.results)):
            store_rows(ending.results[index], products[index], tile, shape.width)
    else:
        value = gated(ending.gating, products[0], products[1], shape.stacks == 2)
        value = value if shape.width % shape.channels == 0 else tl.where(tile.inside, value, 0.0)
        if len(ending.results) == 1:
            store_rows(ending.results[0], value, tile, shape.width)
        operand = None if ending.sink.operand is None else tl.load(ending.sink.operand).to(tl.float32)
        finish(ending.sink, operand, value, None, tile, shape.width)


@triton.jit
def _run_tile(
    x: tl.tuple,
    stacks: tl.tuple,
    found: tl.tuple,
    start: tl.tensor,
    ending: tl.tuple,
    pair_count: tl.tensor,
    finish: tl.constexpr,
    format: "tl.tuple | None",
    shape: tl.tuple,
    PAIRS: tl.constexpr,
) -> None:
    expert, first, count = found
    exist, channels = tl.arange(0, PAIRS) < count, _channels(start, shape.channels, shape)
    pairs, real = tl.load(first + tl.arange(0, PAIRS), exist, 0), tl.minimum(expert, shape.experts - 1).to(tl.int64)
    rows = Rows(real + tl.zeros([shape.channels], tl.int64), channels, tl.zeros_like(channels))
    columns = Columns((pairs // shape.sharing).to(tl.int64), exist, tl.zeros_like(pairs))
    totals = multiply(x, stacks, rows, columns, tl.where(expert < shape.experts, shape.depth, 0), format, shape)
    own, up = stacks[0], stacks[shape.stacks - 1]
    products = (
        biased(tl.trans(totals[0]), load_bias(own, real, channels[None, :]), own, shape.dtype),
        biased(tl.trans(totals[1]), load_bias(up, real, channels[None, :]), up, shape.dtype),
    )
    across = start + tl.arange(0, shape.channels)[None, :]
    stored = exist[:, None] if shape.width % shape.channels == 0 else exist[:, None] & (across < shape.width)
    # A pair that does not exist starts past the row's end, and so stores no scales.
    starts = tl.where(exist, start, shape.width + shape.channels)[:, None]
    tile = Tile(pairs.to(tl.int64)[:, None], across, starts, stored, pair_count)
    _store(products, expert < shape.experts, tile, ending, finish, shape)


@triton.jit(repr=lambda kernel: kernel.constants["NAME"], do_not_specialize=["pair_count"])
def grouped_kernel(
    x: tl.tuple,
    stacks: tl.tuple,
    order: tl.tensor,
    ending: tl.tuple,
    pair_count: tl.int32,
    finish: tl.constexpr,
    format: "tl.tuple | None",
    shape: tl.tuple,
    NAME: tl.constexpr,
    SOURCE_DIGEST: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """A tile has some of one expert's pairs. Programs that find none end at once."""
    # Neighbouring programs share their pairs, and the next run of them may find the same expert in the L2 cache.
    ACROSS: tl.constexpr = (shape.width + shape.channels - 1) // shape.channels
    start = tl.program_id(0) % ACROSS * shape.channels
    if DEPENDENT_LAUNCH:
        gdc_wait()
        gdc_launch_dependents()
    found = find_tile(order, tl.program_id(0) // ACROSS, shape)
    if found[2] > shape.tail:
        _run_tile(x, stacks, found, start, ending, pair_count, finish, format, shape, shape.pairs)
    elif shape.tail > 0 and found[2] > 0:
        _run_tile(x, stacks, found, start, ending, pair_count, finish, format, shape, shape.tail)


@triton.jit
def _own_sums(total: tl.tensor, shape: tl.tuple) -> tl.tensor:
    """[slots, channels]. Each run of rows has one column of its own."""
    is_own = tl.arange(0, total.shape[0])[:, None] // shape.channels == tl.arange(0, total.shape[1])[None, :]
    return tl.sum(tl.reshape(tl.sum(tl.where(is_own, total, 0.0), 1), [shape.pairs, shape.folds, shape.channels]), 1)


@triton.jit
def _real(ids: tl.tensor, shape: tl.tuple) -> tl.tensor:
    return tl.minimum(named_experts(ids, shape.experts), shape.experts - 1).to(tl.int64)


@triton.jit(repr=lambda kernel: kernel.constants["NAME"], do_not_specialize=["pair_count"])
def few_kernel(
    x: tl.tuple,
    stacks: tl.tuple,
    chosen: tl.tensor,
    ending: tl.tuple,
    pair_count: tl.int32,
    finish: tl.constexpr,
    format: "tl.tuple | None",
    shape: tl.tuple,
    NAME: tl.constexpr,
    SOURCE_DIGEST: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """For pairs that seldom share an expert, and so need no sort. A tile has one pair, folded.

    For a weighted sum it has a slot for each of a token's pairs, with that pair's expert in the slot's rows.
    """
    USED: tl.constexpr = 1 if ending.factors is None else shape.choices
    RUN: tl.constexpr = shape.folds * shape.channels
    # Neighbouring programs share their channels, so pairs that do share an expert find it in the L2 cache.
    row, start = tl.program_id(0) % (pair_count // USED), tl.program_id(0) // (pair_count // USED) * shape.channels
    first = row.to(tl.int64) * USED
    if DEPENDENT_LAUNCH:
        gdc_wait()
        gdc_launch_dependents()

    every, parts = tl.arange(0, shape.pairs * RUN), tl.arange(0, 16)
    experts = _real(tl.load(chosen + first + (0 if USED == 1 else tl.minimum(every // RUN, USED - 1))), shape)
    channels = _channels(start, shape.pairs * RUN, shape)
    rows = Rows(experts + tl.zeros_like(every), channels, every % RUN // shape.channels)
    pairs = first + tl.minimum(parts // shape.folds, USED - 1)
    columns = Columns(pairs // shape.sharing, parts < USED * shape.folds, parts % shape.folds)

    # Loaded here, so that their latency hides behind the weights'.
    slots, own, up = tl.arange(0, shape.pairs)[:, None], stacks[0], stacks[shape.stacks - 1]
    ids = tl.load(chosen + first + slots, slots < USED, -1)
    channels = _channels(start, shape.channels, shape)[None, :]
    bias, bias_up = load_bias(own, _real(ids, shape), channels), load_bias(up, _real(ids, shape), channels)
    factors = None if ending.factors is None else tl.load(ending.factors + first + slots, slots < USED, 0.0)

    totals = multiply(x, stacks, rows, columns, shape.depth, format, shape)
    product = biased(_own_sums(totals[0], shape), bias, own, shape.dtype)
    is_named, across = (ids >= 0) & (ids < shape.experts), start + tl.arange(0, shape.channels)[None, :]
    tile = Tile(row.to(tl.int64), across, start, across < shape.width, pair_count)
    if ending.factors is None:
        products = product, biased(_own_sums(totals[1], shape), bias_up, up, shape.dtype)
        _store(products, is_named, tile, ending, finish, shape)
    else:
        terms = weighted(tl.where(is_named, product, 0.0), factors, shape.dtype)
        store_rows(ending.results[0], tl.sum(terms, 0, keep_dims=True), tile, shape.width)


@triton.jit(repr=lambda kernel: kernel.constants["NAME"])
def sum_kernel(
    products: tl.tensor,
    factors: tl.tensor,
    result: tl.tensor,
    CHOICES: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    NAME: tl.constexpr,
    SOURCE_DIGEST: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """Adds a token's weighted products in the order of its choices."""
    ACROSS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    token, columns = (tl.program_id(0) // ACROSS).to(tl.int64), tl.program_id(0) % ACROSS * BLOCK + tl.arange(0, BLOCK)
    if DEPENDENT_LAUNCH:
        gdc_wait()
        gdc_launch_dependents()
    total = tl.zeros([BLOCK], tl.float32)
    for choice in tl.range(CHOICES, loop_unroll_factor=min(CHOICES, 16)):
        pair = token * CHOICES + choice
        product = tl.load(products + pair * WIDTH + columns, columns < WIDTH, 0.0)
        total += weighted(product.to(tl.float32), tl.load(factors + pair), product.dtype)
    tl.store(result + token * WIDTH + columns, total, columns < WIDTH)
