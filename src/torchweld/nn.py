"""Layers for inference. Their parameters ask for no gradient, so they fuse outside `torch.no_grad()` too."""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor

from torchweld import _conventions, _reference, _specs, ops
from torchweld._ops import matmul as _matmul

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


class QuantLinear(torch.nn.Module):
    """A linear layer with an FP8 `weight` [out_features, in_features]; see `ops.fp8_linear`."""

    weight: Tensor
    weight_scale: Tensor
    input_scale: Tensor | None

    def __init__(
        self,
        weight: Tensor,
        weight_scale: Tensor,
        input_scale: Tensor | None = None,
        bias: Tensor | None = None,
    ) -> None:
        super().__init__()
        _matmul.check_weight(weight.t(), weight_scale, bias)
        self.out_features, self.in_features = weight.shape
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
        return ops.fp8_linear(x, self.weight.t(), self.weight_scale, self.input_scale, self.bias)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # `model.half()` and its kin cast every floating-point buffer, which would ruin codes and scales.
        def keep_buffer_dtypes(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            is_buffer = any(tensor is buffer for buffer in self._buffers.values())
            return tensor.to(result.device) if is_buffer and result.dtype != tensor.dtype else result

        return super()._apply(keep_buffer_dtypes, recurse)

    def extra_repr(self) -> str:
        activations = "per token" if self.input_scale is None else "static"
        return f"{self.in_features}, {self.out_features}, bias={self.bias is not None}, input scale {activations}"
