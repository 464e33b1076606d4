"""Operands for matmuls, their products in float64, and the checks that both matmul kernels get."""

import itertools

import torch

from support import calls
from support.cases import EPILOGUES
from support.checks import Contract
from torchweld import _reference
from torchweld._ir.specs import Activate, Matmul, MatmulOp, RowOp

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


def run_guarded(kind, spec, gpu, warm_up=False, **flags):
    """Each product lies inside a larger buffer, whose edges must stay as they were."""
    device, tokens = spec.codes.device, len(spec.codes)
    buffers = [torch.full((tokens + 2, w.shape[1]), 7, dtype=spec.product_dtype, device=device) for w in spec.weights]
    op, tensors = calls.as_planned(MatmulOp(spec, **flags))
    products = dict(enumerate(each[1:-1] for each in buffers))
    kernel = kind(op, calls.at_the_end(products), gpu)
    if warm_up:  # only the first launch goes through Triton
        kernel([*tensors, *map(torch.empty_like, products.values())], tokens)
    kernel([*tensors, *products.values()], tokens)
    assert all((buffer[[0, -1]] == 7).all() for buffer in buffers)
    return list(products.values())


def check_activation(spec, function, epilogue, store_value):
    """The fused op must give the activation of the products that it gives without one. Returns that op."""
    activation = Activate(function, torch.float32, torch.bfloat16, torch.bfloat16)
    given = list(calls.call(MatmulOp(spec)).values())
    row_op = RowOp(activation.of(*given), EPILOGUES[epilogue](given[0]), store_value=store_value)
    op = MatmulOp(spec, activation, row_op.epilogue, store_value)
    with Contract(fewest_codes=500) as contract:
        contract.check(calls.call(op), _reference.run(row_op), torch.bfloat16)
    return op
