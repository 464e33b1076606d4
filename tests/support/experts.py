"""Experts ops in each format, and their products in float64."""

import torch

from support.weight_only import FORMATS, make_layer
from torchweld import ops
from torchweld._checkpoint import rounding
from torchweld._ir.operands import mapped
from torchweld._ir.specs import FP8, Experts, Linear, Weight
from torchweld._reference import weights

# With 8-bit inputs: the codes, the rows (0 for all) and columns under a weight scale, and whether inputs have groups.
CODES = {
    "fp8_codes": (FP8, 1, 0, False),
    "fp8_tensor_codes": (FP8, 0, 0, False),
    "fp8_block_codes": (FP8, 128, 128, True),
    "fp8_group_codes": (FP8, 1, 32, False),
    "int8_codes": (torch.int8, 1, 0, False),
    "int8_block_codes": (torch.int8, 16, 64, True),
}
ALL_FORMATS = [*CODES, *FORMATS]


def make_experts(name, rows, choices, count, channels, depth, dtype=torch.bfloat16, device="cpu", stacks=1):
    x, chosen = torch.randn(rows, depth).to(dtype), torch.randint(count, (rows, choices))
    if name in FORMATS:
        layers = [[make_layer(name, channels, depth, dtype) for _ in range(count)] for _ in range(stacks)]
        parts = [[(one._codes, one.scales, one.zeros, one.global_scale) for one in each] for each in layers]
        first = layers[0][0]
        spec = Experts(x, chosen, [_stacked(each) for each in parts], dtype, first.format.codes, first._group_size)
    else:
        kind, block_rows, size, has_groups = CODES[name]
        block_rows = block_rows or channels

        def expert():
            values = torch.randn(channels, depth) * depth**-0.5
            codes, scales = rounding.to_codes(values, kind, (block_rows, size or depth))
            return codes, scales * 4 ** (torch.rand(scales.shape) - 0.5), None, None

        codes, scale = ops.quantize(x, ops.Quant(kind, group_size=size if has_groups else None))
        parts = [_stacked([expert() for _ in range(count)]) for _ in range(stacks)]
        spec = Experts(codes, chosen, parts, dtype, None, size, scale, block_rows)
    return mapped(spec, lambda each: each.to(device))


def _stacked(experts):
    return Weight(*(None if parts[0] is None else torch.stack(parts) for parts in zip(*experts, strict=True)))


def exact_products(spec):
    x, depth = spec.x.double(), spec.x.shape[1]

    def spread(scales, rows=1):
        wide = scales.double().repeat_interleave(rows, 0)
        return wide.repeat_interleave(spec.group_size, 1)[:, :depth] if scales.shape[1] > 1 else wide

    def values(weight):
        if spec.scale is None:
            return weights.values(Linear(x.float(), [weight], spec.format, spec.group_size), weight).double()
        return weight.codes.double() * spread(weight.scales, spec.block_rows)[: len(weight.codes)]

    x = x if spec.scale is None else x * spread(spec.scale)
    for stack in spec.weights:
        matrices = torch.stack([values(mapped(stack, lambda each, at=at: each[at])) for at in range(len(stack.codes))])
        every = torch.einsum("rk,enk->ren", x, matrices)
        yield every[torch.arange(len(x))[:, None], spec.chosen].flatten(0, 1)
