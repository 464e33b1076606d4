"""The specs behind `torchweld.ops`. Each `_op` function builds one from the tensors and constants of a call."""

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchweld._ir import conventions
from torchweld._ir.formulas import NAMED
from torchweld._ir.specs import Activation, Attention, AttentionOp, LayerNorm, Paging, Producer, RowOp
from torchweld._ops import eager
from torchweld._ops.attention import ATTENTION
from torchweld._ops.quant import Quant, unpack
from torchweld._ops.rows import ROWS, RowPlan


def with_scale(outputs: Sequence[Tensor], quant: Quant) -> tuple[Tensor, Tensor]:
    """The codes that `outputs` end in, with their scales or the static one."""
    return (outputs[-2], outputs[-1]) if quant.scale is None else (outputs[-1], quant.scale)


def _quantize_op(x: Any, operand: Any, *settings: Any) -> RowOp[Any]:
    return RowOp(Producer(x), conventions.quantize(operand, *settings))


def quantize(x: Tensor, quant: Quant) -> tuple[Tensor, Tensor]:
    operand, settings = unpack(quant, x)
    return with_scale(eager.call(ROWS, _quantize_op, (x, operand), *settings), quant)


def _norm_op(
    x: Any, weight: Any, bias: Any, residual: Any, operand: Any, eps: float, centered: bool, *settings: Any
) -> RowOp[Any]:
    norm = (
        LayerNorm(x, weight, bias, float(eps), dtype=x.dtype)
        if centered
        else conventions.rms_norm(x, weight, float(eps))
    )
    return RowOp(norm, conventions.quantize(operand, *settings) if settings else None, conventions.add(x, residual))


def rms_norm(x: Tensor, weight: Tensor | None, eps: float, residual: Tensor | None) -> list[Tensor]:
    return eager.call(ROWS, _norm_op, (x, weight, None, residual, None), eps, False)


def norm_quant(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    centered: bool,
    quant: Quant,
    residual: Tensor | None,
) -> tuple[Tensor, ...]:
    operand, settings = unpack(quant, x)
    outputs = eager.call(ROWS, _norm_op, (x, weight, bias, residual, operand), eps, centered, *settings)
    return with_scale(outputs, quant) if residual is None else (*with_scale(outputs, quant), outputs[0])


def norm_per_token(
    x: Tensor, weight: Tensor, eps: float, dtype: torch.dtype, residual: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Codes and scales of the RMSNorm of x + residual. The sum replaces `residual`."""
    tensors, constants = (x, weight, None, residual, None), (eps, False, dtype, "token")
    if (direct := eager.unwatched(_norm_op, tensors, constants)) is None:
        outputs = eager.call(ROWS, _norm_op, tensors, *constants)
    else:
        planner, present = direct
        plan = None if residual is None else planner.plan_for(present)
        if type(plan) is RowPlan and (updated := plan.in_place(*present)):
            return updated[1], updated[2]
        outputs = planner(*present)
    if residual is not None:
        residual.copy_(outputs[0])
    return outputs[-2], outputs[-1]


def _act_op(x: Any, up: Any, operand: Any, function: str, *settings: Any) -> RowOp[Any]:
    dtype = x.dtype if up is None else torch.promote_types(x.dtype, up.dtype)
    return RowOp(
        Activation(x, function, up, activated_dtype=x.dtype, dtype=dtype), conventions.quantize(operand, *settings)
    )


def act_quant(x: Tensor, function: str, up: Tensor | None, quant: Quant) -> tuple[Tensor, Tensor]:
    if function not in NAMED:
        raise ValueError(f"activation={function!r} is not supported; choose from {', '.join(NAMED)}")
    operand, settings = unpack(quant, x)
    return with_scale(eager.call(ROWS, _act_op, (x, up, operand), function, *settings), quant)


def _attention_op(*arguments: Any) -> AttentionOp[Any]:
    q, k, v, lengths, mask, key_scale, value_scale, sinks, operand, *constants = arguments
    scale, causal, window, softcap, *settings = constants
    scale, softcap = (None if each is None else float(each) for each in (scale, softcap))
    window = None if window is None else operator.index(window)
    spec = Attention(
        q,
        k,
        v,
        scale,
        bool(causal),
        lengths,
        mask,
        window,
        softcap,
        key_scale,
        value_scale,
        sizes_vary=True,
        sinks=sinks,
    )
    return AttentionOp(spec, conventions.quantize(operand, *settings) if settings else None)


def _paged_attention_op(*arguments: Any) -> AttentionOp[Any]:
    q, k, v, key_scale, value_scale, sinks, table, sizes, scale, window, softcap, is_latent = arguments
    dense = _attention_op(q, k, v, None, None, key_scale, value_scale, sinks, None, scale, True, window, softcap)
    return AttentionOp(dataclasses.replace(dense.producer, paging=Paging(table, sizes), is_latent=is_latent))


def paged_attention(
    tensors: Sequence[Any], scale: float | None, window: int | None, softcap: float | None, is_latent: bool = False
) -> Tensor:
    """`tensors` are the queries, keys and values, two scales and the sinks or None, and the fields of `Paging`."""
    return eager.call(ATTENTION, _paged_attention_op, tensors, scale, window, softcap, is_latent)[0]


def attention(tensors: Sequence[Any], quant: Quant | None, *constants: Any) -> list[Tensor]:
    """`tensors` and `constants` are as `_attention_op` names them."""
    operand, settings = (None, ()) if quant is None else unpack(quant, tensors[0])
    return eager.call(ATTENTION, _attention_op, (*tensors, operand), *constants, *settings)
