"""A matmul of 8-bit codes."""

import torch
from torch import Tensor


def _decode(codes: Tensor) -> Tensor:
    if not codes.is_cpu:
        return codes.float()
    if codes.stride(0) < codes.stride(1):
        return _decode(codes.t()).t()
    # A table look-up is several times faster than the CPU's FP8 cast.
    table = torch.arange(256, dtype=torch.uint8, device="cpu").view(codes.dtype).float()
    return table.expand(len(codes), 256).gather(1, codes.view(torch.uint8).long())


def scaled_mm(
    codes: Tensor, weight: Tensor, scale: Tensor, weight_scale: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    with torch.autocast(codes.device.type, enabled=False):
        product = _decode(codes) @ _decode(weight)
    product = product * scale.reshape(-1, 1) * weight_scale.reshape(1, -1)
    return (product if bias is None else product + bias).to(dtype)
