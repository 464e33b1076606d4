"""`Quant`, the user's description of a quantization, and its translation to a spec."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from torchweld._ir.specs import CODE_RANGES, GROUP_SIZES
from torchweld._ops.checks import check_dtype


@dataclasses.dataclass(frozen=True, eq=False)
class Quant:
    """How to quantize. By default, each token gets a scale, and the scales have shape [tokens, 1].

    `scale` is a static scale. Otherwise scales are computed: one for each `group_size` values of a token
    ([tokens, groups]), or with `per_tensor` one in all ([1]). `scale_ub` caps the magnitude that they are
    computed from, and `power_of_two` rounds them up to one. `scale` and `scale_ub` are one-element fp32
    tensors. `column_major` group scales have strides (1, tokens rounded up to `column_alignment`).
    `full_range` INT8 scales divide the magnitude by 127.5, not 127.
    """

    dtype: torch.dtype = torch.float8_e4m3fn
    _: dataclasses.KW_ONLY
    scale: Tensor | None = None
    scale_ub: Tensor | None = None
    per_tensor: bool = False
    group_size: int | None = None
    power_of_two: bool = False
    column_major: bool = False
    column_alignment: int = 1
    full_range: bool = False


def unpack(quant: Quant, x: Tensor) -> tuple[Tensor | None, tuple[Any, ...]]:
    """Checks `quant`, and gives the arguments of `conventions.quantize`: its tensor, and the constants."""
    _check(quant, x)
    if quant.scale is not None:
        return quant.scale, (quant.dtype, "static")
    granularity = "tensor" if quant.per_tensor else "token" if quant.group_size is None else "group"
    alignment = quant.column_alignment if quant.column_major else 0
    return quant.scale_ub, (
        quant.dtype,
        granularity,
        quant.group_size or 0,
        quant.power_of_two,
        alignment,
        quant.full_range,
    )


def _check(quant: Quant, x: Tensor) -> None:
    check_dtype("the quantized dtype", quant.dtype, tuple(CODE_RANGES))
    for name, scalar in (("scale", quant.scale), ("scale_ub", quant.scale_ub)):
        if scalar is not None:
            if not isinstance(scalar, Tensor):
                raise TypeError(f"{name} must be a one-element fp32 tensor, but is a {type(scalar).__name__}")
            check_dtype(name, scalar.dtype, (torch.float32,))
    if quant.group_size is not None and quant.group_size not in GROUP_SIZES:
        raise ValueError(f"group_size must be one of {GROUP_SIZES}, but is {quant.group_size}")
    if quant.scale is not None:
        if quant.group_size is not None:
            wanted = [x.numel() // x.shape[-1], -(-x.shape[-1] // quant.group_size)]
            shape = list(quant.scale.shape)
            raise ValueError(f"group scales are computed, with shape {wanted}, but a scale of shape {shape} was given")
        if quant.scale_ub is not None or quant.per_tensor or quant.power_of_two:
            raise ValueError("scale_ub, per_tensor and power_of_two cannot be combined with a static scale")
    if quant.scale_ub is not None and quant.dtype == torch.int8:
        raise ValueError("scale_ub is for FP8 only; INT8 takes no upper bound")
    if quant.full_range and (quant.dtype != torch.int8 or quant.scale is not None):
        raise ValueError("full_range is for computed INT8 scales only")
    if quant.per_tensor and quant.group_size is not None:
        raise ValueError("per_tensor and group_size cannot be combined")
    if quant.column_major and quant.group_size is None:
        raise ValueError("column_major is a layout of group scales, so it needs a group_size")
    if quant.column_alignment < 1 or (quant.column_alignment > 1 and not quant.column_major):
        raise ValueError("column_alignment must be 1 or more, and needs column_major")
