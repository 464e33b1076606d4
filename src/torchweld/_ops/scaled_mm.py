"""`scaled_mm`: the matmul of a quantized linear layer, scaled per tensor, token, output channel or block."""

from typing import Any

import torch
from torch import Tensor

from torchweld._ir.specs import Matmul, T
from torchweld._ops import products
from torchweld._ops.library import define
from torchweld._ops.matmul import MOST_TOKENS


def as_spec(
    codes: T, weight: T, scale: T, weight_scale: T, bias: T | None, dtype: torch.dtype, block: list[int] | None
) -> Matmul[T]:
    return Matmul(codes, [weight], scale, [weight_scale], [] if bias is None else [bias], dtype, block)


def _run(*arguments: Any) -> Tensor:
    """Plain FP8 is left to PyTorch's kernel, until the `matmul` rewrite replaces this op."""
    products.check(spec := as_spec(*arguments))
    return products.compute(spec, prefers_ours=spec.block is not None and len(spec.codes) <= MOST_TOKENS)[0]


def _fake(*arguments: Any) -> Tensor:
    products.check(spec := as_spec(*arguments))
    return spec.codes.new_empty((spec.codes.shape[0], spec.weights[0].shape[1]), dtype=spec.product_dtype)


scaled_mm = define(
    "scaled_mm",
    "Tensor codes, Tensor weight, Tensor scale, Tensor weight_scale, Tensor? bias, ScalarType dtype, int[]? block",
    "Tensor",
    _run,
    _fake,
)
