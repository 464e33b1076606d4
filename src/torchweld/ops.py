"""Functional forms of torchweld's ops. Each runs a kernel on a GPU and plain PyTorch on a CPU.

Quantized codes and their scales carry no gradient. `rms_norm`, `attention` and `fp8_linear` do.
"""

from typing import overload

import torch
from torch import Tensor

from torchweld._ir import specs as _specs
from torchweld._ops import functional as _functional
from torchweld._ops.checks import check_dtype as _check_dtype
from torchweld._ops.linear import linear as _linear
from torchweld._ops.quant import Quant

__all__ = [
    "Quant",
    "act_quant",
    "attention",
    "attention_quant",
    "fp8_linear",
    "layer_norm_quant",
    "quantize",
    "rms_norm",
    "rms_norm_dynamic_per_token_quant",
    "rms_norm_quant",
    "scaled_fp8_quant",
    "scaled_int8_quant",
]


def quantize(x: Tensor, quant: Quant) -> tuple[Tensor, Tensor]:
    """Returns (codes, scale), with x ~ codes * scale."""
    return _functional.quantize(x, quant)


@overload
def rms_norm(x: Tensor, weight: Tensor | None, eps: float, *, residual: None = None) -> Tensor: ...
@overload
def rms_norm(x: Tensor, weight: Tensor | None, eps: float, *, residual: Tensor) -> tuple[Tensor, Tensor]: ...
def rms_norm(
    x: Tensor, weight: Tensor | None, eps: float, *, residual: Tensor | None = None
) -> Tensor | tuple[Tensor, Tensor]:
    """The norm of `x` over its last axis; with a residual, (the norm of x + residual, x + residual)."""
    value, *total = _functional.rms_norm(x, weight, eps, residual)
    return (value, total[0]) if total else value


def rms_norm_quant(
    x: Tensor, weight: Tensor | None, eps: float, quant: Quant, *, residual: Tensor | None = None
) -> tuple[Tensor, ...]:
    """`rms_norm` then `quantize`: (codes, scale), and x + residual too if there is a residual."""
    return _functional.norm_quant(x, weight, None, eps, False, quant, residual)


def layer_norm_quant(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, quant: Quant, *, residual: Tensor | None = None
) -> tuple[Tensor, ...]:
    """`F.layer_norm` over the last axis then `quantize`; returns what `rms_norm_quant` does."""
    return _functional.norm_quant(x, weight, bias, eps, True, quant, residual)


def act_quant(x: Tensor, activation: str, quant: Quant, *, up: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Quantizes activation(x), or activation(x) * up. `activation` is silu, gelu, gelu_tanh or relu2."""
    return _functional.act_quant(x, activation, up, quant)


def attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    *,
    causal: bool = False,
    lengths: Tensor | None = None,
    mask: Tensor | None = None,
    window: int | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    key_scale: Tensor | None = None,
    value_scale: Tensor | None = None,
) -> Tensor:
    """Attention of [batch, heads, tokens, head size] operands, as rows: [batch, tokens, heads * head size].

    Keys and values may have fewer heads, and may be FP8 with a scale each. A sequence fills the first
    `lengths` of their slots, and with `causal` its queries stand at the last of those and see `window`
    slots each. `mask` is True where a slot is seen, or is added to the scores.
    """
    tensors = (queries, keys, values, lengths, mask, key_scale, value_scale, None)
    return _functional.attention(tensors, None, scale, causal, window, softcap)[0]


def attention_quant(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    quant: Quant,
    *,
    causal: bool = False,
    lengths: Tensor | None = None,
    mask: Tensor | None = None,
    window: int | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    key_scale: Tensor | None = None,
    value_scale: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`attention` then `quantize`: (codes, scale)."""
    tensors = (queries, keys, values, lengths, mask, key_scale, value_scale, None)
    return _functional.with_scale(_functional.attention(tensors, quant, scale, causal, window, softcap), quant)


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
    per_tensor = scale is None and not use_per_token_if_dynamic
    return quantize(x, Quant(scale=scale, scale_ub=scale_ub, per_tensor=per_tensor))


def scaled_int8_quant(x: Tensor, scale: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Quantizes to symmetric INT8 and returns (codes, scale). Without a `scale`, each token gets one."""
    return quantize(x, Quant(torch.int8, scale=scale))


def rms_norm_dynamic_per_token_quant(
    x: Tensor,
    weight: Tensor,
    eps: float,
    quant_dtype: torch.dtype,
    scale_ub: Tensor | None = None,
    residual: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns (codes, scales [tokens, 1]) for the norm of x + residual, and writes that sum to `residual`."""
    if scale_ub is None and quant_dtype in _specs.CODE_RANGES:  # making and checking a Quant is a fifth of the call
        return _functional.norm_per_token(x, weight, eps, quant_dtype, residual)
    outputs = _functional.norm_quant(x, weight, None, eps, False, Quant(quant_dtype, scale_ub=scale_ub), residual)
    if residual is not None:
        residual.copy_(outputs[2])
    return outputs[0], outputs[1]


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
    _check_dtype("weight", weight.dtype, (_specs.FP8, _specs.FP8_FNUZ))
    return _linear(x, Quant(weight.dtype, scale=input_scale), weight, weight_scale, bias)
