"""The two LoRA kernels. They move few bytes, so each program has all its loads in flight at once."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from torchweld._kernels.common.prefetch import prefetch_range
from torchweld._kernels.common.steps import round_to
from torchweld._kernels.matmul.kernel import locate, pick


@triton.jit(repr=lambda kernel: kernel.constants["NAME"], do_not_specialize=["token_count"])
def shrink_kernel(
    x: tl.tensor,
    downs: tl.tuple,
    shrunk: tl.tensor,  # [adapters, tokens, rank]
    token_count: tl.int32,
    RANK: tl.constexpr,
    DEPTH: tl.constexpr,
    STEP: tl.constexpr,
    NAME: tl.constexpr,
    SOURCE_DIGEST: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """A program has one token and one row of an adapter."""
    which, row, token = tl.program_id(0) // RANK, tl.program_id(0) % RANK, tl.program_id(1)
    down = pick(downs, which) + row * DEPTH
    if DEPENDENT_LAUNCH:
        if DEPTH % 8 == 0:
            prefetch_range(down, DEPTH)
        gdc_wait()
        gdc_launch_dependents()
    total = tl.zeros([STEP], tl.float32)
    for done in tl.static_range(0, DEPTH, STEP):
        inputs = done + tl.arange(0, STEP)
        value = round_to(tl.load(x + token * DEPTH + inputs, inputs < DEPTH, 0.0).to(tl.float32), down.dtype.element_ty)
        total = tl.fma(value, tl.load(down + inputs, inputs < DEPTH, 0.0).to(tl.float32), total)
    tl.store(shrunk + (which * token_count + token) * RANK + row, tl.sum(total))


@triton.jit(repr=lambda kernel: kernel.constants["NAME"], do_not_specialize=["token_count"])
def expand_kernel(
    shrunk: tl.tensor,
    adapters: tl.tuple,
    token_count: tl.int32,
    RANK: tl.constexpr,
    STEP: tl.constexpr,
    TOKENS: tl.constexpr,
    CHANNELS: tl.constexpr,
    NAME: tl.constexpr,
    SOURCE_DIGEST: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    token_tiles = tl.cdiv(token_count, TOKENS)
    which, start = locate(adapters.widths, tl.program_id(0) // token_tiles * CHANNELS, CHANNELS)
    width, up = pick(adapters.widths, which), pick(adapters.ups, which) + start * RANK
    if DEPENDENT_LAUNCH:
        if RANK % 8 == 0:
            prefetch_range(up, tl.minimum(width - start, CHANNELS) * RANK)
        gdc_wait()
        gdc_launch_dependents()
    tokens = tl.program_id(0) % token_tiles * TOKENS + tl.arange(0, TOKENS)[:, None].to(tl.int64)
    channels = tl.arange(0, CHANNELS)[None, :]
    is_token, is_channel, places = tokens < token_count, start + channels < width, tokens * width + start + channels
    base, scale = tl.load(pick(adapters.bases, which) + places, is_token & is_channel), pick(adapters.scales, which)
    scale, total = tl.load(scale), tl.zeros([TOKENS, CHANNELS], tl.float32)
    shrunk += (which * token_count + tokens) * RANK
    for done in tl.range(0, RANK, STEP):
        ranks = done + tl.arange(0, STEP)
        left = tl.load(shrunk + ranks[None, :], is_token & (ranks < RANK)[None, :], 0.0)
        right = tl.load(up + channels * RANK + ranks[:, None], is_channel & (ranks < RANK)[:, None], 0.0)
        total = tl.dot(left, right, total, input_precision="ieee")
    update = round_to(round_to(total, up.dtype.element_ty) * scale, up.dtype.element_ty)
    tl.store(pick(adapters.sums, which) + places, base.to(tl.float32) + update, is_token & is_channel)
