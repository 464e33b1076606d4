"""The merge kernel: joins what the splits of a sequence found, and runs the epilogue.

Programs share a token's row, since one alone would take longer to read the splits than the cache took. A scale for
the whole row is left to whichever of them finishes last, so none waits.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from torchweld._kernels.attention.softmax import normalized
from torchweld._kernels.attention.visibility import HIDDEN
from torchweld._kernels.common.operands import Tile, magnitude_bits, store_rows
from torchweld._kernels.common.steps import round_to


@triton.jit
def _merged(partials: tl.tuple, split_count: tl.tensor, tile: tl.tuple, shape: tl.tuple) -> tl.tensor:
    """Each thread adds its splits in order, so the bits do not depend on the epilogue's layout."""
    HEADS: tl.constexpr = shape.width // shape.head_size
    starts = tile.start + tl.arange(0, shape.block // shape.vector)[:, None] * shape.vector
    found = ()
    for split in tl.static_range(shape.splits):
        own, exists = tile.rows * split_count + split, starts < tl.where(split < split_count, shape.width, 0)
        head = own * HEADS + starts // shape.head_size
        sums = tl.load(partials.sums + own * shape.width + starts + tl.arange(0, shape.vector)[None, :], exists, 0.0)
        totals = tl.load(partials.totals + head, exists, 0.0)
        found += ((tl.load(partials.largest + head, exists, HIDDEN), totals, sums),)
    largest = found[0][0]
    for split in tl.static_range(1, shape.splits):
        largest = tl.maximum(largest, found[split][0])
    shift = tl.where(largest == HIDDEN, 0.0, largest)
    total, weighted = tl.zeros_like(largest), tl.zeros_like(found[0][2])
    for split in tl.static_range(shape.splits):
        weight = tl.exp2(found[split][0] - shift)
        total, weighted = tl.fma(found[split][1], weight, total), tl.fma(found[split][2], weight, weighted)
    return tl.reshape(round_to(normalized(weighted, total), shape.dtype), [1, shape.block])


@triton.jit
def _tile(token: tl.tensor, start: tl.tensor, token_count: tl.tensor, shape: tl.tuple, BLOCK: tl.constexpr) -> tl.tuple:
    columns = tl.max_contiguous(start + tl.arange(0, BLOCK), shape.vector if shape.block == BLOCK else 8)[None, :]
    return Tile(token, columns, start, columns < shape.width, token_count)


@triton.jit
def _amax(value: tl.tensor) -> tl.tensor:
    return tl.max(magnitude_bits(value)).to(tl.float32, bitcast=True)


@triton.jit(repr=lambda kernel: kernel.constants["NAME"], do_not_specialize=["split_count", "token_count"])
def merge_kernel(
    partials: tl.tuple,
    sink: tl.tuple,
    value_out: "tl.tensor | None",
    split_count: tl.int32,
    token_count: tl.int64,
    finish: tl.constexpr,
    shape: tl.tuple,
    NAME: tl.constexpr,
    SOURCE_DIGEST: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    tile = _tile(token, tl.program_id(1) * shape.block, token_count, shape, shape.block)
    if DEPENDENT_LAUNCH:
        gdc_wait()
        gdc_launch_dependents()
    scalar = None if sink.operand is None else tl.load(sink.operand).to(tl.float32)
    value = _merged(partials, split_count, tile, shape)
    if value_out is not None:
        store_rows(value_out, value, tile, shape.width)
    if partials.arrivals is None:
        finish(sink, scalar, value, _amax(value) if shape.needs_amax else None, tile, shape.width)
    else:
        tl.debug_barrier()  # the count then vouches for every thread's stores
        if tl.atomic_add(partials.arrivals + token, 1, sem="acq_rel") == tl.num_programs(1) - 1:
            row = _tile(token, tl.full([], 0, tl.int32), token_count, shape, shape.whole_row)
            whole = tl.load(value_out + token * shape.width + row.columns, row.inside, 0.0, cache_modifier=".cg")
            finish(sink, scalar, whole.to(tl.float32), _amax(whole.to(tl.float32)), row, shape.width)
