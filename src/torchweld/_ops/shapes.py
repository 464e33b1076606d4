"""Shape rules: what each spec accepts, and the tensors that a row op returns."""

import math
from collections.abc import Callable
from dataclasses import fields
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchweld._ir.specs import ACTIVATION_DTYPES, Pad, Producer, Quantize, RowOp, output_names
from torchweld._ops.library import check_dtype, check_operand, check_shape


class _Layout(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    strides: tuple[int, ...] | None = None  # dense


def _check_producer(producer: Producer[Tensor]) -> None:
    """A reference would broadcast a tensor that is too small, and a kernel would read past its end."""
    x = producer.x
    for name in [field.name for field in fields(producer)]:  # Dynamo cannot trace `vars`
        if isinstance(operand := getattr(producer, name), Tensor) and name != "x":
            check_operand(name, operand, ACTIVATION_DTYPES, x)
            is_row = name in producer.one_row_fields
            check_shape(name, operand, (*[1] * (operand.dim() - 1), x.shape[-1]) if is_row else x.shape)


def _quantize(quant: Quantize[Tensor], x: Tensor) -> dict[str, _Layout]:
    if quant.operand is not None:
        name = "scale" if quant.granularity == "static" else "scale_ub"
        check_operand(name, quant.operand, (*ACTIVATION_DTYPES, torch.float64), x)
        if quant.operand.numel() != 1:
            raise ValueError(f"{name} must have shape [1], but has {list(quant.operand.shape)}")
    tokens = math.prod(x.shape[:-1])
    groups = (x.shape[-1] + quant.group_size - 1) // quant.group_size if quant.group_size else 1
    scales = _Layout((1,) if quant.granularity == "tensor" else (tokens, groups), quant.scale_dtype)
    if step := quant.column_alignment:
        scales = _Layout(scales.shape, scales.dtype, (1, (tokens + step - 1) // step * step))
    return {"scales": scales}


def _pad(pad: Pad, x: Tensor) -> dict[str, _Layout]:
    return {"padded": _Layout((*x.shape[:-1], x.shape[-1] + pad.count), pad.padded_dtype)}


_EPILOGUES: dict[type, Callable[[Any, Tensor], dict[str, _Layout]]] = {Quantize: _quantize, Pad: _pad}


def output_layouts(op: RowOp[Tensor]) -> dict[str, _Layout]:
    """Raises if the operands do not fit together."""
    x = op.producer.x
    check_dtype("x", x.dtype, ACTIVATION_DTYPES)
    if x.dim() == 0 or x.shape[-1] == 0:
        raise ValueError(f"x needs a last axis that is not empty, but has shape {list(x.shape)}")
    _check_producer(op.producer)
    layouts = {"value": _Layout(x.shape, getattr(op.producer, "dtype", x.dtype))}
    if op.add is not None:
        check_operand("residual", op.add.residual, ACTIVATION_DTYPES, x)
        check_shape("residual", op.add.residual, x.shape)
        layouts["residual"] = _Layout(x.shape, op.add.sum_dtype)
    if op.epilogue is not None:
        layouts.update({name: _Layout(x.shape, dtype) for name, dtype in op.epilogue.outputs().items()})
        if other_shapes := _EPILOGUES.get(type(op.epilogue)):
            layouts.update(other_shapes(op.epilogue, x))
    return {name: layouts[name] for name in output_names(op)}


def empty_outputs(op: RowOp[Tensor]) -> dict[str, Tensor]:
    x = op.producer.x
    return {
        name: x.new_empty_strided(shape, strides, dtype=dtype) if strides else x.new_empty(shape, dtype=dtype)
        for name, (shape, dtype, strides) in output_layouts(op).items()
    }
