"""A tiny language for the elementwise arithmetic around a statistic, such as from a row's maximum to its scale.

Code spells that arithmetic in many ways, and each way rounds differently. A recogniser writes down the
steps that it finds, and the reference and the kernels follow them. All steps compute in fp32.

A program is a string like "min $; div 448.0; max 1e-12", where $ is the one tensor operand.

    add, mul, div, min, max   with the argument; a GPU divides by a constant as PyTorch does there,
                              through its reciprocal
    true_div, over            value / argument and argument / value, as true divisions everywhere
    square, sqrt, rsqrt, log2, exp2, ceil, floor
    rint                      to the nearest whole number, ties to even
    pow2                      up to a power of two
    float16, bfloat16         rounded to that dtype
    gt, ge, lt, le, eq, ne    compares the value with the argument, and remembers the answer
    keep_if, keep_unless      the value or else the argument, by that answer
"""

from collections.abc import Iterable
from typing import NamedTuple

OPERAND = "$"
COMPARISONS = ("gt", "ge", "lt", "le", "eq", "ne")


class Step(NamedTuple):
    name: str
    argument: float | str | None = None


def parse(program: str) -> list[Step]:
    steps = []
    for text in program.split("; ") if program else ():
        name, _, argument = text.partition(" ")
        steps.append(Step(name, (argument or None) if argument in ("", OPERAND) else float(argument)))
    return steps


def unparse(steps: Iterable[Step]) -> str:
    return "; ".join(name if argument is None else f"{name} {argument}" for name, argument in steps)
