"""A matmul of 8-bit codes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchweld import _compat
from torchweld._ir.specs import Matmul

_FEW_TOKENS = 16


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


def _integer_sums(codes: Tensor, weight: Tensor) -> Tensor | None:
    """Where PyTorch's own kernel is faster than widening the weight."""
    is_fast = len(codes) <= _FEW_TOKENS or torch.backends.cpu.get_cpu_capability() == "AVX512"
    is_plain = codes.is_contiguous() and weight.t().is_contiguous() and codes.stride(0) == len(weight)
    if codes.is_cpu and codes.dtype == torch.int8 and is_fast and is_plain and len(codes) and min(weight.shape) > 1:
        return _compat.int_mm(codes, weight)
    return None


def product(spec: Matmul[Tensor], weight: Tensor, weight_scale: Tensor | None, bias: Tensor | None) -> Tensor:
    """For one of the weights of `spec`."""
    codes, scale, block = spec.codes, spec.scale, spec.block
    sums = None if block else _integer_sums(codes, weight)
    if scale is None or weight_scale is None:
        return (codes.double() @ weight.double()).int() if sums is None else sums
    scale = scale if block and scale.dim() == 2 else scale.reshape(-1, 1)
    weight_scale = scale_of_each_weight(weight, weight_scale, block)
    with torch.autocast(codes.device.type, enabled=False):
        if block is None:
            result = (_decode(codes) @ _decode(weight) if sums is None else sums.float()) * scale * weight_scale
        else:
            scale = scale if scale.shape[1] == 1 else scale.repeat_interleave(block[1], 1)[:, : codes.shape[1]]
            result = (_decode(codes) * scale) @ (_decode(weight) * weight_scale)
    return (result if bias is None else result + bias).to(spec.product_dtype)
