"""The row kernel: one skeleton, with the producer and the epilogue as compile-time parts.

`place` is a program's (rows, first column, number of rows in all).
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from torchweld._kernels.common.operands import Tile, magnitude_bits, store_rows
from torchweld._kernels.common.prefetch import prefetch
from torchweld._kernels.rows.inputs import read, store_sum


@triton.jit
def _tile(place: tl.tuple, shape: tl.tuple, index: tl.tensor, FULL: tl.constexpr) -> tl.tuple:
    start = place[1] + index * shape.block
    # Every tensor gets the vector length of the input. Triton would give 8-bit codes a longer one, then
    # shuffle data between the two, and sum in an order that depends on the epilogue.
    columns = tl.max_contiguous(start + tl.arange(0, shape.block), shape.vector)[None, :]
    inside = tl.full(columns.shape, True, tl.int1) if FULL else columns < shape.width
    return Tile(place[0], columns, start, inside, place[2])


@triton.jit
def chunk(place: tl.tuple, shape: tl.tuple, INDEX: tl.constexpr) -> tl.tuple:
    return _tile(place, shape, INDEX, shape.full_chunks > INDEX)


@triton.jit
def _in_registers(
    reader: tl.tuple,
    source: tl.tuple,
    sink: tl.tuple,
    value_out: "tl.tensor | None",
    scalar: "tl.tensor | None",
    place: tl.tuple,
    parts: tl.tuple,
    shape: tl.tuple,
) -> None:
    # All loads come before the first store, which the compiler would not move them across.
    inputs, fetched = (), ()
    for i in tl.static_range(shape.chunks):
        inputs += (read(reader, chunk(place, shape, i)),)
        fetched += (parts.fetch(source, chunk(place, shape, i)),)
    finish_rows(reader, inputs, fetched, source, sink, value_out, scalar, place, parts, shape)


@triton.jit
def finish_rows(
    reader: tl.tuple,
    inputs: tl.tuple,
    fetched: tl.tuple,
    source: tl.tuple,
    sink: tl.tuple,
    value_out: "tl.tensor | None",
    scalar: "tl.tensor | None",
    place: tl.tuple,
    parts: tl.tuple,
    shape: tl.tuple,
) -> None:
    """All that follows the loads, for rows whose chunks are in registers."""
    for i in tl.static_range(shape.chunks):
        store_sum(reader, inputs[i], chunk(place, shape, i), shape.width)

    sums = ()
    for _ in tl.static_range(parts.sums):
        terms = parts.term(source, inputs[0], sums, chunk(place, shape, 0), shape.width)
        for i in tl.static_range(1, shape.chunks):
            terms += parts.term(source, inputs[i], sums, chunk(place, shape, i), shape.width)
        sums += (tl.sum(terms) if shape.rows == 1 else tl.sum(terms, 1, keep_dims=True),)

    values = ()
    for i in tl.static_range(shape.chunks):
        tile = chunk(place, shape, i)
        values += (tl.where(tile.inside, parts.apply(source, inputs[i], fetched[i], sums, shape.width), 0.0),)
        if value_out is not None:
            store_rows(value_out, values[i], tile, shape.width)

    amax = None
    if parts.needs_amax:
        largest = values[0]
        for i in tl.static_range(1, shape.chunks):
            largest = tl.maximum(tl.abs(largest), tl.abs(values[i]), tl.PropagateNan.ALL)
        largest = magnitude_bits(largest)
        largest = tl.max(largest) if shape.rows == 1 else tl.max(largest, 1, keep_dims=True)
        amax = largest.to(tl.float32, bitcast=True)
    for i in tl.static_range(shape.chunks):
        parts.finish(sink, scalar, values[i], amax, chunk(place, shape, i), shape.width)


@triton.jit
def _swept_sum(
    reader: tl.tuple, source: tl.tuple, sums: tl.tuple, place: tl.tuple, parts: tl.tuple, shape: tl.tuple
) -> tl.tensor:
    terms = tl.zeros([1, shape.block], tl.float32)
    for index in tl.range(0, tl.cdiv(shape.width, shape.block)):
        tile = _tile(place, shape, index, False)
        terms += parts.term(source, read(reader, tile), sums, tile, shape.width)
    return tl.sum(terms)


@triton.jit
def _swept_amax(
    reader: tl.tuple, source: tl.tuple, sums: tl.tuple, place: tl.tuple, parts: tl.tuple, shape: tl.tuple
) -> tl.tensor:
    largest = tl.zeros([1, shape.block], tl.int32)
    for index in tl.range(0, tl.cdiv(shape.width, shape.block)):
        tile = _tile(place, shape, index, False)
        value = parts.apply(source, read(reader, tile), parts.fetch(source, tile), sums, shape.width)
        largest = tl.maximum(largest, tl.where(tile.inside, magnitude_bits(value), 0))
    return tl.max(largest).to(tl.float32, bitcast=True)


@triton.jit
def _in_sweeps(
    reader: tl.tuple,
    source: tl.tuple,
    sink: tl.tuple,
    value_out: "tl.tensor | None",
    scalar: "tl.tensor | None",
    place: tl.tuple,
    parts: tl.tuple,
    shape: tl.tuple,
) -> None:
    """For rows too wide for registers. Each statistic reads the row again, mostly from the L2 cache."""
    sums = ()
    for _ in tl.static_range(parts.sums):
        sums += (_swept_sum(reader, source, sums, place, parts, shape),)
    amax = _swept_amax(reader, source, sums, place, parts, shape) if parts.needs_amax else None
    for index in tl.range(0, tl.cdiv(shape.width, shape.block)):
        tile = _tile(place, shape, index, False)
        v = read(reader, tile)
        value = tl.where(tile.inside, parts.apply(source, v, parts.fetch(source, tile), sums, shape.width), 0.0)
        store_sum(reader, v, tile, shape.width)
        if value_out is not None:
            store_rows(value_out, value, tile, shape.width)
        parts.finish(sink, scalar, value, amax, tile, shape.width)


@triton.jit(repr=lambda kernel: kernel.constants["NAME"], do_not_specialize=["row_count"])
def row_kernel(
    reader: tl.tuple,
    source: tl.tuple,
    sink: tl.tuple,
    value_out: "tl.tensor | None",
    prefetched: "tl.tuple | None",
    row_count: tl.int64,
    parts: tl.tuple,
    shape: tl.tuple,
    NAME: tl.constexpr,
    SOURCE_DIGEST: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    program = tl.program_id(0)
    # A lone row and its statistics are scalars, which reach memory without a change of layout.
    rows = (program // shape.slices).to(tl.int64)
    if shape.rows > 1:
        # Spare threads repeat the last row, which needs no mask.
        rows = tl.minimum(rows * shape.rows + tl.arange(0, shape.rows), row_count - 1)[:, None]
    place = (rows, program % shape.slices * (shape.chunks * shape.block), row_count)
    if prefetched is not None:
        prefetch(prefetched, rows, place[1], shape, program < shape.early_programs)
    if DEPENDENT_LAUNCH:
        # Every load comes after the wait: the kernel before may have written any operand, weights too.
        gdc_wait()
        gdc_launch_dependents()
    if prefetched is not None and shape.rows_ahead > 0:
        prefetch(prefetched, rows + shape.rows_ahead, place[1], shape, rows + shape.rows_ahead < row_count)
    # Loaded here, so that its latency hides behind the row's.
    scalar = None if sink.operand is None else tl.load(sink.operand).to(tl.float32)
    if shape.chunks == 0:
        _in_sweeps(reader, source, sink, value_out, scalar, place, parts, shape)
    else:
        _in_registers(reader, source, sink, value_out, scalar, place, parts, shape)
