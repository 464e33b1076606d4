"""The values of a weight's codes, and their product with an input that is not quantized."""

import torch
import torch.nn.functional as F
from torch import Tensor

from torchweld._ir.formats import BITS, FP4_VALUES, Unpacked, WeightFormat
from torchweld._ir.specs import FP8, Linear, Weight
from torchweld._reference import packing


def dequantized(weight: Unpacked) -> Tensor:
    """fp32 [N, K]."""
    kind, codes, depth = weight.format.codes, weight.codes, weight.codes.shape[1]
    in_order = torch.arange(depth, device=codes.device) // (weight.format.group_size or depth)
    groups = in_order if weight.g_idx is None else weight.g_idx.long()
    if kind == "fp4":
        table = torch.tensor([*FP4_VALUES, *(-value for value in FP4_VALUES)], device=codes.device)
        values = table[codes.long()]
    elif kind == "fp8":
        values = codes.float()
    else:
        values = codes.float() - (1 << BITS[kind] - 1 if weight.zeros is None else weight.zeros.float()[:, groups])
    scales = weight.scales.float() if weight.global_scale is None else weight.scales.float() * weight.global_scale
    return values * scales[:, groups]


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
        return F.linear(spec.x, values(spec, weight), weight.bias)
