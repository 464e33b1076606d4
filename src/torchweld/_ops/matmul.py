"""`scaled_mm`: a matmul of 8-bit codes, scaled per tensor, per token, per output channel or per block."""

import functools
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from torchweld._ops.library import check_dtype, check_operand, check_shape, define, fall_back, runs_kernels
from torchweld._reference import matmul as reference
from torchweld._specs import ACTIVATION_DTYPES, CODE_RANGES, FP8, FP8_FNUZ, GROUP_SIZES

_TILE = 16  # the tensor cores' kernels need K, N and addresses to be multiples of this
_DEEPEST_INT8 = (2**31 - 1) // 128**2  # products that an int32 is sure to hold


@functools.cache
def native_fp8(device: torch.device) -> torch.dtype:
    """The kind of FP8 that `device` multiplies."""
    is_gfx942 = device.type == "cuda" and torch.version.hip and torch.cuda.get_device_capability(device) == (9, 4)
    return FP8_FNUZ if is_gfx942 else FP8


def check_weight(weight: Tensor, weight_scale: Tensor, bias: Tensor | None, block: Sequence[int] | None) -> None:
    """`weight` is [K, N]. A `block` is (channels, depth), and its scales lie as the weight's transpose does."""
    check_dtype("weight", weight.dtype, tuple(CODE_RANGES))
    if weight.dim() != 2:
        raise ValueError(f"weight must be a matrix, but has shape {list(weight.shape)}")
    depth, channels = weight.shape
    check_operand("weight_scale", weight_scale, (torch.float32,), weight)
    if block is not None:
        if len(block) != 2 or block[0] < 1 or block[1] not in GROUP_SIZES:
            raise ValueError(f"block_size must be (any number of rows, one of {GROUP_SIZES}), but is {tuple(block)}")
        check_shape("weight_scale", weight_scale, (-(-channels // block[0]), -(-depth // block[1])))
    elif weight_scale.numel() != 1 and tuple(weight_scale.shape) not in ((channels,), (channels, 1), (1, channels)):
        raise ValueError(
            f"weight_scale must have one element, or one for each of the {channels} output channels, "
            f"but has shape {list(weight_scale.shape)}"
        )
    elif weight.dtype == torch.int8 and depth > _DEEPEST_INT8:
        raise ValueError(f"an INT8 weight takes at most {_DEEPEST_INT8} input features, but has {depth}")
    if bias is not None:
        check_operand("bias", bias, ACTIVATION_DTYPES, weight)
        check_shape("bias", bias, (channels,))


def _check(
    codes: Tensor, weight: Tensor, scale: Tensor, weight_scale: Tensor, bias: Tensor | None, block: list[int] | None
) -> None:
    check_weight(weight, weight_scale, bias, block)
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
        paddable = tensor.view(torch.uint8) if tensor.dtype in CODE_RANGES else tensor
        return F.pad(paddable, padding[::-1]).contiguous().view(tensor.dtype)
    if tensor.is_contiguous() and tensor.data_ptr() % _TILE == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _through_pytorch(
    codes: Tensor,
    weight: Tensor,
    scale: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    block: None,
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


def _implementation(codes: Tensor, block: list[int] | None) -> Callable[..., Tensor]:
    is_fp8 = codes.is_floating_point()
    if not runs_kernels(codes.device, is_fp8):
        return reference.scaled_mm
    if is_fp8 and codes.dtype != native_fp8(codes.device):
        fall_back(codes.device, "FP8 matmuls", f"it multiplies {native_fp8(codes.device)}, not {codes.dtype}")
        return reference.scaled_mm
    if is_fp8 and block is None:
        return _through_pytorch
    from torchweld._kernels import matmul  # a CPU needs no Triton

    return matmul.scaled_mm


def _run(
    codes: Tensor,
    weight: Tensor,
    scale: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    block: list[int] | None,
) -> Tensor:
    _check(codes, weight, scale, weight_scale, bias, block)
    matmul = _implementation(codes, block) if codes.numel() and weight.numel() else reference.scaled_mm
    return matmul(codes, weight, scale, weight_scale, bias, dtype, block)


def _fake(
    codes: Tensor,
    weight: Tensor,
    scale: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    block: list[int] | None,
) -> Tensor:
    _check(codes, weight, scale, weight_scale, bias, block)
    return codes.new_empty((codes.shape[0], weight.shape[1]), dtype=dtype)


scaled_mm = define(
    "scaled_mm",
    "(Tensor codes, Tensor weight, Tensor scale, Tensor weight_scale, Tensor? bias, ScalarType dtype, int[]? block)"
    " -> Tensor",
    _run,
    _fake,
)
