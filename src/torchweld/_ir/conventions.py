"""The specs of torchweld's own norms and quantizers."""

import itertools
from typing import Any

import torch

from torchweld._ir.specs import FP8, FP8_FNUZ, Add, Quantize, RMSNorm
from torchweld._ir.steps import OPERAND, Program, Step

# The code that a dynamic scale maps the largest magnitude to, and the least such scale.
_LIMITS = {
    FP8: (448.0, 1 / (512 * 448)),
    FP8_FNUZ: (224.0, 1 / (512 * 224)),
    torch.int8: (127.0, torch.finfo(torch.float32).eps),
}
_CODE_STEPS = {
    dtype: Program([Step("div", OPERAND), Step("max", low), Step("min", high), *[Step("rint")] * (dtype == torch.int8)])
    for dtype, (low, high) in {FP8: (-448.0, 448.0), FP8_FNUZ: (-224.0, 224.0), torch.int8: (-128.0, 127.0)}.items()
}


def _scale_steps(dtype: torch.dtype, is_bounded: bool, power_of_two: bool, full_range: bool) -> Program:
    largest, floor = _LIMITS[dtype]
    scale = [Step("div", 127.5 if full_range else largest), Step("max", floor)]
    return Program([Step("min", OPERAND)] * is_bounded + scale + [Step("pow2")] * power_of_two)


# A table, so that Dynamo need not trace the making of a program.
_SCALE_STEPS = {case: _scale_steps(*case) for case in itertools.product(_LIMITS, *[(False, True)] * 3)}  # type: ignore[arg-type]


def rms_norm(x: Any, weight: Any, eps: float) -> RMSNorm[Any]:
    """The norm that rounds before the weight, and keeps x's dtype."""
    return RMSNorm(x, weight, eps=eps, normed_dtype=x.dtype, dtype=x.dtype)


def add(x: Any, residual: Any) -> Add[Any] | None:
    """The residual add whose sum the norm reads before it is rounded."""
    return None if residual is None else Add(residual, torch.promote_types(x.dtype, residual.dtype), round_sum=False)


def quantize(
    operand: Any,
    dtype: torch.dtype,
    granularity: str,
    group_size: int = 0,
    power_of_two: bool = False,
    column_alignment: int = 0,
    full_range: bool = False,
) -> Quantize[Any]:
    """The quantizer whose `operand` is its static scale, or else a bound on the magnitude or None."""
    if granularity == "static":
        return Quantize(dtype, granularity, _CODE_STEPS[dtype], operand)
    steps = _SCALE_STEPS[dtype, operand is not None, power_of_two, full_range]
    return Quantize(
        dtype, granularity, _CODE_STEPS[dtype], operand, steps, steps, torch.float32, group_size, column_alignment
    )
