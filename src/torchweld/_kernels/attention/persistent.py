"""Prefill over 16-bit pages on sm_90, in Gluon. One program a multiprocessor goes through the tiles of queries.

One warpgroup copies keys and values into rings in shared memory. Two take half of a tile's rows each, and find a
step's weights while the tensor cores multiply those of the step before. Steps go from the last slot to the first, so
only the first ones need a mask. A warp waits only for its own program's copies and warps, whose counts the table fixes.
"""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from torchweld._kernels.attention.paged import ITEM_FIELDS
from torchweld._kernels.attention.softmax import normalized
from torchweld._kernels.attention.visibility import HIDDEN
from torchweld._kernels.common.steps import LOG2_E

_ROWS, _WARPGROUPS, _THREADS, _STAGES = (tl.constexpr(each) for each in (64, 2, 128, 2))
_COPIED = tl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))  # each of a thread's rows is in another page
_SUMS = tl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 16]))
_WEIGHTS = tl.constexpr(gl.DotOperandLayout(0, _SUMS.value, 2))


class _Ring(NamedTuple):
    """Each has an entry for each stage."""

    tiles: gl.shared_memory_descriptor
    full: gl.shared_memory_descriptor
    empty: gl.shared_memory_descriptor


class _Work(NamedTuple):
    table: tl.tensor
    start: tl.tensor  # of the items in the table
    blocks: tl.tensor  # tiles of an item, for each head of keys
    tiles: tl.tensor  # in all
    groups: tl.tensor
    group: tl.tensor


class _Tile(NamedTuple):
    first: tl.tensor  # of its item, as are the next two
    count: tl.tensor
    past: tl.tensor  # slots before the first token's own
    first_row: tl.tensor
    key_head: tl.tensor
    block_table: tl.tensor
    end: tl.tensor  # of the slots that any row sees
    steps: tl.tensor  # 0 for a tile with no rows


@gluon.jit
def _own_tile(work: tl.tuple, turn: tl.tensor, shape: tl.tuple) -> tl.tuple:
    """The longest come first. Every other turn deals them backwards, which evens out the programs' shares."""
    KEY_HEADS: tl.constexpr = shape.heads // shape.group
    program, programs = gl.program_id(0), gl.num_programs(0)
    index = turn * programs + gl.where(turn % 2 == 0, program, programs - 1 - program)
    item = work.table + work.start + gl.minimum(index, work.tiles - 1) // KEY_HEADS // work.blocks * ITEM_FIELDS
    first, count, length, block_table = gl.load(item), gl.load(item + 1), gl.load(item + 2), gl.load(item + 4)
    first_row = (work.blocks - 1 - index // KEY_HEADS % work.blocks) * shape.rows
    end = gl.minimum(length - count + (first_row + shape.rows - 1) // shape.group + 1, length)
    exists = (index < work.tiles) & (first_row < count * shape.group)
    steps = gl.where(exists, gl.maximum(gl.cdiv(end, shape.step), 1), 0)
    return _Tile(first, count, length - count, first_row, index % KEY_HEADS, block_table + work.group, end, steps)


@gluon.jit
def _rows_of(tensor: tl.tensor, tile: tl.tuple, rows: tl.tensor, shape: tl.tuple) -> tl.tuple:
    """The elements of those rows in the queries or the output, and which exist."""
    index, head = rows // shape.group, tile.key_head * shape.group + rows % shape.group
    starts = tensor + ((tile.first + index).to(gl.int64) * shape.heads + head) * shape.head_size
    columns = gl.arange(0, shape.head_size, gl.SliceLayout(0, _COPIED))
    return starts[:, None] + columns[None, :], (index < tile.count)[:, None]


@gluon.jit
def _wait(barriers: tl.tensor, count: tl.tensor) -> tl.tensor:
    """For the ring's use number `count`. Gives its stage."""
    stage = count % _STAGES
    mbarrier.wait(barriers.index(stage), count // _STAGES % 2)
    return stage


@gluon.jit
def _fill(ring: tl.tuple, count: tl.tensor, places: tl.tensor, exists: tl.tensor) -> None:
    """What does not exist becomes zeros."""
    stage = _wait(ring.empty, count + _STAGES)  # a new barrier has passed phase 1
    async_copy.async_copy_global_to_shared(ring.tiles.index(stage), places, exists)
    async_copy.mbarrier_arrive(ring.full.index(stage), increment_count=False)


@gluon.jit
def _release(ring: tl.tuple, count: tl.tensor) -> None:
    gl.thread_barrier()  # one thread arrives for all four warps
    mbarrier.arrive(ring.empty.index(count % _STAGES))


@gluon.jit
def _pages(work: tl.tuple, tile: tl.tuple, step: tl.tensor, shape: tl.tuple) -> tl.tensor:
    """The page of each slot of a step, or -1."""
    slots = step * shape.step + gl.arange(0, shape.step, gl.SliceLayout(1, _COPIED))
    entries = work.table + tile.block_table + slots // shape.page_size * work.groups
    return gl.load(entries, (slots >= 0) & (slots < tile.end), -1)


@gluon.jit
def _fill_step(
    ring: tl.tuple, count: tl.tensor, cache: tl.tensor, tile: tl.tuple, pages: tl.tensor, shape: tl.tuple
) -> None:
    within = gl.arange(0, shape.step, gl.SliceLayout(1, _COPIED)) % shape.page_size
    cache += ((tile.key_head * shape.page_size + within) * shape.head_size)[:, None]
    cache += gl.arange(0, shape.head_size, gl.SliceLayout(0, _COPIED))[None, :]
    offsets = pages.to(gl.int64) * (shape.heads // shape.group * shape.page_size * shape.head_size)
    _fill(ring, count, cache + offsets[:, None], (pages >= 0)[:, None])


@gluon.jit
def _copy(operands: tl.tuple, work: tl.tuple, rings: tl.tuple, shape: tl.tuple) -> None:
    """A step's values follow the next step's keys, as they are used."""
    tiles, steps = gl.to_tensor(0), gl.to_tensor(0)
    for turn in range(gl.cdiv(work.tiles, gl.num_programs(0))):
        tile = _own_tile(work, turn, shape)
        if tile.steps > 0:
            pages = _pages(work, tile, tile.steps - 1, shape)
            _fill_step(rings[1], steps, operands[1], tile, pages, shape)
            rows = tile.first_row + gl.arange(0, shape.rows, gl.SliceLayout(1, _COPIED))
            places, exists = _rows_of(operands[0], tile, rows, shape)
            _fill(rings[0], tiles, places, exists)
            for done in range(1, tile.steps + 1):
                following = _pages(work, tile, tile.steps - 1 - done, shape)
                if done < tile.steps:
                    _fill_step(rings[1], steps + 1, operands[1], tile, following, shape)
                _fill_step(rings[2], steps, operands[2], tile, pages, shape)
                pages, steps = following, steps + 1
            tiles += 1
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _weigh(
    scores: tl.tensor, largest: tl.tensor, total: tl.tensor, factor: tl.tensor, seen: "tl.tensor | None"
) -> tl.tuple:
    """The weights, what fades earlier sums, and the new state. A row sees its first `seen` slots, if that is given."""
    if seen is not None:
        columns = gl.arange(0, scores.shape[1], gl.SliceLayout(0, _SUMS))[None, :]
        scores = gl.where(columns < seen[:, None], scores, HIDDEN)
    raised = gl.maximum(largest, gl.max(scores, 1) * factor)
    shift = gl.where(raised == HIDDEN, 0.0, raised)
    weights, fading = gl.exp2(gl.fma(scores, factor, (shift * -1.0)[:, None])), gl.exp2(largest - shift)
    return weights, fading, raised, gl.fma(total, fading, gl.sum(weights, 1))


@gluon.jit
def _operand(weights: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Rounded only where they are used, since a loop would carry 16-bit values unpacked."""
    return gl.convert_layout(weights.to(DTYPE), _WEIGHTS)


@gluon.jit
def _step(
    state: tl.tuple,
    queries: tl.tensor,
    rings: tl.tuple,
    count: tl.tensor,
    factor: tl.tensor,
    seen: "tl.tensor | None",
) -> tl.tuple:
    """Scores the keys of use number `count`, and adds the values of the use before to the sums."""
    earlier, sums, largest, total = _operand(state[0], queries.dtype), state[1], state[2], state[3]
    keys = rings[1].tiles.index(_wait(rings[1].full, count)).permute((1, 0))
    values = rings[2].tiles.index(_wait(rings[2].full, count - 1))
    hopper.fence_async_shared()
    scores = hopper.warpgroup_mma(queries, keys, gl.zeros_like(sums), use_acc=False, is_async=True)
    sums = hopper.warpgroup_mma(earlier, values, sums, is_async=True)
    scores = hopper.warpgroup_mma_wait(1, [scores])
    _release(rings[1], count)
    weights, fading, largest, total = _weigh(scores, largest, total, factor, seen)
    _wait(rings[2].full, count - 1)  # it has passed, but its branch keeps ptxas from moving the next wait up
    sums, earlier = hopper.warpgroup_mma_wait(0, [sums, earlier])
    _release(rings[2], count - 1)
    return weights, sums * fading[:, None], largest, total


@gluon.jit
def _attend(
    value_out: tl.tensor, factor: tl.tensor, work: tl.tuple, rings: tl.tuple, shape: tl.tuple, WARPGROUP: tl.constexpr
) -> None:
    zeros = gl.zeros([_ROWS, shape.head_size], gl.float32, _SUMS)
    nothing = gl.zeros([_ROWS], gl.float32, gl.SliceLayout(1, _SUMS))
    tiles, steps = gl.to_tensor(0), gl.to_tensor(0)
    for turn in range(gl.cdiv(work.tiles, gl.num_programs(0))):
        tile = _own_tile(work, turn, shape)
        if tile.steps > 0:
            first_row, last_start = tile.first_row + WARPGROUP * _ROWS, (tile.steps - 1) * shape.step
            own_slots = tile.past + (first_row + gl.arange(0, _ROWS, gl.SliceLayout(1, _SUMS))) // shape.group
            seen = gl.minimum(own_slots + 1, tile.end) - last_start
            queries = rings[0].tiles.index(_wait(rings[0].full, tiles)).slice(WARPGROUP * _ROWS, _ROWS)
            keys = rings[1].tiles.index(_wait(rings[1].full, steps)).permute((1, 0))
            hopper.fence_async_shared()
            scores = hopper.warpgroup_mma_wait(
                0, [hopper.warpgroup_mma(queries, keys, zeros, use_acc=False, is_async=True)]
            )
            _release(rings[1], steps)
            weights, _, largest, total = _weigh(scores, nothing + HIDDEN, nothing, factor, seen)
            state = (weights, zeros, largest, total)

            masked = gl.maximum(tile.steps - gl.maximum(tile.past + first_row // shape.group + 1, 0) // shape.step, 1)
            for done in range(1, masked):
                state = _step(state, queries, rings, steps + done, factor, seen + done * shape.step)
            for done in range(masked, tile.steps):
                state = _step(state, queries, rings, steps + done, factor, None)
            _release(rings[0], tiles)
            tiles, steps = tiles + 1, steps + tile.steps

            values = rings[2].tiles.index(_wait(rings[2].full, steps - 1))
            hopper.fence_async_shared()
            weights = _operand(state[0], shape.dtype)
            sums = hopper.warpgroup_mma(weights, values, state[1], is_async=True)
            sums = hopper.warpgroup_mma_wait(0, [sums, weights])[0]
            _release(rings[2], steps - 1)
            value = gl.convert_layout(normalized(sums, state[3][:, None]).to(shape.dtype), _COPIED)
            rows = first_row + gl.arange(0, _ROWS, gl.SliceLayout(1, _COPIED))
            places, exists = _rows_of(value_out, tile, rows, shape)
            gl.store(places, value, exists)


@gluon.jit
def _ring(shape: tl.tuple) -> tl.tuple:
    ring = _Ring(
        gl.allocate_shared_memory(shape.dtype, [_STAGES, shape.step, shape.head_size], gl.NVMMASharedLayout(128, 16)),
        gl.allocate_shared_memory(gl.int64, [_STAGES, 1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int64, [_STAGES, 1], mbarrier.MBarrierLayout()),
    )
    for stage in gl.static_range(_STAGES):
        mbarrier.init(ring.full.index(stage), _THREADS)
        mbarrier.init(ring.empty.index(stage), _WARPGROUPS)
    return ring


@gluon.jit(
    repr=lambda kernel: kernel.constants["NAME"], do_not_specialize=["start", "blocks", "tiles", "groups", "group"]
)
def prefill_kernel(
    operands: tl.tuple,  # queries, keys and values, all dense
    scale: tl.float32,  # positive
    table: tl.tensor,
    value_out: tl.tensor,
    start: tl.int32,  # from here on, the fields of `_Work`
    blocks: tl.int32,
    tiles: tl.int32,
    groups: tl.int32,
    group: tl.int32,
    shape: tl.tuple,  # with 128 rows, steps of 128 and heads of 128
    NAME: tl.constexpr,
    SOURCE_DIGEST: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    rings = (_ring(shape), _ring(shape), _ring(shape))
    work, factor = _Work(table, start, blocks, tiles, groups, group), scale * LOG2_E
    gdc_wait()
    gdc_launch_dependents()
    gl.warp_specialize(
        [
            (_attend, (value_out, factor, work, rings, shape, 0)),
            (_attend, (value_out, factor, work, rings, shape, 1)),
            (_copy, (operands, work, rings, shape)),
        ],
        [4, 4],
        [224, 56],  # registers of a thread; the first warpgroup gets the rest, which is 224 too
    )
