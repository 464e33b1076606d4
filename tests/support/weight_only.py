"""Weights in each weight-only format, and their products in float64."""

import torch

from torchweld._ir.formats import BITS, Unpacked, WeightFormat
from torchweld._ir.specs import FP8, Linear, Weight
from torchweld._ops.weight_only import WeightOnlyLinear
from torchweld._reference import weights

# The codes, the group size, the dtype of the scales if it is not the input's, and whether there are zero points.
FORMATS = {
    "int4": ("int4", 128, None, False),
    "int4_zeros": ("int4", 32, None, True),
    "awq": ("int4", 128, None, True),
    "int4_g48": ("int4", 48, None, True),
    "int4_g256": ("int4", 256, torch.float32, False),
    "int4_row": ("int4", 0, None, True),
    "int8": ("int8", 0, torch.float32, False),
    "int8_zeros": ("int8", 64, None, True),
    "nvfp4": ("fp4", 16, FP8, False),
    "mxfp4": ("fp4", 32, torch.float8_e8m0fnu, False),
    "fp8": ("fp8", 0, None, False),
    "fp8_blocks": ("fp8", 128, torch.float32, False),
}
_SPREADS = {"int4": 6, "int8": 100, "fp4": 3, "fp8": 100}  # about that of the codes' values


def make_weight(name, channels, depth, dtype=torch.bfloat16, device="cpu", g_idx=None):
    """Every code but NaN is as likely as any other, and products with standard normal rows are about 1 in size."""
    kind, group_size, scale_dtype, has_zeros = FORMATS[name] if isinstance(name, str) else name
    format, top = WeightFormat(kind, group_size), 1 << BITS[kind]
    shape, size = (channels, format.groups(depth)), depth**-0.5 / _SPREADS[kind]
    codes = torch.randint(top, (channels, depth), dtype=torch.uint8)
    codes = codes.masked_fill(codes & 127 == 127, 1).view(FP8) if kind == "fp8" else codes
    scales, global_scale = 4 ** (torch.rand(shape) - 0.5), None
    if scale_dtype != torch.float8_e8m0fnu:
        scales *= torch.randn(shape).sign()
    if scale_dtype == FP8:
        scales, global_scale = scales * 200, torch.tensor([size / 200])
    scales = (scales if scale_dtype == FP8 else scales * size).to(scale_dtype or dtype)
    zeros = torch.randint(top, shape, dtype=torch.uint8) if has_zeros else None
    tensors = (None if each is None else each.to(device) for each in (codes, scales, zeros, global_scale, g_idx))
    return Unpacked(format, *tensors)


def make_layer(name, channels, depth, dtype=torch.bfloat16, device="cpu", biased=False, g_idx=None):
    bias = torch.randn(channels).to(device, dtype) if biased else None
    return WeightOnlyLinear(make_weight(name, channels, depth, dtype, device, g_idx), bias)


def make_linear(name, tokens, widths, depth, dtype=torch.bfloat16, device="cpu", biased=False):
    """A spec, whose weights are not quantized if `name` is None."""
    x = torch.randn(tokens, depth).to(device, dtype)
    if name is None:
        matrices = [(torch.randn(width, depth) * depth**-0.5).to(device, dtype) for width in widths]
        biases = [torch.randn(width).to(device, dtype) if biased else None for width in widths]
        return Linear(x, [Weight(each, bias=bias) for each, bias in zip(matrices, biases, strict=True)])
    layers = [make_layer(name, width, depth, dtype, device, biased) for width in widths]
    packed = [Weight(each._codes, each.scales, each.zeros, each.global_scale, each.bias) for each in layers]
    return Linear(x, packed, layers[0].format.codes, layers[0]._group_size)


def exact_products(spec):
    wide = Linear(spec.x.float(), spec.weights, spec.format, spec.group_size)
    return [
        spec.x.double() @ weights.values(wide, each).double().t() + (0 if each.bias is None else each.bias.double())
        for each in spec.weights
    ]
