"""Experts ops in each format, and their products in float64."""

import dataclasses

import torch

from support.cases import EPILOGUES
from support.weight_only import FORMATS, make_layer
from torchweld import ops
from torchweld._checkpoint import rounding
from torchweld._ir.operands import mapped
from torchweld._ir.specs import FP8, Experts, ExpertsOp, Gating, Linear, Weight
from torchweld._ir.steps import parse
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
ALL_FORMATS = [*CODES, *FORMATS, "values"]
# Qwen3-30B-A3B and gpt-oss-20b: the format, the experts, a token's choices, the hidden size and an expert's width.
REAL = {"qwen3": ("fp8_block_codes", 128, 8, 2048, 768), "gpt-oss": ("mxfp4", 32, 4, 2880, 2880)}

SILU = Gating("silu", torch.float32, torch.bfloat16, after=parse("bfloat16"))
CLAMPED = Gating(  # gpt-oss's, with a limit that products of about 1 reach
    "silu",
    torch.bfloat16,
    torch.bfloat16,
    before=parse("min 1.0"),
    up_steps=parse("max -1.0; min 1.0; add 1.0; bfloat16"),
    slope=1.702,
)


def make_experts(
    name, rows, choices, count, channels, depth, dtype=torch.bfloat16, device="cpu", stacks=1, per_pair=False
):
    x = torch.randn(rows * choices if per_pair else rows, depth).to(dtype)
    chosen = torch.randint(count, (rows, choices))
    if name == "values":  # views of one tensor, as transformers holds gate and up
        both = (torch.randn(count, stacks * channels, depth) * depth**-0.5).to(device, dtype)
        spec = Experts(x, chosen, [Weight(each) for each in both.chunk(stacks, 1)], dtype)
    elif name in FORMATS:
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
    return mapped(dataclasses.replace(spec, per_pair=per_pair), lambda each: each.to(device))


def with_biases(spec):
    """Interleaved, as gpt-oss holds them."""
    count, channels, _ = spec.weights[0].codes.shape
    biases = torch.randn(count, channels, len(spec.weights)).to(spec.x.device, spec.dtype).unbind(2)
    stacks = [dataclasses.replace(stack, bias=bias) for stack, bias in zip(spec.weights, biases, strict=True)]
    return dataclasses.replace(spec, weights=stacks)


def real_layer(model, tokens, device="cpu", fills=True):
    """The two ops of a layer of `REAL`, each with inputs of its own. The experts are random rows of a small one."""
    name, count, choices, hidden, width = REAL[model]
    chosen = torch.rand(tokens, count).topk(choices).indices.to(device)

    def grown(channels, depth, stacks, per_pair):
        small = make_experts(name, 16, 1, 1, 256, depth, device=device, stacks=stacks)

        def rows(part, *shape):
            if not fills:
                return part.new_empty(*shape, part.shape[1])
            return part.view(torch.uint8)[torch.randint(len(part), shape, device=device)].view(part.dtype)

        inputs = tokens * (choices if per_pair else 1)
        x, scale = mapped([small.x, small.scale], lambda each: rows(each, inputs))
        weights = mapped(small.weights, lambda each: rows(each[0], count, channels * each.shape[1] // 256))
        spec = dataclasses.replace(small, x=x, scale=scale, chosen=chosen, weights=weights, per_pair=per_pair)
        return with_biases(spec) if model == "gpt-oss" else spec

    up, down = grown(width, hidden, 2, False), grown(hidden, width, 1, True)
    first = ExpertsOp(up, CLAMPED) if model == "gpt-oss" else ExpertsOp(up, SILU, EPILOGUES["group128"](up.x))
    return first, ExpertsOp(down, factors=torch.rand(tokens, choices).to(device, down.dtype))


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
        every = torch.einsum("rk,enk->ren", x, matrices) + (0 if stack.bias is None else stack.bias.double())
        yield every[torch.arange(len(x))[:, None], spec.chosen.view(len(x), -1)].flatten(0, 1)
