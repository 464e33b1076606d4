"""Operands for matmuls, and their products in float64."""

import itertools

import torch

from torchweld._ir.specs import Matmul

FP8 = torch.float8_e4m3fn


def operands(tokens, channels, depth, codes, block, device, static=False):
    """Rows and blocks differ in size, so that a scale from the wrong place shows."""

    def random_codes(*shape):
        return (30 * torch.randn(shape, device=device)).clamp(-127, 127).to(codes)

    groups = -(-depth // block[1]) if block else 1
    scale = 0.1 + torch.rand((1,) if static else (tokens, groups), device=device)
    weight_scale = 0.1 + torch.rand(-(-channels // block[0]) if block else channels, groups, device=device)
    return random_codes(tokens, depth), random_codes(channels, depth), scale / 30, weight_scale / 30


def make_matmul(tokens, widths, depth, codes=FP8, block=None, dtype=torch.bfloat16, device="cpu", **flags):
    """The products are about 1 in size. The `flags` are `static` and `biased`."""
    layers = [operands(tokens, width, depth, codes, block, device, flags.get("static")) for width in widths]
    x, _, scale, _ = layers[0]
    biases = [torch.randn(width, dtype=dtype, device=device) for width in widths if flags.get("biased")]
    weights, weight_scales = [each[1].t() for each in layers], [each[3] * 2 * depth**-0.5 for each in layers]
    return Matmul(x, weights, scale, weight_scales, biases, dtype, block)


def values(codes, scale, block):
    rows, columns = block or (1, codes.shape[1])
    spread = torch.kron(scale.double(), torch.ones(rows, columns, dtype=torch.float64, device=codes.device))
    return codes.double() * (scale if scale.numel() == 1 else spread[: len(codes), : codes.shape[1]])


def exact_products(spec):
    x = values(spec.codes, spec.scale, spec.block and (1, spec.block[1]))
    layers = itertools.zip_longest(spec.weights, spec.weight_scales, spec.biases, fillvalue=0)
    return [x @ values(weight.t(), scale, spec.block).t() + bias for weight, scale, bias in layers]
