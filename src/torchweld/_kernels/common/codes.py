"""From a scaled value to its 8-bit code."""

import math

import torch
import triton
import triton.language as tl

from torchweld._ir.gpus import Gpu
from torchweld._ir.operands import Operand
from torchweld._ir.specs import FP8_FNUZ, Quantize
from torchweld._ir.steps import OPERAND, Program, Step
from torchweld._kernels.common.steps import ROUNDING_SHIFT

_PAST_INT8 = tl.constexpr(0x4B400100)  # the bits of ROUNDING_SHIFT + 256

_DIVISION, _RINT = Step("div", OPERAND), Step("rint")
_FP8_CLAMP = (Step("max", -448.0), Step("min", 448.0))


def _largest_quotient(factor_steps: Program) -> float:
    """What no value exceeds once it is divided by these steps of the largest magnitude."""
    steps = _without_ending(factor_steps.steps, (Step("pow2"),))
    has_floor = any(name == "max" and isinstance(floor, float) and floor > 0 for name, floor in steps)
    match [step for step in steps if step.name != "max" or step.argument == OPERAND]:
        case [("div", float(divisor))] if has_floor and divisor > 0:
            return divisor
    return math.inf


def _without_ending(steps: tuple[Step, ...], ending: tuple[Step, ...]) -> tuple[Step, ...]:
    return steps[: -len(ending)] if steps[-len(ending) :] == ending else steps


def choose_encoding(quant: Quantize[Operand], gpu: Gpu) -> tuple[str, Program]:
    """How values become codes, and the steps that are left to do before that.

    Clamps are slow, so those that cannot act are dropped.
    """
    steps = quant.code_steps.steps
    reach = math.inf if quant.granularity == "static" else _largest_quotient(quant.factor_steps)
    match [step for step in steps if step != _RINT]:
        case [_, ("max", float(low)), ("min", float(high))] if steps[0] == _DIVISION and reach <= min(-low, high):
            steps = (Step("div_in_range", OPERAND), *[_RINT] * (_RINT in steps))
    if quant.code_dtype == torch.int8:
        return "int8", Program(_without_ending(steps, (_RINT,)))
    if quant.code_dtype == FP8_FNUZ:
        return "fnuz", Program(steps)
    return "cast" if gpu.casts_to_fp8 else "fn", Program(_without_ending(steps, _FP8_CLAMP))


def stored_dtype(quant: Quantize[Operand], encoding: str) -> torch.dtype:
    """What `encode` gives."""
    return torch.uint8 if encoding in ("fn", "fnuz") else quant.code_dtype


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
