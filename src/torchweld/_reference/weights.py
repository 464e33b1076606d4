"""The values of a weight's codes, and their product with an input that is not quantized."""

import torch
import torch.nn.functional as F
from torch import Tensor

from torchweld._ir.formats import BITS, Unpacked, WeightFormat
from torchweld._ir.specs import FP8, Linear, Weight
from torchweld._reference import packing


def dequantized(weight: Unpacked) -> Tensor:
    """fp32 [N, K]."""
    kind, codes, (count, depth) = weight.format.codes, weight.codes, weight.codes.shape
    size = min(weight.format.group_size or depth, depth)

    def of_inputs(of_groups: Tensor) -> Tensor:
        if weight.g_idx is not None:
            return of_groups[:, weight.g_idx.long()]
        return of_groups[:, :, None].expand(-1, -1, size).reshape(count, -1)[:, :depth]

    if kind == "fp4":
        # Placed at the low end of fp16's exponent, as in the kernel. A table would be a copy from the host.
        bits = codes.short()
        values = ((bits & 8) << 12 | (bits & 7) << 9).view(torch.float16).float() * 2.0**14
    elif kind == "fp8":
        values = codes.float()
    else:
        values = codes.float() - (1 << BITS[kind] - 1 if weight.zeros is None else of_inputs(weight.zeros.float()))
    scales = weight.scales.float() if weight.global_scale is None else weight.scales.float() * weight.global_scale
    return values * of_inputs(scales)


def unpacked(weight: Weight[Tensor], format: WeightFormat, depth: int) -> Unpacked:
    assert weight.scales is not None
    codes = packing.unpacked(weight.codes, BITS[format.codes], depth)
    codes = codes.view(FP8) if format.codes == "fp8" else codes
    return Unpacked(format, codes, weight.scales, weight.zeros, weight.global_scale)


def values(spec: Linear[Tensor], weight: Weight[Tensor]) -> Tensor:
    """[N, K] in the dtype of x, for one of the weights of `spec`."""
    if spec.format is None:
        return weight.codes
    return dequantized(unpacked(weight, WeightFormat(spec.format, spec.group_size), spec.x.shape[1])).to(spec.x.dtype)


def product(spec: Linear[Tensor], weight: Weight[Tensor]) -> Tensor:
    with torch.autocast(spec.x.device.type, enabled=False):
        x, bias = spec.x, weight.bias
        if spec.in_fp32:
            return F.linear(x.float(), values(spec, weight).float(), None if bias is None else bias.float())
        return F.linear(x, values(spec, weight), bias)
