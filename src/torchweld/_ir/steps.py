"""A tiny language for the elementwise arithmetic around a statistic, such as from a row's maximum to its scale.

Code spells that arithmetic in many ways, and each way rounds differently. A recogniser writes down the
steps that it finds, and the reference and the kernels follow them. All steps compute in fp32.

A program is a sequence of steps, written like "min $; div 448.0; max 1e-12", where $ is the one tensor operand.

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

from collections.abc import Iterable, Iterator
from typing import NamedTuple

OPERAND = "$"
COMPARISONS = ("gt", "ge", "lt", "le", "eq", "ne")


class Step(NamedTuple):
    name: str
    argument: float | str | None = None  # a number, OPERAND or nothing


class Program:
    """An immutable sequence of steps. It is no tuple, since Triton would take that apart."""

    def __init__(self, steps: Iterable[Step] = ()) -> None:
        self.steps = tuple(steps)
        # Programs compare by their text, which tells -0.0 from 0.0.
        self._text = "; ".join(name if argument is None else f"{name} {argument}" for name, argument in self.steps)

    def __iter__(self) -> Iterator[Step]:
        return iter(self.steps)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self._text == other._text

    def __hash__(self) -> int:
        return hash(self._text)

    def __str__(self) -> str:
        return self._text

    def __repr__(self) -> str:
        return f"parse({self._text!r})"


NO_STEPS = Program()


def parse(text: str) -> Program:
    """The inverse of `str`."""
    written = (step.partition(" ") for step in text.split("; ") if step)
    return Program(Step(name, (each or None) if each in ("", OPERAND) else float(each)) for name, _, each in written)
