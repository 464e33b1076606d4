"""From a scaled value to its 8-bit code."""

import functools
import re

import torch
import triton
import triton.language as tl

from torchweld._ir.specs import FP8, FP8_FNUZ
from torchweld._kernels.common.steps import ROUNDING_SHIFT

_PAST_INT8 = tl.constexpr(0x4B400100)  # the bits of ROUNDING_SHIFT + 256

_NUMBER = r"\d[\d.e+-]*"
_SCALE_WITH_FLOOR = re.compile(
    rf"(?=.*max [\d.]*[1-9])(?:max {_NUMBER}; )?div ({_NUMBER})(?:; max {_NUMBER})?(?:; pow2)?"
)
_CLAMPED_DIVISION = re.compile(rf"div \$(; rint)?; max -({_NUMBER}); min ({_NUMBER})(; rint)?")


@functools.cache
def choose_encoding(
    dtype: torch.dtype, factor_steps: str | None, code_steps: str, casts_to_fp8: bool
) -> tuple[str, str]:
    """How values become codes, and the steps that are left to do before that.

    `factor_steps` is None for a static scale. Clamps are slow, so those that cannot act are dropped.
    """
    scale, division = _SCALE_WITH_FLOOR.fullmatch(factor_steps or ""), _CLAMPED_DIVISION.fullmatch(code_steps)
    if scale and division and float(scale[1]) <= min(float(division[2]), float(division[3])):
        code_steps = "div_in_range $" + (division[1] or division[4] or "")
    if dtype == torch.int8:
        return "int8", code_steps.removesuffix("; rint")
    if dtype == FP8_FNUZ:
        return "fnuz", code_steps
    assert dtype == FP8
    return "cast" if casts_to_fp8 else "fn", code_steps.removesuffix("; max -448.0; min 448.0")


@triton.jit
def encode(value: tl.tensor, ENCODING: tl.constexpr) -> tl.tensor:
    """Rounds to nearest even. FP8 saturates; an INT8 value must be in range, or NaN, which gives 0."""
    if ENCODING == "cast":
        codes = value.to(tl.float8e4nv)
    elif ENCODING == "int8":
        # A float-to-int instruction would queue behind the activation's exponentials.
        codes = tl.minimum((value + ROUNDING_SHIFT).to(tl.int32, bitcast=True), _PAST_INT8).to(tl.int8)
    else:
        codes = _e4m3_byte(value, ENCODING == "fnuz")
    return codes


@triton.jit
def _e4m3_byte(value: tl.tensor, FNUZ: tl.constexpr) -> tl.tensor:
    """For a format that the GPU has no exact cast to. FNUZ has one zero, one NaN, and a bias one higher."""
    BIAS: tl.constexpr = 8 if FNUZ else 7
    magnitude = tl.minimum(tl.abs(value), 240.0 if FNUZ else 448.0)
    bits = magnitude.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - ((127 - BIAS) << 3)
    # Beside this power of two, fp32's last bit is worth one subnormal step.
    subnormal = (magnitude + 2.0 ** (21 - BIAS)).to(tl.int32, bitcast=True) & 0xF
    code = tl.where(magnitude < 2.0 ** (1 - BIAS), subnormal, normal)
    sign = (value.to(tl.int32, bitcast=True) >> 24) & 0x80
    code = tl.where(code == 0, 0, code | sign) if FNUZ else code | sign
    return tl.where(value == value, code, 0x80 if FNUZ else 0x7F).to(tl.uint8)
