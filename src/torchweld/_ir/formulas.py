"""Elementwise functions of one or two tensors, as text. A recogniser writes one down; references and kernels follow it.

A formula is a list of lines, such as "mul x 1.702; sigmoid v0; mul x v1". Each has an op and its operands: a number,
the input `x` or `up`, or `v` and the index of an earlier line. The last line is the result. All compute in fp32.

    the steps of `torchweld._ir.steps`, with the value and then any argument; a comparison gives its answer
    sub, abs, exp, expm1, log, log1p, erf, tanh, sigmoid, silu
    where                     the second operand or else the third, by an answer
"""

import functools
import math
from collections.abc import Iterable
from typing import NamedTuple

INPUTS = ("x", "up")
ROUNDINGS = ("float16", "bfloat16")

# Those that `ops.act_quant` takes. Such a name may stand for its formula.
NAMED = {
    "silu": "silu x",
    "gelu": f"mul x 0.5; mul x {math.sqrt(0.5)}; erf v1; add v2 1.0; mul v0 v3",
    "gelu_tanh": "mul x 0.5; mul x x; mul v1 x; mul v2 0.044715; add x v3; "
    f"mul v4 {math.sqrt(2 / math.pi)}; tanh v5; add v6 1.0; mul v0 v7",
    "relu2": "max x 0.0; square v0",
}


class Line(NamedTuple):
    op: str
    operands: tuple[str | float, ...]


def text_of(lines: Iterable[Line]) -> str:
    return "; ".join(" ".join(map(str, (op, *operands))) for op, operands in lines)


@functools.lru_cache(maxsize=1024)
def parse(formula: str) -> tuple[Line, ...]:
    """The inverse of `text_of`."""
    words = [line.split() for line in NAMED.get(formula, formula).split("; ")]
    return tuple(Line(op, tuple(each if each[0] in "xuv" else float(each) for each in rest)) for op, *rest in words)


def reads_up(formula: str) -> bool:
    return any("up" in line.operands for line in parse(formula))


def is_affine(formula: str) -> bool:
    """Whether it only adds and scales, and so is no activation."""
    lines = parse(formula)
    return all(op in ("add", "sub", "mul", "div", *ROUNDINGS) for op, _ in lines)
