"""A linear layer on 8-bit codes: quantize the input, multiply, and pass gradients straight through."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchweld import _compat
from torchweld._ir.specs import Matmul, MatmulOp
from torchweld._ops import eager
from torchweld._ops.functional import quantize
from torchweld._ops.matmul import MATMUL
from torchweld._ops.quant import Quant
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
    codes, scale = quantize(x, quant)
    tensors = [codes.view(-1, x.shape[-1]), weight, scale, weight_scale, bias]
    detached = [each.detach() if each is not None and each.requires_grad else each for each in tensors]
    (product,) = eager.call(MATMUL, _matmul_op, detached, x.dtype, *(block or ()))
    product = product.view(*x.shape[:-1], weight.shape[-1])
    if _compat.in_forward_mode():  # adds zeros, which carry the derivatives
        change = (x - x.detach()).float() @ dequantized(weight, weight_scale, block)
        return product + (change if bias is None else change + (bias - bias.detach())).to(x.dtype)
    if torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
        return _StraightThrough.apply(product, x, weight, weight_scale, bias, block)
    return product


def _matmul_op(
    codes: Any, weight: Any, scale: Any, weight_scale: Any, bias: Any, dtype: torch.dtype, *block: int
) -> MatmulOp[Any]:
    return MatmulOp(Matmul.of_one(codes, weight, scale, weight_scale, bias, dtype, block or None), is_unfused=True)


def dequantized(weight: Tensor, weight_scale: Tensor, block: Sequence[int] | None) -> Tensor:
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
        grad_x = grad.float() @ dequantized(weight, weight_scale, ctx.block).t()
        grad_bias = grad.float().reshape(-1, grad.shape[-1]).sum(0) if ctx.needs_input_grad[4] else None
        return None, grad_x.to(grad.dtype), None, None, grad_bias, None
