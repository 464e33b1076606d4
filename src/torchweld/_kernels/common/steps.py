"""Unrolls programs of `torchweld._ir.steps` into a kernel at compile time."""

from typing import TYPE_CHECKING

import triton
import triton.language as tl

if TYPE_CHECKING:
    from torchweld._ir.steps import Program

LOG2_E = tl.constexpr(1.4426950408889634)
_LARGEST_FLOAT = tl.constexpr(3.4e38)
ROUNDING_SHIFT = tl.constexpr(1.5 * 2**23)  # adding it leaves no bits below the point


@triton.constexpr_function
def _count(program: "Program") -> int:
    return len(program.steps)


@triton.constexpr_function
def _name(program: "Program", index: int) -> str:
    return program.steps[index].name


@triton.constexpr_function
def _constant(program: "Program", index: int) -> float | None:
    argument = program.steps[index].argument
    return None if argument is None or argument == "$" else float(argument)


@triton.constexpr_function
def _compares(name: str) -> bool:
    return name in ("gt", "ge", "lt", "le", "eq", "ne")


@triton.jit
def round_to(value: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return value.to(DTYPE).to(tl.float32)


@triton.jit
def _finite(value: tl.tensor) -> tl.tensor:
    return tl.clamp(value, -_LARGEST_FLOAT, _LARGEST_FLOAT, tl.PropagateNan.ALL)


@triton.jit
def quotient(value: tl.tensor, divisor: tl.tensor, MAY_OVERFLOW: tl.constexpr) -> tl.tensor:
    """Rounded as a true division, for a fraction of its cost when many values share a divisor.

    16-bit values often land exactly between two codes, where a bare reciprocal picks the wrong one.
    """
    reciprocal = 1.0 / divisor
    # An infinity in the correction would turn the result into NaN.
    estimate = _finite(value * reciprocal) if MAY_OVERFLOW else value * reciprocal
    excess = tl.fma(estimate, _finite(divisor), value * -1.0)  # Triton's -x is 0 - x, which loses the sign of zero
    return tl.fma(excess, reciprocal * -1.0, estimate)


@triton.jit
def follow(PROGRAM: tl.constexpr, value: tl.tensor, operand: "tl.tensor | None") -> tl.tensor:
    answer = None
    for index in tl.static_range(_count(PROGRAM)):
        argument = operand if _constant(PROGRAM, index) is None else tl.full([], _constant(PROGRAM, index), tl.float32)
        if _name(PROGRAM, index) == "keep_if":
            value = tl.where(answer, value, argument)
        elif _name(PROGRAM, index) == "keep_unless":
            value = tl.where(answer, argument, value)
        elif _compares(_name(PROGRAM, index)):
            answer = compare(_name(PROGRAM, index), value, argument)
        else:
            value = step(_name(PROGRAM, index), _constant(PROGRAM, index), value, argument)
    return value


@triton.jit
def compare(NAME: tl.constexpr, value: tl.tensor, argument: tl.tensor) -> tl.tensor:
    if NAME == "gt":
        answer = value > argument
    elif NAME == "ge":
        answer = value >= argument
    elif NAME == "lt":
        answer = value < argument
    elif NAME == "le":
        answer = value <= argument
    elif NAME == "eq":
        answer = value == argument
    else:
        answer = ~(value == argument)  # Triton's != is false for NaN
    return answer


@triton.jit
def step(NAME: tl.constexpr, CONSTANT: tl.constexpr, value: tl.tensor, argument: "tl.tensor | None") -> tl.tensor:
    if NAME == "add":
        value += argument
    elif NAME == "mul":
        value *= argument
    elif NAME == "div" and CONSTANT is not None:
        value *= tl.cast(1.0 / CONSTANT, tl.float32)  # Gluon, which runs formulas too, has no `tl.full`
    elif NAME == "div" or NAME == "true_div":
        value = quotient(value, argument, True)
    elif NAME == "div_in_range":  # only in kernels, where the quotient is known to be small
        value = quotient(value, argument, False)
    elif NAME == "over":
        value = quotient(argument, value, True)
    elif NAME == "min":
        value = tl.minimum(value, argument, tl.PropagateNan.ALL)
    elif NAME == "max":
        value = tl.maximum(value, argument, tl.PropagateNan.ALL)
    elif NAME == "square":
        value *= value
    elif NAME == "sqrt":
        value = tl.sqrt_rn(value)
    elif NAME == "rsqrt":
        value = tl.rsqrt(value)
    elif NAME == "log2":
        value = tl.log2(value)
    elif NAME == "exp2":
        value = tl.exp2(value)
    elif NAME == "ceil":
        value = tl.ceil(value)
    elif NAME == "floor":
        value = tl.floor(value)
    elif NAME == "rint":
        value = (value + ROUNDING_SHIFT) - ROUNDING_SHIFT
    elif NAME == "pow2":
        power = ((value.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)
        value = tl.where(value == value, power, value)
    elif NAME == "float16":
        value = round_to(value, tl.float16)
    else:
        tl.static_assert(NAME == "bfloat16", "unknown step")
        value = round_to(value, tl.bfloat16)
    return value
