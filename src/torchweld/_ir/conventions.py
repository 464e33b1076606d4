"""The specs of torchweld's own norms and quantizers."""

import torch
from torch import Tensor

from torchweld._ir.specs import FP8, FP8_FNUZ, Add, Quantize, RMSNorm

# The code that a dynamic scale maps the largest magnitude to, and the least such scale.
_LIMITS = {
    FP8: (448.0, 1 / (512 * 448)),
    FP8_FNUZ: (224.0, 1 / (512 * 224)),
    torch.int8: (127.0, torch.finfo(torch.float32).eps),
}
_SCALE_STEPS = {dtype: f"div {largest}; max {floor}" for dtype, (largest, floor) in _LIMITS.items()}
_FULL_RANGE_STEPS = f"div 127.5; max {_LIMITS[torch.int8][1]}"
_CODE_STEPS = {
    FP8: "div $; max -448.0; min 448.0",
    FP8_FNUZ: "div $; max -224.0; min 224.0",
    torch.int8: "div $; max -128.0; min 127.0; rint",
}


def rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> RMSNorm[Tensor]:
    """Rounds before the weight, and keeps x's dtype."""
    return RMSNorm(x, weight, eps=eps, normed_dtype=x.dtype, dtype=x.dtype)


def add(x: Tensor, residual: Tensor | None) -> Add[Tensor] | None:
    """The norm reads the sum before it is rounded."""
    return None if residual is None else Add(residual, torch.promote_types(x.dtype, residual.dtype), round_sum=False)


def static_quantize(dtype: torch.dtype, scale: Tensor) -> Quantize[Tensor]:
    return Quantize(dtype, "static", _CODE_STEPS[dtype], scale)


def dynamic_quantize(
    dtype: torch.dtype,
    granularity: str,
    bound: Tensor | None = None,
    group_size: int = 0,
    power_of_two: bool = False,
    column_alignment: int = 0,
    full_range: bool = False,
) -> Quantize[Tensor]:
    steps = _FULL_RANGE_STEPS if full_range else _SCALE_STEPS[dtype]
    steps = ("" if bound is None else "min $; ") + steps + ("; pow2" if power_of_two else "")
    return Quantize(
        dtype, granularity, _CODE_STEPS[dtype], bound, steps, steps, torch.float32, group_size, column_alignment
    )
