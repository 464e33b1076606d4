"""The kernel between the projections and attention: norm, rotate, quantize and cache a few heads of one token."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from torchweld._kernels.common import producers
from torchweld._kernels.common.codes import encode
from torchweld._kernels.common.heads import row_of
from torchweld._kernels.common.operands import Tile
from torchweld._kernels.common.steps import follow, round_to


@triton.jit
def _index(pointer: tl.tensor, count: tl.tensor) -> tl.tensor:
    index = tl.load(pointer).to(tl.int64)
    tl.device_assert((index >= -count) & (index < count), "a cache index is out of bounds")
    return tl.where(index < 0, index + count, index)


@triton.jit
def _rotated(stream: tl.tuple, rows: tl.tensor, tile: tl.tuple, angles: tl.tuple, shape: tl.tuple) -> tl.tensor:
    HALF: tl.constexpr = shape.rotated // 2
    columns, turns = tile.columns, tile.columns < shape.rotated
    x = tl.load(rows + columns, tile.inside, 0.0).to(tl.float32)
    if shape.interleaved:
        is_first, pairs = columns % 2 == 0, columns // 2
    else:
        is_first, pairs = columns < HALF, columns % HALF
        partners = tl.where(is_first, columns + HALF, columns - HALF)
        partner = tl.load(rows + partners, turns, 0.0).to(tl.float32)
    places = columns if shape.repeats == 1 else pairs
    cos = tl.load(angles[0] + places * angles[1], turns, 0.0).to(tl.float32)
    sin = tl.load(angles[2] + places * angles[3], turns, 0.0).to(tl.float32)
    if stream.is_normed:
        weights = producers.fetch_weight_and_bias(stream.norm, tile)
        if not shape.interleaved:
            partner_weights = producers.fetch_weight_and_bias(stream.norm, Tile(tile.rows, partners, 0, turns, 0))
        sums = (tl.sum(producers.norm_term(stream.norm, x, (), tile, shape.size), 1, keep_dims=True),)
        x = producers.normalize(stream.norm, x, weights, sums, shape.size)
        if not shape.interleaved:
            partner = producers.normalize(stream.norm, partner, partner_weights, sums, shape.size)
    if shape.interleaved:  # a thread holds both columns of a pair
        first, second = tl.split(tl.reshape(x, [shape.heads, shape.block // 2, 2]))
        partner = tl.reshape(tl.join(second, first), [shape.heads, shape.block])
    turned = round_to(partner * tl.where(is_first, -1.0, 1.0) * sin, shape.inner_dtype)
    return round_to(
        tl.where(turns, round_to(round_to(x * cos, shape.inner_dtype) + turned, shape.inner_dtype), x), shape.dtype
    )


@triton.jit
def _pass_on(
    stream: tl.tuple,
    part: tl.tensor,
    token: tl.tuple,
    angles: tl.tuple,
    slots: "tl.tensor | None",
    owners: "tl.tensor | None",
    counts: tl.tuple,
    shape: tl.tuple,
) -> None:
    batch, index, own_index = token  # the last among the stream's own tokens
    row_count, slot_count = counts  # of the cache
    # Spare threads repeat the last head, which needs no mask.
    heads = tl.minimum(part * shape.heads + tl.arange(0, shape.heads), stream.heads - 1)[:, None]
    columns = tl.arange(0, shape.block)[None, :]
    if not shape.cached:
        # Each head then loads its own angles and weights, which spares them a trip through shared memory.
        columns = tl.broadcast_to(columns, [shape.heads, shape.block])
    tile, rows = Tile(heads, columns, 0, columns < shape.size, 0), row_of(stream.x, batch, heads, own_index)
    scalar = None if stream.operand is None else tl.load(stream.operand).to(tl.float32)
    if stream.is_rotated:
        value = _rotated(stream, rows, tile, angles, shape)
    else:
        value = tl.load(rows + columns, tile.inside, 0.0)
    if stream.encoding != "":
        factor = None if scalar is None else follow(stream.factor_steps, scalar, None)
        value = encode(follow(stream.code_steps, value.to(tl.float32), factor), stream.encoding)
    if stream.cache is not None:
        row = batch if owners is None else _index(owners + batch, row_count)
        slot = _index(slots + (index if owners is None else batch), slot_count)
        fits = (row >= 0) & (row < row_count) & (slot >= 0) & (slot < slot_count)
        tl.store(row_of(stream.cache, row, heads, slot) + columns, value, tile.inside & fits)
    if stream.out is not None:
        tl.store(row_of(stream.out, batch, heads, index) + columns, value, tile.inside)


@triton.jit(
    repr=lambda kernel: kernel.constants["NAME"],
    do_not_specialize=["token_count", "lead_count", "key_rows", "key_slots", "value_rows", "value_slots"],
)
def rope_kernel(
    q: tl.tuple,
    k: tl.tuple,
    v: "tl.tuple | None",
    leads: tl.tuple,  # None unless the shape has leads
    cos: tl.tuple,
    sin: tl.tuple,
    slots: "tl.tensor | None",
    rows: "tl.tensor | None",
    token_count: tl.int32,  # of a sequence
    lead_count: tl.int32,  # those of them that `leads` hold
    key_rows: tl.int32,
    key_slots: tl.int32,
    value_rows: tl.int32,
    value_slots: tl.int32,
    shape: tl.tuple,
    NAME: tl.constexpr,
    SOURCE_DIGEST: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    QUERY_PARTS: tl.constexpr = (q.heads + shape.heads - 1) // shape.heads
    KEY_PARTS: tl.constexpr = (k.heads + shape.heads - 1) // shape.heads
    PARTS: tl.constexpr = QUERY_PARTS + (2 if shape.cached else 1) * KEY_PARTS
    place, part, head = tl.program_id(0) // PARTS, tl.program_id(0) % PARTS, tl.full([], 0, tl.int32)
    batch, index = (place // token_count).to(tl.int64), place % token_count
    angles = (row_of(cos.rows, batch, head, index), cos.step, row_of(sin.rows, batch, head, index), sin.step)
    token, counts = (batch, index, index - lead_count if shape.has_leads else index), (key_rows, key_slots)
    if DEPENDENT_LAUNCH:
        gdc_wait()
        gdc_launch_dependents()
    if shape.has_leads and index < lead_count:
        if part < QUERY_PARTS:
            _pass_on(leads[0], part, (batch, index, index), angles, slots, rows, counts, shape)
        else:
            _pass_on(leads[1], part - QUERY_PARTS, (batch, index, index), angles, slots, rows, counts, shape)
    elif part < QUERY_PARTS:
        _pass_on(q, part, token, angles, slots, rows, counts, shape)
    elif not shape.cached or part < QUERY_PARTS + KEY_PARTS:
        _pass_on(k, part - QUERY_PARTS, token, angles, slots, rows, counts, shape)
    else:
        _pass_on(v, part - QUERY_PARTS - KEY_PARTS, token, angles, slots, rows, (value_rows, value_slots), shape)
