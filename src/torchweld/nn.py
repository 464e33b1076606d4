"""Layers for inference. Their parameters ask for no gradient, so they fuse outside `torch.no_grad()` too."""

import dataclasses as _dataclasses
from typing import Self

import torch
from torch import Tensor

from torchweld import _compat, _reference, ops
from torchweld._ir import conventions as _conventions
from torchweld._ir import specs as _specs
from torchweld._ops import linear as _linear
from torchweld._ops import products as _products
from torchweld._ops import quantized_layer as _quantized_layer

__all__ = ["QuantLinear", "RMSNorm"]


class RMSNorm(torch.nn.Module):
    """`norm(x)` gives y; `norm(x, residual)` gives (the norm of x + residual, x + residual)."""

    def __init__(
        self,
        hidden: int,
        eps: float = 1e-6,
        *,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        self.eps = eps
        self.weight = torch.nn.Parameter(torch.ones(hidden, dtype=dtype, device=device), requires_grad=False)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor | tuple[Tensor, Tensor]:
        return ops.rms_norm(x, self.weight, self.eps, residual=residual)

    def forward_native(self, x: Tensor, residual: Tensor | None = None) -> Tensor | tuple[Tensor, Tensor]:
        """The same numbers from plain PyTorch."""
        norm = _conventions.rms_norm(x, self.weight, self.eps)
        outputs = _reference.run(_specs.RowOp(norm, add=_conventions.add(x, residual)))
        return outputs["value"] if residual is None else (outputs["value"], outputs["residual"])

    def extra_repr(self) -> str:
        return f"{len(self.weight)}, eps={self.eps}"


class QuantLinear(_quantized_layer.QuantizedLayer):
    """A linear layer that quantizes its input and multiplies it by an FP8 or INT8 `weight` [out_features, in_features].

    `weight_scale` has one element, one for each output channel, or one for each `block_size` of the weight.
    The input is scaled by `input_scale`, or else as `input_quant` says. That defaults to a scale for each
    token, or with blocks for each group of a block's width.
    """

    weight: Tensor
    weight_scale: Tensor
    input_scale: Tensor | None
    _scale_ub: Tensor  # only if `input_quant` has one

    def __init__(
        self,
        weight: Tensor,
        weight_scale: Tensor,
        input_scale: Tensor | None = None,
        bias: Tensor | None = None,
        *,
        block_size: tuple[int, int] | None = None,
        input_quant: ops.Quant | None = None,
    ) -> None:
        super().__init__()
        _products.check_weight(weight.t(), weight_scale, bias, block_size)
        self.out_features, self.in_features = weight.shape
        self.block_size = None if block_size is None else (block_size[0], block_size[1])
        group_size = None if block_size is None else block_size[1]
        if input_quant is not None:
            _check_input_quant(input_quant, weight.dtype, group_size, input_scale)
        quant = input_quant or ops.Quant(weight.dtype, group_size=group_size)
        self._input_quant = _dataclasses.replace(quant, scale_ub=None)
        if quant.scale_ub is not None:  # a buffer, so that it moves with the layer
            self.register_buffer("_scale_ub", quant.scale_ub.to(weight.device), persistent=False)
        self.register_buffer("weight", weight.detach().contiguous())
        self.register_buffer("weight_scale", weight_scale)
        self.register_buffer("input_scale", input_scale)
        self.bias = None if bias is None else torch.nn.Parameter(bias.detach(), requires_grad=False)

    @classmethod
    def from_linear(cls, linear: torch.nn.Linear, *, input_scale: Tensor | None = None) -> Self:
        """Quantizes `linear`'s weight to FP8, with a scale for each output channel."""
        weight, weight_scale = ops.quantize(linear.weight, ops.Quant())
        return cls(weight, weight_scale, input_scale, linear.bias)

    def forward(self, x: Tensor) -> Tensor:
        codes = _compat.own_buffer(self, "weight")
        quant = self._input_quant if self.input_scale is None else ops.Quant(codes.dtype, scale=self.input_scale)
        if hasattr(self, "_scale_ub"):
            quant = _dataclasses.replace(quant, scale_ub=self._scale_ub)
        return _linear.linear(x, quant, codes.t(), self.weight_scale, self.bias, self.block_size)

    def extra_repr(self) -> str:
        quant = self._input_quant
        dynamic = "per tensor" if quant.per_tensor else "per group" if quant.group_size else "per token"
        blocks = f", block_size={self.block_size}" if self.block_size else ""
        return (
            f"{self.in_features}, {self.out_features}, bias={self.bias is not None}, {quant.dtype}{blocks}, "
            f"input scale {dynamic if self.input_scale is None else 'static'}"
        )


class _QuantLinear(_quantized_layer.WeightAsValues, QuantLinear):  # type: ignore[override]
    """What `quantize_` makes, for code that would take the codes in `weight` for values. Pickles hold this name."""

    def _dequantized(self) -> Tensor:
        return _linear.dequantized(_compat.own_buffer(self, "weight").t(), self.weight_scale, self.block_size).t()


def _check_input_quant(
    quant: ops.Quant, dtype: torch.dtype, group_size: int | None, input_scale: Tensor | None
) -> None:
    if input_scale is not None or quant.scale is not None:
        raise ValueError("input_quant says how to compute scales, so it takes no input_scale or scale")
    if quant.dtype != dtype:
        raise ValueError(f"input_quant has dtype {quant.dtype}, but the weight has {dtype}")
    if quant.group_size not in (None, group_size):
        raise ValueError(f"input groups of {quant.group_size} need weight blocks of that width")
