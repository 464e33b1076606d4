"""Shape rules: what each spec accepts, and the tensors that a row op returns."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchweld._ops.library import check_dtype, check_operand, check_shape
from torchweld._specs import (
    ACTIVATION_DTYPES,
    LARGEST_CODE,
    AddRMSNorm,
    Producer,
    Quantize,
    RMSNorm,
    RowOp,
    output_names,
)

_Layouts = dict[str, tuple[tuple[int, ...], torch.dtype]]


def _rows(rows: Producer[Tensor]) -> _Layouts:
    check_dtype("x", rows.x.dtype, ACTIVATION_DTYPES)
    if rows.x.dim() == 0 or rows.x.shape[-1] == 0:
        raise ValueError(f"x needs a last axis that is not empty, but has shape {list(rows.x.shape)}")
    return {"value": (rows.x.shape, rows.x.dtype)}


def _rms_norm(norm: RMSNorm[Tensor]) -> _Layouts:
    _rows(norm)
    if norm.weight is not None:
        check_operand("weight", norm.weight, ACTIVATION_DTYPES, norm.x)
        check_shape("weight", norm.weight, norm.x.shape[-1:])
    return {"value": (norm.x.shape, norm.dtype)}


def _add_rms_norm(norm: AddRMSNorm[Tensor]) -> _Layouts:
    check_operand("residual", norm.residual, ACTIVATION_DTYPES, norm.x)
    check_shape("residual", norm.residual, norm.x.shape)
    return {**_rms_norm(norm), "residual": (norm.x.shape, norm.residual_dtype)}


def check_quantize(quant: Quantize[Tensor], x: Tensor) -> None:
    check_dtype("the quantized dtype", quant.code_dtype, tuple(LARGEST_CODE))
    if quant.scale is not None and quant.scale_ub is not None:
        raise ValueError("scale_ub bounds a dynamic scale, so it cannot be combined with a static one")
    for name, operand in (("scale", quant.scale), ("scale_ub", quant.scale_ub)):
        if operand is not None:
            check_operand(name, operand, (torch.float32,), x)
            if operand.numel() != 1:
                raise ValueError(f"{name} must have one element, but has shape {list(operand.shape)}")


def _quantize(quant: Quantize[Tensor], x: Tensor, shape: tuple[int, ...]) -> _Layouts:
    check_quantize(quant, x)
    return {"codes": (shape, quant.code_dtype), "scales": ((math.prod(shape[:-1]), 1), torch.float32)}


_PRODUCERS: dict[type, Callable[[Any], _Layouts]] = {
    Producer: _rows,
    RMSNorm: _rms_norm,
    AddRMSNorm: _add_rms_norm,
}


def output_layouts(op: RowOp[Tensor]) -> _Layouts:
    """The shape and dtype of each output, all dense. Raises if the operands do not fit together."""
    layouts = _PRODUCERS[type(op.producer)](op.producer)
    if op.epilogue is not None:
        layouts.update(_quantize(op.epilogue, op.producer.x, layouts["value"][0]))
    return {name: layouts[name] for name in output_names(op)}


def empty_outputs(op: RowOp[Tensor]) -> dict[str, Tensor]:
    x = op.producer.x
    return {name: x.new_empty(shape, dtype=dtype) for name, (shape, dtype) in output_layouts(op).items()}
