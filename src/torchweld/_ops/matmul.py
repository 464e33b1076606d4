"""`scaled_mm`: a matmul of FP8 codes, scaled per tensor, per token or per output channel."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchweld._ops.library import check_dtype, check_operand, check_shape, define, fall_back, runs_kernels
from torchweld._reference import matmul as reference
from torchweld._specs import ACTIVATION_DTYPES, FP8

_TILE = 16  # the tensor cores' kernels need K, N and addresses to be multiples of this


def check_weight(weight: Tensor, weight_scale: Tensor, bias: Tensor | None) -> None:
    """`weight` is [K, N]."""
    check_dtype("weight", weight.dtype, (FP8,))
    if weight.dim() != 2:
        raise ValueError(f"weight must be a matrix, but has shape {list(weight.shape)}")
    channels = weight.shape[1]
    check_operand("weight_scale", weight_scale, (torch.float32,), weight)
    per_channel = ((channels,), (channels, 1), (1, channels))
    if weight_scale.numel() != 1 and tuple(weight_scale.shape) not in per_channel:
        raise ValueError(
            f"weight_scale must have one element, or one for each of the {channels} output channels, "
            f"but has shape {list(weight_scale.shape)}"
        )
    if bias is not None:
        check_operand("bias", bias, ACTIVATION_DTYPES, weight)
        check_shape("bias", bias, (channels,))


def _check(codes: Tensor, weight: Tensor, scale: Tensor, weight_scale: Tensor, bias: Tensor | None) -> None:
    check_weight(weight, weight_scale, bias)
    check_operand("weight", weight, (codes.dtype,), codes)
    check_operand("scale", scale, (torch.float32,), codes)
    if codes.dim() != 2 or codes.shape[1] != weight.shape[0]:
        raise ValueError(
            f"weight must be [K, N] for an input with K = {codes.shape[-1]}, but has shape {list(weight.shape)}"
        )


def _dense(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    """`tensor`, dense, aligned, and extended with zeros to `shape`."""
    if tensor.shape != shape:
        padding = [side for have, want in zip(tensor.shape, shape, strict=True) for side in (want - have, 0)]
        paddable = tensor.view(torch.uint8) if tensor.dtype == FP8 else tensor
        return F.pad(paddable, padding[::-1]).contiguous().view(tensor.dtype)
    if tensor.is_contiguous() and tensor.data_ptr() % _TILE == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _on_tensor_cores(
    codes: Tensor,
    weight: Tensor,
    scale: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    rows, channels = codes.shape[0], weight.shape[1]
    k, n = (size + -size % _TILE for size in weight.shape)
    if scale.numel() == 1 and weight_scale.numel() == 1:
        scale, weight_scale = _dense(scale.view(1), (1,)), _dense(weight_scale.view(1), (1,))
    else:  # PyTorch takes both scales per tensor or both per row, not one of each
        scale = _dense(scale.reshape(-1).expand(rows), (rows,)).view(rows, 1)
        weight_scale = _dense(weight_scale.reshape(-1).expand(channels), (n,)).view(1, n)
    codes, weight = _dense(codes, (rows, k)), _dense(weight.t(), (n, k)).t()
    if bias is None or bias.dtype == dtype != torch.float32:
        bias = None if bias is None else _dense(bias, (n,))
        product = torch._scaled_mm(codes, weight, scale, weight_scale, bias, out_dtype=dtype)
        return product if n == channels else product[:, :channels].clone(memory_format=torch.contiguous_format)
    # The matmul's own epilogue adds only a 16-bit bias of the output's dtype.
    product = torch._scaled_mm(codes, weight, scale, weight_scale, out_dtype=torch.float32)
    return (product[:, :channels] + bias).to(dtype)


def _run(
    codes: Tensor,
    weight: Tensor,
    scale: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    _check(codes, weight, scale, weight_scale, bias)
    on_tensor_cores = codes.numel() and weight.numel() and runs_kernels(codes.device, True)
    if on_tensor_cores and torch.version.hip and torch.cuda.get_device_capability(codes.device) == (9, 4):
        on_tensor_cores = fall_back(codes.device, "FP8 matmuls", "it multiplies e4m3fnuz, not e4m3fn")
    matmul = _on_tensor_cores if on_tensor_cores else reference.scaled_mm
    return matmul(codes, weight, scale, weight_scale, bias, dtype)


def _fake(
    codes: Tensor,
    weight: Tensor,
    scale: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    _check(codes, weight, scale, weight_scale, bias)
    return codes.new_empty((codes.shape[0], weight.shape[1]), dtype=dtype)


scaled_mm = define(
    "scaled_mm",
    "(Tensor codes, Tensor weight, Tensor scale, Tensor weight_scale, Tensor? bias, ScalarType dtype) -> Tensor",
    _run,
    _fake,
)


class StraightThrough(torch.autograd.Function):
    """Gives `product` the gradients that x @ dequantized(weight) + bias has for `x` and `bias`."""

    @staticmethod
    def forward(
        ctx: Any, product: Tensor, x: Tensor, weight: Tensor, weight_scale: Tensor, bias: Tensor | None
    ) -> Tensor:
        ctx.save_for_backward(weight, weight_scale)
        return product.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, weight_scale = ctx.saved_tensors
        grad_x = (grad.float() * weight_scale.reshape(-1)) @ weight.float().t()
        grad_bias = grad.float().reshape(-1, grad.shape[-1]).sum(0) if ctx.needs_input_grad[4] else None
        return None, grad_x.to(grad.dtype), None, None, grad_bias
