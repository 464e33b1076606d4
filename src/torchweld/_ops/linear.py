"""A linear layer on 8-bit codes: quantize the input, multiply, and pass gradients straight through."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchweld import _compat
from torchweld._ir.specs import Producer, RowOp
from torchweld._ops import rows
from torchweld._ops.quant import Quant, epilogue_of
from torchweld._ops.scaled_mm import scaled_mm
from torchweld._reference.matmul import scale_of_each_weight


def linear(
    x: Tensor,
    quant: Quant,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    block: Sequence[int] | None = None,
) -> Tensor:
    """`weight` is [K, N]."""
    quantized = rows.call(RowOp(Producer(x), epilogue_of(quant, x)))
    codes, scale = quantized["codes"].view(-1, x.shape[-1]), quantized.get("scales", quant.scale)
    detached = [t.detach() if t is not None and t.requires_grad else t for t in (weight, scale, weight_scale, bias)]
    product = scaled_mm(codes, *detached, x.dtype, block).view(*x.shape[:-1], weight.shape[-1])
    if _compat.in_forward_mode():  # adds zeros, which carry the derivatives
        change = (x - x.detach()).float() @ _dequantized(weight, weight_scale, block)
        return product + (change if bias is None else change + (bias - bias.detach())).to(x.dtype)
    if torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
        return _StraightThrough.apply(product, x, weight, weight_scale, bias, block)
    return product


def _dequantized(weight: Tensor, weight_scale: Tensor, block: Sequence[int] | None) -> Tensor:
    return weight.float() * scale_of_each_weight(weight, weight_scale, block)


class _StraightThrough(torch.autograd.Function):
    """Gives `product` the gradients that x @ dequantized(weight) + bias has for `x` and `bias`."""

    @staticmethod
    def forward(
        ctx: Any,
        product: Tensor,
        x: Tensor,
        weight: Tensor,
        weight_scale: Tensor,
        bias: Tensor | None,
        block: Sequence[int] | None,
    ) -> Tensor:
        ctx.save_for_backward(weight, weight_scale)
        ctx.block = block
        return product.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, weight_scale = ctx.saved_tensors
        grad_x = grad.float() @ _dequantized(weight, weight_scale, ctx.block).t()
        grad_bias = grad.float().reshape(-1, grad.shape[-1]).sum(0) if ctx.needs_input_grad[4] else None
        return None, grad_x.to(grad.dtype), None, None, grad_bias, None
