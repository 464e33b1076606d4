"""Functional forms of torchweld's ops. Each runs a kernel on a GPU and plain PyTorch on a CPU.

Quantized codes and their scales carry no gradient. The norms and `fp8_linear` do.
"""

import dataclasses
from typing import overload

import torch
from torch import Tensor

from torchweld import _reference, _specs
from torchweld._ops import matmul as _matmul
from torchweld._ops import rows as _rows
from torchweld._ops import shapes as _shapes

__all__ = ["Quant", "fp8_linear", "quantize", "rms_norm", "rms_norm_quant", "scaled_fp8_quant"]


@dataclasses.dataclass(frozen=True, eq=False)
class Quant:
    """How to quantize: by a static `scale`, or else per token, with each row's maximum capped at `scale_ub`.

    Both are one-element fp32 tensors on the input's device.
    """

    dtype: torch.dtype = torch.float8_e4m3fn
    _: dataclasses.KW_ONLY
    scale: Tensor | None = None
    scale_ub: Tensor | None = None


def _detached(name: str, scalar: Tensor | None) -> Tensor | None:
    if scalar is not None and not isinstance(scalar, Tensor):
        raise TypeError(f"{name} must be a one-element fp32 tensor, but is a {type(scalar).__name__}")
    return scalar.detach() if scalar is not None and scalar.requires_grad else scalar


def _epilogue(quant: Quant) -> _specs.Quantize[Tensor]:
    return _specs.Quantize(quant.dtype, _detached("scale", quant.scale), _detached("scale_ub", quant.scale_ub))


def _quantized(producer: _specs.Producer[Tensor], quant: Quant) -> dict[str, Tensor]:
    outputs = _rows.call(_specs.RowOp(producer, _epilogue(quant), store_value=False))
    return outputs if quant.scale is None else {**outputs, "scales": quant.scale}


def quantize(x: Tensor, quant: Quant) -> tuple[Tensor, Tensor]:
    """Returns (codes, scale), with x ~ codes * scale. Per-token scales have shape [tokens, 1]."""
    outputs = _quantized(_specs.Producer(x), quant)
    return outputs["codes"], outputs["scales"]


@overload
def rms_norm(x: Tensor, weight: Tensor | None, eps: float, *, residual: None = None) -> Tensor: ...
@overload
def rms_norm(x: Tensor, weight: Tensor | None, eps: float, *, residual: Tensor) -> tuple[Tensor, Tensor]: ...
def rms_norm(
    x: Tensor, weight: Tensor | None, eps: float, *, residual: Tensor | None = None
) -> Tensor | tuple[Tensor, Tensor]:
    """The norm of `x` over its last axis; with a residual, (the norm of x + residual, x + residual)."""
    outputs = _rows.call(_specs.RowOp(_specs.own_rms_norm(x, weight, eps, residual), None, store_value=True))
    return outputs["value"] if residual is None else (outputs["value"], outputs["residual"])


@overload
def rms_norm_quant(
    x: Tensor, weight: Tensor | None, eps: float, quant: Quant, *, residual: None = None
) -> tuple[Tensor, Tensor]: ...
@overload
def rms_norm_quant(
    x: Tensor, weight: Tensor | None, eps: float, quant: Quant, *, residual: Tensor
) -> tuple[Tensor, Tensor, Tensor]: ...
def rms_norm_quant(
    x: Tensor, weight: Tensor | None, eps: float, quant: Quant, *, residual: Tensor | None = None
) -> tuple[Tensor, ...]:
    """`rms_norm` then `quantize` in one kernel: (codes, scale), and x + residual if there is a residual."""
    outputs = _quantized(_specs.own_rms_norm(x, weight, eps, residual), quant)
    if residual is None:
        return outputs["codes"], outputs["scales"]
    return outputs["codes"], outputs["scales"], outputs["residual"]


def scaled_fp8_quant(
    x: Tensor,
    scale: Tensor | None = None,
    *,
    scale_ub: Tensor | None = None,
    use_per_token_if_dynamic: bool = False,
) -> tuple[Tensor, Tensor]:
    """Quantizes to FP8 and returns (codes, scale).

    Without a `scale`, one is computed for the whole tensor (shape [1]) or for each token ([tokens, 1]).
    """
    quant = Quant(scale=scale, scale_ub=scale_ub)
    if scale is None and not use_per_token_if_dynamic:
        _shapes.check_quantize(_epilogue(quant), x)
        amax = x.detach().abs().amax().float() if x.numel() else x.new_zeros((), dtype=torch.float32)
        quant = Quant(scale=_reference.dynamic_scale(amax, _detached("scale_ub", scale_ub), quant.dtype).view(1))
    return quantize(x, quant)


def fp8_linear(
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    input_scale: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """Quantizes `x`, by `input_scale` or else per token, and multiplies it by the FP8 `weight` [K, N].

    `weight_scale` has one element, or one for each output channel. On a GPU `weight` should be the
    transpose of a dense [N, K] tensor; any other layout is copied on each call. Gradients reach `x` and
    `bias` as if `x` had not been rounded.
    """
    codes, scale = quantize(x, Quant(scale=input_scale))
    rows = codes.view(-1, x.shape[-1])
    detached = [t.detach() if t is not None and t.requires_grad else t for t in (weight, scale, weight_scale, bias)]
    product = _matmul.scaled_mm(rows, *detached, x.dtype).view(*x.shape[:-1], weight.shape[-1])
    if torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
        return _matmul.StraightThrough.apply(product, x, weight, weight_scale, bias)
    return product
