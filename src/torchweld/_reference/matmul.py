"""A matmul of 8-bit codes."""

from collections.abc import Sequence

import torch
from torch import Tensor


def _decode(codes: Tensor) -> Tensor:
    if not (codes.is_cpu and codes.is_floating_point()):
        return codes.float()
    if codes.stride(0) < codes.stride(1):
        return _decode(codes.t()).t()
    # A table look-up is several times faster than the CPU's FP8 cast.
    table = torch.arange(256, dtype=torch.uint8, device="cpu").view(codes.dtype).float()
    return table.expand(len(codes), 256).gather(1, codes.view(torch.uint8).long())


def scale_of_each_weight(weight: Tensor, weight_scale: Tensor, block: Sequence[int] | None) -> Tensor:
    """Broadcasts against `weight` [K, N]."""
    if block is None:
        return weight_scale.reshape(1, -1)
    depth, channels = weight.shape
    return weight_scale.repeat_interleave(block[0], 0)[:channels].repeat_interleave(block[1], 1)[:, :depth].t()


def scaled_mm(
    codes: Tensor,
    weight: Tensor,
    scale: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    block: Sequence[int] | None,
) -> Tensor:
    left, right = _decode(codes), _decode(weight)
    scale = scale if scale.dim() == 2 else scale.reshape(-1, 1)
    weight_scale = scale_of_each_weight(weight, weight_scale, block)
    with torch.autocast(codes.device.type, enabled=False):
        if block is None:
            product = (left @ right) * scale * weight_scale
        else:
            scale = scale if scale.shape[1] == 1 else scale.repeat_interleave(block[1], 1)[:, : codes.shape[1]]
            product = (left * scale) @ (right * weight_scale)
    return (product if bias is None else product + bias).to(dtype)
