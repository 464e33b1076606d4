"""A matmul of 8-bit codes, for what `torch._scaled_mm` does not take everywhere: INT8, and scales for blocks."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

_STEP = 128  # of K, unless the scales' blocks set it


class _Tile(NamedTuple):
    tokens: int
    channels: int
    warps: int
    stages: int


_TILES = (_Tile(16, 64, 4, 4), _Tile(64, 64, 4, 4), _Tile(128, 128, 8, 3))


@triton.jit(do_not_specialize=["token_count"])
def torchweld_scaled_mm(
    codes: tl.tensor,
    weight: tl.tensor,
    scale: tl.tensor,
    weight_scale: tl.tensor,
    bias: tl.tensor,
    product: tl.tensor,
    token_count: tl.tensor,
    channel_count: tl.tensor,
    depth: tl.tensor,
    scale_token_stride: tl.tensor,
    scale_group_stride: tl.tensor,
    weight_scale_row_stride: tl.tensor,
    weight_scale_group_stride: tl.tensor,
    BLOCK_CHANNELS: tl.constexpr,  # that share a weight scale; 0 if scales do not change along K
    TOKENS: tl.constexpr,
    CHANNELS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    # Channels take the tile's first axis, since tensor cores need 64 there and tokens may be few.
    tokens = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    channels = tl.program_id(1).to(tl.int64) * CHANNELS + tl.arange(0, CHANNELS)
    is_token, is_channel = tokens < token_count, channels < channel_count
    columns = tl.arange(0, STEP)
    codes += tokens[None, :] * depth + columns[:, None]
    weight += channels[:, None] * depth + columns[None, :]
    scale += tokens * scale_token_stride
    weight_scale += channels // max(BLOCK_CHANNELS, 1) * weight_scale_row_stride

    total = tl.zeros((CHANNELS, TOKENS), tl.float32 if BLOCK_CHANNELS else tl.int32)
    for step in range(tl.cdiv(depth, STEP)):
        inside = columns < depth - step * STEP
        left = tl.load(weight + step * STEP, is_channel[:, None] & inside[None, :], other=0.0)
        right = tl.load(codes + step * STEP, inside[:, None] & is_token[None, :], other=0.0)
        if BLOCK_CHANNELS:
            of_channel = tl.load(weight_scale + step * weight_scale_group_stride, is_channel, other=0.0)
            of_token = tl.load(scale + step * scale_group_stride, is_token, other=0.0)
            total += tl.dot(left, right).to(tl.float32) * of_token[None, :] * of_channel[:, None]
        else:
            total = tl.dot(left, right, total, out_dtype=tl.int32)

    result = total.to(tl.float32)
    if not BLOCK_CHANNELS:
        result = result * tl.load(scale, is_token)[None, :] * tl.load(weight_scale, is_channel)[:, None]
    if bias is not None:
        result += tl.load(bias + channels, is_channel).to(tl.float32)[:, None]
    product += tokens[None, :] * channel_count + channels[:, None]
    tl.store(product, result.to(product.dtype.element_ty), is_channel[:, None] & is_token[None, :])


class Launch(NamedTuple):
    grid: tuple[int, int]
    arguments: tuple[Any, ...]
    options: dict[str, int]


def plan(
    codes: Tensor,
    weight: Tensor,
    scale: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    product: Tensor,
    block: list[int] | None,
) -> Launch:
    """`weight` is [K, N]. Without a `block`, the codes must be INT8."""
    (token_count, depth), channel_count = codes.shape, weight.shape[1]
    block_channels, step = block or (0, _STEP)
    scale = scale.reshape(1, 1) if scale.numel() == 1 else scale.reshape(token_count, -1)
    scale = scale.expand(token_count, triton.cdiv(depth, step))
    if block is None:
        weight_scale = weight_scale.reshape(-1, 1).expand(channel_count, 1)
    tile = next((tile for tile in _TILES if token_count <= tile.tokens), _TILES[-1])
    bias = None if bias is None else bias.contiguous()
    tensors = (codes.contiguous(), weight.t().contiguous(), scale, weight_scale, bias, product)
    sizes = (token_count, channel_count, depth, *scale.stride(), *weight_scale.stride())
    return Launch(
        (triton.cdiv(token_count, tile.tokens), triton.cdiv(channel_count, tile.channels)),
        (*tensors, *sizes, block_channels, tile.tokens, tile.channels, step),
        {"num_warps": tile.warps, "num_stages": tile.stages},
    )


def scaled_mm(
    codes: Tensor,
    weight: Tensor,
    scale: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    block: list[int] | None,
) -> Tensor:
    """For non-empty operands on a GPU."""
    product = codes.new_empty((codes.shape[0], weight.shape[1]), dtype=dtype)
    grid, arguments, options = plan(codes, weight, scale, weight_scale, bias, product, block)
    with torch.cuda.device(codes.device.index):  # Triton launches on the current device, not the tensors'
        torchweld_scaled_mm[grid](*arguments, **options)
    return product
