"""Checks of the operands of a matmul."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchweld import _compat
from torchweld._ir.specs import ACTIVATION_DTYPES, CODE_RANGES, GROUP_SIZES, Matmul
from torchweld._ops.checks import check_dtype, check_operand, check_shape

PYTORCHS_BLOCK = (128, 128)
PYTORCHS_BLOCK_DEPTHS = 512  # at other depths it wants the scales padded
DEEPEST_INT8 = (2**31 - 1) // 128**2  # products that an int32 is sure to hold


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
    elif weight.dtype == torch.int8 and depth > DEEPEST_INT8:
        raise ValueError(f"an INT8 weight takes at most {DEEPEST_INT8} input features, but has {depth}")
    if bias is not None:
        check_operand("bias", bias, ACTIVATION_DTYPES, weight)
        check_shape("bias", bias, (channels,))


def check(spec: Matmul[Tensor]) -> None:
    codes, scale, count = spec.codes, spec.scale, len(spec.weights)
    if not count or len(spec.weight_scales) != count * (scale is not None) or len(spec.biases) not in (0, count):
        raise ValueError("a matmul needs weights; if it has scales or biases, one of them for each weight")
    if len({bias.dtype for bias in spec.biases}) > 1:
        raise ValueError("the biases of one matmul must have one dtype")
    for weight, weight_scale, bias in layers(spec):
        if weight_scale is not None:
            check_weight(weight, weight_scale, bias, spec.block)
        check_operand("weight", weight, (codes.dtype,), codes)
        if codes.dim() != 2 or weight.dim() != 2 or codes.shape[1] != weight.shape[0]:
            raise ValueError(
                f"weight must be [K, N] for an input with K = {codes.shape[-1]}, but has shape {list(weight.shape)}"
            )
    if scale is None:
        if (codes.dtype, spec.product_dtype) != (torch.int8, torch.int32) or spec.biases or spec.block:
            raise ValueError("without scales, a matmul takes INT8 codes alone, and gives int32")
        return
    check_operand("scale", scale, (torch.float32,), codes)
    check_dtype("dtype", spec.product_dtype, ACTIVATION_DTYPES)
    tokens, groups = codes.shape[0], -(-codes.shape[1] // spec.block[1]) if spec.block else 1
    has_groups = spec.block and scale.dim() == 2
    for have, want in zip(scale.shape, (tokens, groups), strict=True) if has_groups else [(scale.numel(), tokens)]:
        # An `or` would ask for the value of a size that may depend on data.
        _compat.check_value(
            (have == want) | (have == 1),
            lambda: f"scale must broadcast to {[tokens, groups]}, but has shape {list(scale.shape)}",
        )


def layers(spec: Matmul[Any]) -> list[tuple[Any, ...]]:
    """Each weight with its scale and its bias."""
    return list(itertools.zip_longest(spec.weights, spec.weight_scales, spec.biases))
