"""The FP8 matmul kernel for many tokens on sm_90, in Gluon. One program a multiprocessor goes through the tiles.

One warp has TMA copy each step's codes into a ring in shared memory, and another copies any block scales. Up to three
warpgroups share a tile's tokens, and never wait for one another: while one adds a step's product to its sums, the
tensor cores work for the next.
A warp waits only for its own program's copies and warps, whose counts the tile loop fixes.
"""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.ampere.async_copy import async_copy_global_to_shared, mbarrier_arrive
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from torchweld._compat.triton import shared_memory_view
from torchweld._kernels.common.producers import activate
from torchweld._kernels.common.steps import round_to
from torchweld._kernels.matmul.kernel import locate, pick

ROWS = tl.constexpr(64)  # of a tensor core's tile
STEP = tl.constexpr(128)  # of the depth
FEW_REGISTERS = tl.constexpr(40)  # of a thread that does not multiply
_LANES = tl.constexpr(32)
_PLAIN, _PLAIN_ROWS = (tl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, order)) for order in ([0], [1, 0]))
_reinterpret = shared_memory_view(gl)


class _Ring(NamedTuple):
    """Each has an entry for each stage, unless it says otherwise."""

    codes: gl.shared_memory_descriptor  # for each warpgroup of each stage
    weights: gl.shared_memory_descriptor
    of_groups: gl.shared_memory_descriptor  # with blocks, the tokens' scales: for each 64 tokens of each run of steps
    of_blocks: gl.shared_memory_descriptor  # and the step's scale for each weight in the tile
    full: gl.shared_memory_descriptor
    empty: gl.shared_memory_descriptor


class _Call(NamedTuple):
    scale: tl.tensor
    scale_group_stride: tl.tensor
    begin: tl.tensor  # of the tokens to multiply
    end: tl.tensor


@gluon.jit
def _token_tiles(call: tl.tuple, shape: tl.tuple) -> tl.tensor:
    return gl.cdiv(call.end - call.begin, shape.tokens)


@gluon.jit
def _place(tile: tl.tensor, call: tl.tuple, widths: tl.tuple, shape: tl.tuple) -> tl.tuple:
    """The first token, the weight and its first channel. A band of tokens stays in the L2 cache for all channels.

    TMA is slow past a tensor's end. So the last tile overlaps the one before, and both store the same bits there.
    """
    band, inside = tile // (shape.band * shape.channel_tiles), tile % (shape.band * shape.channel_tiles)
    height = gl.minimum(_token_tiles(call, shape) - band * shape.band, shape.band)
    which, start = gl.to_tensor(0), inside // height * shape.channels
    if not shape.gated:
        which, start = locate(widths, start, shape.channels)
    first_token = call.begin + (band * shape.band + inside % height) * shape.tokens
    return gl.maximum(gl.minimum(first_token, call.end - shape.tokens), 0), which, start


@gluon.jit
def _next(stage: tl.tensor, phase: tl.tensor, shape: tl.tuple) -> tl.tuple:
    wraps = stage == shape.stages - 1
    return gl.where(wraps, 0, stage + 1), phase ^ wraps.to(gl.int32)


@gluon.jit
def _run_of(count: tl.tensor, shape: tl.tuple) -> tl.tensor:
    """The first entry of `of_groups` for a program's step after `count` others."""
    return count // shape.run % shape.runs * (shape.tokens // ROWS)


@gluon.jit
def _copy_codes(
    codes: tl.tensor, descriptors: tl.tuple, call: tl.tuple, widths: tl.tuple, ring: tl.tuple, shape: tl.tuple
) -> None:
    """What lies outside a tensor arrives as zeros."""
    SHARE: tl.constexpr = shape.tokens // shape.warpgroups
    stage, phase = gl.to_tensor(0), gl.to_tensor(1)  # a new barrier has passed phase 1
    gdc_wait()
    for tile in range(gl.program_id(0), _token_tiles(call, shape) * shape.channel_tiles, gl.num_programs(0)):
        first_token, which, start = _place(tile, call, widths, shape)
        for step in range(gl.cdiv(shape.depth, STEP)):
            full, right, at = ring.full.index(stage), ring.weights.index(stage), [start, step * STEP]
            mbarrier.wait(ring.empty.index(stage), phase)
            mbarrier.expect(full, (shape.tokens + shape.columns) * STEP)
            for each in gl.static_range(shape.warpgroups):
                left = ring.codes.index(stage * shape.warpgroups + each)
                tma.async_copy_global_to_shared(codes, [first_token + each * SHARE, step * STEP], full, left)
            for index in gl.static_range(len(widths)):
                half = right.slice(index * shape.channels, shape.channels) if shape.gated else right
                tma.async_copy_global_to_shared(descriptors[index], at, full, half, shape.gated or which == index)
            stage, phase = _next(stage, phase, shape)


@gluon.jit
def _copy_scales(call: tl.tuple, weights: tl.tuple, ring: tl.tuple, shape: tl.tuple) -> None:
    """Each cache line that a copy touches costs shared memory a cycle. So a token's scales come in runs of steps."""
    RUNS: tl.constexpr = gl.BlockedLayout([1, 1], [shape.run, _LANES // shape.run], [1, 1], [1, 0])
    in_run, rows = gl.arange(0, shape.run, gl.SliceLayout(1, RUNS)), gl.arange(0, ROWS, gl.SliceLayout(0, RUNS))
    stage, phase, count = gl.to_tensor(0), gl.to_tensor(1), gl.to_tensor(0)
    gdc_wait()
    for tile in range(gl.program_id(0), _token_tiles(call, shape) * shape.channel_tiles, gl.num_programs(0)):
        first_token, which, start = _place(tile, call, weights.widths, shape)
        parts = gl.cdiv(gl.minimum(call.end - first_token, shape.tokens), ROWS)
        own = which + gl.arange(0, _LANES, gl.BlockedLayout([1], [32], [1], [0])) % (shape.columns // shape.channels)
        of_blocks = pick(weights.scales, own) + gl.full_like(own, start // STEP) * pick(weights.row_strides, own)
        for step in range(gl.cdiv(shape.depth, STEP)):
            mbarrier.wait(ring.empty.index(stage), phase)
            for part in range(gl.where(step % shape.run == 0, parts, 0)):
                tokens = gl.minimum(first_token + part * ROWS + rows, call.end - 1)[None, :] * shape.scale_token_stride
                of_groups = call.scale + (step + in_run)[:, None] * call.scale_group_stride + tokens
                async_copy_global_to_shared(ring.of_groups.index(_run_of(count, shape) + part), of_groups)
            of_step = of_blocks + step * pick(weights.group_strides, own)
            async_copy_global_to_shared(ring.of_blocks.index(stage), of_step)
            mbarrier_arrive(ring.full.index(stage), increment_count=False)
            stage, phase = _next(stage, phase, shape)
            count += 1


@gluon.jit
def _of_channels(
    tensors: tl.tuple, strides: "tl.tuple | None", widths: tl.tuple, place: tl.tuple, shape: tl.tuple
) -> tl.tensor:
    """A value for each column of a tile, at one register a thread. Past a weight's end, the last repeats."""
    columns = gl.arange(0, shape.columns, gl.BlockedLayout([1], [32], [4], [0]))
    which = columns // shape.channels if shape.gated else place[1]
    channels = gl.minimum(place[2] + columns % shape.channels, pick(widths, which) - 1)
    return gl.load(pick(tensors, which) + (channels if strides is None else channels * pick(strides, which)))


@gluon.jit
def _factors(of_groups: tl.tensor, of_blocks: tl.tensor, LAYOUT: tl.constexpr, shape: tl.tuple) -> tl.tensor:
    """Of a step's product in blocks, from its scales in the ring."""
    of_groups = of_groups.load(gl.SliceLayout(1, LAYOUT))[:, None]
    factors = of_groups * of_blocks.slice(0, 1).load(gl.SliceLayout(1, LAYOUT))[:, None]
    if shape.gated:
        of_up = of_groups * of_blocks.slice(1, 1).load(gl.SliceLayout(1, LAYOUT))[:, None]
        is_gate = gl.arange(0, shape.columns, gl.SliceLayout(0, LAYOUT))[None, :] < shape.channels
        factors = gl.where(is_gate, factors, of_up)
    return factors


@gluon.jit
def _fma_here(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    """LLVM would move a plain one past the next product, and registers have no room for two."""
    return gl.inline_asm_elementwise("fma.rn.f32 $0, $1, $2, $3;", "=f,f,f,f", [a, b, c], gl.float32, False, 1)


@gluon.jit
def _halves(value: tl.tensor) -> tl.tuple:
    return gl.split(value.reshape([ROWS, 2, value.shape[1] // 2]).permute((0, 2, 1)))


@gluon.jit
def _store(
    value: tl.tensor, products: tl.tuple, buffer: tl.tensor, which: tl.tensor, at: tl.tuple, shape: tl.tuple
) -> None:
    """TMA leaves out what lies outside a tensor."""
    value = value.to(buffer.dtype)
    tma.store_wait(0)
    gl.thread_barrier()
    buffer.store(value)
    hopper.fence_async_shared()
    gl.thread_barrier()
    for index in gl.static_range(shape.products):
        if which == index:
            tma.async_copy_shared_to_global(products[index], at, buffer)


@gluon.jit
def _multiply(
    call: tl.tuple,
    weights: tl.tuple,
    products: tl.tuple,
    activation: "tl.tuple | None",
    ring: tl.tuple,
    shape: tl.tuple,
    buffers: tl.tensor,
    WARPGROUP: tl.constexpr,
) -> None:
    LAYOUT: tl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, shape.columns, 32])
    PARTS: tl.constexpr = shape.tokens // shape.warpgroups // ROWS
    zeros = gl.zeros([ROWS, shape.columns], gl.float32, LAYOUT)
    by_step = _reinterpret(ring.of_groups, gl.float32, [ring.of_groups.shape[0] * shape.run, ROWS], _PLAIN)
    stage, phase, count = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0)
    gdc_wait()
    gdc_launch_dependents()
    for tile in range(gl.program_id(0), _token_tiles(call, shape) * shape.channel_tiles, gl.num_programs(0)):
        place = _place(tile, call, weights.widths, shape)
        first_token, totals, of_tokens = place[0] + WARPGROUP * PARTS * ROWS, (zeros,) * PARTS, ()
        # Loaded here, so that their latency hides behind the loop.
        if not shape.blocked:
            for part in gl.static_range(PARTS):
                tokens = first_token + part * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
                of_tokens += (
                    gl.load(call.scale + gl.minimum(tokens, call.end - 1) * shape.scale_token_stride)[:, None],
                )
            of_channels = _of_channels(weights.scales, weights.row_strides, weights.widths, place, shape)
        if shape.biased:
            biases = _of_channels(weights.biases, None, weights.widths, place, shape)

        for _ in range(gl.cdiv(shape.depth, STEP)):
            mbarrier.wait(ring.full.index(stage), phase)
            right, product, sums = ring.weights.index(stage).permute((1, 0)), zeros, ()
            for part in gl.static_range(PARTS):
                if shape.blocked:
                    row = (_run_of(count, shape) + WARPGROUP * PARTS + part) * shape.run + count % shape.run
                    factors = _factors(by_step.index(row), ring.of_blocks.index(stage), LAYOUT, shape)
                left = ring.codes.index(stage * shape.warpgroups + WARPGROUP).slice(part * ROWS, ROWS)
                # Tensor cores keep about 14 bits of a sum of FP8 products, so each step's starts from zero. `adds` is
                # always false. As ptxas cannot know that, it keeps both parts in one set of registers; two would spill.
                adds = call.end < 0 if part > 0 and shape.blocked else False
                product = hopper.warpgroup_mma(left, right, product, use_acc=adds, is_async=True)
                product = hopper.warpgroup_mma_wait(0, [product])
                if part == PARTS - 1:
                    gl.thread_barrier()  # one thread arrives for all four warps
                    mbarrier.arrive(ring.empty.index(stage))
                sums += (_fma_here(product, factors, totals[part]) if shape.blocked else totals[part] + product,)
            totals, count = sums, count + 1
            stage, phase = _next(stage, phase, shape)

        if not shape.blocked:
            of_columns = gl.convert_layout(of_channels, gl.SliceLayout(0, LAYOUT))[None, :]
        if shape.biased:
            bias = gl.convert_layout(biases, gl.SliceLayout(0, LAYOUT))[None, :]
        for part in gl.static_range(PARTS):
            value = totals[part] if shape.blocked else totals[part] * of_tokens[part] * of_columns
            if shape.biased:
                value += bias.to(gl.float32)
            if shape.gated:
                gate, up = _halves(round_to(value, shape.dtype))
                value = activate(activation, gate, up, (), 0)
            pieces = _halves(value) if shape.stored < shape.channels else (value,)
            for piece in gl.static_range(len(pieces)):
                at = (first_token + part * ROWS, place[2] + piece * shape.stored)
                _store(pieces[piece], products, buffers.index(WARPGROUP), place[1], at, shape)
    tma.store_wait(0)


@gluon.jit
def _rest() -> None:
    """Gluon takes only a list of roles that is written out. One that a tiling lacks gets a warp, which does nothing."""


@gluon.jit(repr=lambda kernel: kernel.constants["NAME"], do_not_specialize=["end", "scale_group_stride", "begin"])
def persistent_kernel(
    codes: tl.tensor,  # this and the next eight are tensor descriptors, which a tuple cannot bring
    weight0: tl.tensor,
    weight1: "tl.tensor | None",
    weight2: "tl.tensor | None",
    weight3: "tl.tensor | None",
    product0: tl.tensor,  # with an activation, the one place for its value
    product1: "tl.tensor | None",
    product2: "tl.tensor | None",
    product3: "tl.tensor | None",
    scale: tl.tensor,
    weights: tl.tuple,
    activation: "tl.tuple | None",
    scale_group_stride: tl.int32,
    begin: tl.int32,
    end: tl.int32,
    shape: tl.tuple,
    NAME: tl.constexpr,
    SOURCE_DIGEST: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    GROUPS: tl.constexpr = shape.warpgroups
    SHARE: tl.constexpr = shape.tokens // GROUPS
    FEW: tl.constexpr = FEW_REGISTERS
    ring = _Ring(
        gl.allocate_shared_memory(codes.dtype, [shape.stages * GROUPS, SHARE, STEP], codes.layout),
        gl.allocate_shared_memory(codes.dtype, [shape.stages, shape.columns, STEP], weight0.layout),
        gl.allocate_shared_memory(gl.float32, [shape.runs * shape.tokens // ROWS, shape.run, ROWS], _PLAIN_ROWS),
        gl.allocate_shared_memory(gl.float32, [shape.stages, _LANES], _PLAIN),
        gl.allocate_shared_memory(gl.int64, [shape.stages, 1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int64, [shape.stages, 1], mbarrier.MBarrierLayout()),
    )
    buffers = gl.allocate_shared_memory(product0.dtype, [GROUPS, ROWS, shape.stored], product0.layout)
    for stage in gl.static_range(shape.stages):
        mbarrier.init(ring.full.index(stage), 1 + _LANES * shape.blocked)
        mbarrier.init(ring.empty.index(stage), GROUPS)
    hopper.fence_async_shared()
    call, products = _Call(scale, scale_group_stride, begin, end), (product0, product1, product2, product3)
    gl.warp_specialize(
        [
            (_multiply, (call, weights, products, activation, ring, shape, buffers, 0)),
            (_multiply, (call, weights, products, activation, ring, shape, buffers, 1)) if GROUPS > 1 else (_rest, ()),
            (_multiply, (call, weights, products, activation, ring, shape, buffers, 2)) if GROUPS > 2 else (_rest, ()),
            (_copy_codes, (codes, (weight0, weight1, weight2, weight3), call, weights.widths, ring, shape)),
            (_copy_scales, (call, weights, ring, shape)) if shape.blocked else (_rest, ()),
        ],
        [4 if GROUPS > 1 else 1, 4 if GROUPS > 2 else 1, 1, 1],
        # Registers of a thread. The first warpgroup gets the rest.
        [shape.registers if GROUPS > 1 else FEW, shape.registers if GROUPS > 2 else FEW, FEW, FEW],
    )
