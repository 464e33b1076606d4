"""Decode over paged 16-bit latents on sm_90, in Gluon. A program takes all heads of one token, and one split.

The products are transposed: slots and the latent fill the tensor cores' long side, and the few queries stay in shared
memory. Triton would keep them in registers, which spill from 17 heads on.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from torchweld._kernels.attention.paged import ITEM_FIELDS
from torchweld._kernels.attention.softmax import normalized
from torchweld._kernels.attention.visibility import HIDDEN, SlotRanges, own_share
from torchweld._kernels.common.steps import LOG2_E

_COPIED = tl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))  # a thread has few rows, and so few addresses


@gluon.jit
def _allocate(SIZES: tl.constexpr, shape: tl.tuple) -> tl.tensor:
    return gl.allocate_shared_memory(shape.dtype, SIZES, gl.NVMMASharedLayout(128, 16))


@gluon.jit
def _copy_rows(target: tl.tensor, rows: tl.tensor, exists: tl.tensor) -> None:
    """Those that do not exist become zeros."""
    columns = gl.arange(0, target.shape[1], gl.SliceLayout(0, _COPIED))[None, :]
    async_copy.async_copy_global_to_shared(target, rows[:, None] + columns, exists[:, None])


@gluon.jit
def _places(block_table: tl.tuple, start: tl.tensor, end: tl.tensor, shape: tl.tuple) -> tl.tuple:
    """Each slot's row of the cache, and whether it is in use."""
    slots = start + gl.arange(0, shape.step, gl.SliceLayout(1, _COPIED))
    pages = gl.load(block_table[0] + slots // shape.page_size * block_table[1], slots < end, 0)
    return pages.to(gl.int64) * shape.page_size + slots % shape.page_size, slots < end


@gluon.jit
def _copy_step(cache: tl.tuple, tiles: tl.tuple, stage: tl.tensor, places: tl.tuple, wanted: tl.tensor) -> None:
    if wanted:
        for index in gl.static_range(2):
            _copy_rows(tiles[index].index(stage), cache[index] + places[0] * tiles[index].shape[2], places[1])
    async_copy.commit_group()


@gluon.jit(
    repr=lambda kernel: kernel.constants["NAME"],
    do_not_specialize=["items", "blocks", "groups", "group", "token_count", "wanted_splits"],
)
def latent_kernel(
    queries: tl.tensor,  # this and the cache are dense
    cache: tl.tuple,  # latents, and rotary parts
    scale: tl.float32,
    table: tl.tensor,
    value_out: "tl.tensor | None",
    partials: tl.tuple,  # of None, unless another kernel finishes the softmax
    items: tl.int32,  # from here on, as for `paged_kernel`
    blocks: tl.int32,
    groups: tl.int32,
    group: tl.int32,
    token_count: tl.int64,
    wanted_splits: tl.int32,
    shape: tl.tuple,
    NAME: tl.constexpr,
    SOURCE_DIGEST: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    LAYOUT: tl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, shape.rows, 16])
    item = table + items + gl.program_id(0) * ITEM_FIELDS
    token, count, length = gl.load(item).to(gl.int64), gl.load(item + 1), gl.load(item + 2)
    block_table, begin, end = (table + gl.load(item + 4) + group, groups), gl.to_tensor(0), length * count
    if shape.is_split:
        begin, end = own_share(SlotRanges(0, 0, 0, end, begin, 0, 0), wanted_splits, shape)
    first, second = _places(block_table, begin, end, shape), _places(block_table, begin + shape.step, end, shape)
    gdc_wait()
    gdc_launch_dependents()
    if count > 0:
        tiles = (
            _allocate([2, shape.step, shape.head_size], shape),
            _allocate([2, shape.step, shape.rotary_size], shape),
        )
        plain, rotary = (
            _allocate([shape.rows, shape.head_size], shape),
            _allocate([shape.rows, shape.rotary_size], shape),
        )
        shared = gl.allocate_shared_memory(
            shape.dtype, [shape.step, shape.rows], gl.NVMMASharedLayout(2 * shape.rows, 16)
        )
        rows = gl.arange(0, shape.rows, gl.SliceLayout(1, _COPIED))
        starts = queries + (token * shape.heads + rows) * (shape.head_size + shape.rotary_size)
        _copy_rows(plain, starts, (rows < shape.heads) & (begin < end))
        _copy_rows(rotary, starts + shape.head_size, (rows < shape.heads) & (begin < end))
        _copy_step(cache, tiles, 0, first, begin < end)
        _copy_step(cache, tiles, 1, second, begin + shape.step < end)

        slots = gl.arange(0, shape.step, gl.SliceLayout(1, LAYOUT))[:, None]
        zeros = gl.zeros([shape.step, shape.rows], gl.float32, LAYOUT)
        largest, total = gl.full([shape.rows], HIDDEN, gl.float32, gl.SliceLayout(0, LAYOUT)), zeros
        sums, stage = gl.zeros([shape.head_size, shape.rows], gl.float32, LAYOUT), gl.to_tensor(0)
        for start in range(begin, end, shape.step):
            ahead = _places(block_table, start + 2 * shape.step, end, shape)
            async_copy.wait_group(1)
            hopper.fence_async_shared()
            gl.thread_barrier()
            latents = tiles[0].index(stage)
            scores = hopper.warpgroup_mma(latents, plain.permute((1, 0)), zeros, use_acc=False, is_async=True)
            scores = hopper.warpgroup_mma(tiles[1].index(stage), rotary.permute((1, 0)), scores, is_async=True)
            scores = hopper.warpgroup_mma_wait(0, [scores])
            scores = gl.where(start + slots < end, scores * (scale * LOG2_E), HIDDEN)
            raised = gl.maximum(largest, gl.max(scores, 0))
            shift = gl.where(raised == HIDDEN, 0.0, raised)
            weights, fading = gl.exp2(scores - shift[None, :]), gl.exp2(largest - shift)[None, :]
            largest, total = raised, gl.fma(total, fading, weights)
            shared.store(weights.to(shape.dtype))
            hopper.fence_async_shared()
            gl.thread_barrier()
            sums = hopper.warpgroup_mma(latents.permute((1, 0)), shared, sums * fading, is_async=True)
            sums = hopper.warpgroup_mma_wait(0, [sums])
            gl.thread_barrier()  # all have read the stage
            _copy_step(cache, tiles, stage, ahead, start + 2 * shape.step < end)
            stage = 1 - stage
        async_copy.wait_group(0)

        heads, totals = gl.arange(0, shape.rows, gl.SliceLayout(0, LAYOUT)), gl.sum(total, 0)
        own, exists = (token * gl.num_programs(1) + gl.program_id(1)) * shape.heads, heads < shape.heads
        places = heads[None, :] * shape.head_size + gl.arange(0, shape.head_size, gl.SliceLayout(1, LAYOUT))[:, None]
        if shape.is_split:
            gl.store(partials.sums + own * shape.head_size + places, sums, exists[None, :])
            gl.store(partials.largest + own + heads, largest, exists)
            gl.store(partials.totals + own + heads, totals, exists)
        else:
            value = normalized(sums, totals[None, :]).to(shape.dtype)
            gl.store(value_out + own * shape.head_size + places, value, exists[None, :])
