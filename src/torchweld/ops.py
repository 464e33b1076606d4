"""Functional forms of torchweld's ops. Each runs a kernel on a GPU and plain PyTorch on a CPU.

Quantized codes and their scales carry no gradient. `rms_norm`, `attention` and `fp8_linear` do.
"""

from typing import overload

import torch
from torch import Tensor

from torchweld._ir import conventions as _conventions
from torchweld._ir import specs as _specs
from torchweld._ops import attention as _attention
from torchweld._ops import rows as _rows
from torchweld._ops.library import check_dtype as _check_dtype
from torchweld._ops.linear import linear as _linear
from torchweld._ops.quant import Quant
from torchweld._ops.quant import epilogue_of as _epilogue_of
from torchweld._reference.producers import ACTIVATIONS as _ACTIVATIONS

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


def _quantized(producer: _specs.Producer[Tensor], quant: Quant, residual: Tensor | None = None) -> tuple[Tensor, ...]:
    add = _conventions.add(producer.x, residual)
    outputs = _rows.call(_specs.RowOp(producer, _epilogue_of(quant, producer.x), add))
    pair = outputs["codes"], outputs["scales"] if quant.scale is None else quant.scale
    return pair if residual is None else (*pair, outputs["residual"])


def quantize(x: Tensor, quant: Quant) -> tuple[Tensor, Tensor]:
    """Returns (codes, scale), with x ~ codes * scale."""
    codes, scale = _quantized(_specs.Producer(x), quant)
    return codes, scale


@overload
def rms_norm(x: Tensor, weight: Tensor | None, eps: float, *, residual: None = None) -> Tensor: ...
@overload
def rms_norm(x: Tensor, weight: Tensor | None, eps: float, *, residual: Tensor) -> tuple[Tensor, Tensor]: ...
def rms_norm(
    x: Tensor, weight: Tensor | None, eps: float, *, residual: Tensor | None = None
) -> Tensor | tuple[Tensor, Tensor]:
    """The norm of `x` over its last axis; with a residual, (the norm of x + residual, x + residual)."""
    outputs = _rows.call(_specs.RowOp(_conventions.rms_norm(x, weight, eps), add=_conventions.add(x, residual)))
    return outputs["value"] if residual is None else (outputs["value"], outputs["residual"])


def rms_norm_quant(
    x: Tensor, weight: Tensor | None, eps: float, quant: Quant, *, residual: Tensor | None = None
) -> tuple[Tensor, ...]:
    """`rms_norm` then `quantize`: (codes, scale), and x + residual too if there is a residual."""
    return _quantized(_conventions.rms_norm(x, weight, eps), quant, residual)


def layer_norm_quant(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, quant: Quant, *, residual: Tensor | None = None
) -> tuple[Tensor, ...]:
    """`F.layer_norm` over the last axis then `quantize`; returns what `rms_norm_quant` does."""
    return _quantized(_specs.LayerNorm(x, weight, bias, eps, dtype=x.dtype), quant, residual)


def act_quant(x: Tensor, activation: str, quant: Quant, *, up: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Quantizes activation(x), or activation(x) * up. `activation` is silu, gelu, gelu_tanh or relu2."""
    if activation not in _ACTIVATIONS:
        raise ValueError(f"activation={activation!r} is not supported; choose from {', '.join(_ACTIVATIONS)}")
    dtype = x.dtype if up is None else torch.promote_types(x.dtype, up.dtype)
    codes, scale = _quantized(_specs.Activation(x, activation, up, activated_dtype=x.dtype, dtype=dtype), quant)
    return codes, scale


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
    spec = _specs.Attention(
        queries, keys, values, scale, causal, lengths, mask, window, softcap, key_scale, value_scale, sizes_vary=True
    )
    return _attention.call(_specs.AttentionOp(spec))["value"]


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
    spec = _specs.Attention(
        queries, keys, values, scale, causal, lengths, mask, window, softcap, key_scale, value_scale, sizes_vary=True
    )
    outputs = _attention.call(_specs.AttentionOp(spec, _epilogue_of(quant, _attention.stand_in_for_rows(spec))))
    return outputs["codes"], outputs["scales"] if quant.scale is None else quant.scale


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
    outputs = rms_norm_quant(x, weight, eps, Quant(quant_dtype, scale_ub=scale_ub), residual=residual)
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
