"""Generates a device function from a formula of `torchweld._ir.formulas`."""

import functools
import hashlib
import linecache
from typing import Any

import triton
import triton.language as tl

from torchweld._ir.formulas import Line, parse
from torchweld._ir.steps import COMPARISONS
from torchweld._kernels.common.steps import LOG2_E, compare, step


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    root = tl.rsqrt(1.0 + tl.exp2(x * -LOG2_E))  # squared below: two instructions, where `/` takes seven
    return root * root


@triton.jit
def _with_sign(magnitude: tl.tensor, x: tl.tensor) -> tl.tensor:
    sign = x.to(tl.int32, bitcast=True) & -(2**31)
    return (magnitude.to(tl.int32, bitcast=True) ^ sign).to(tl.float32, bitcast=True)


@triton.jit
def _tanh_beside_one(x: tl.tensor) -> tl.tensor:
    """Near zero, it is precise only once 1 is added to it."""
    root = tl.rsqrt(1.0 + tl.exp2(tl.abs(x) * (2 * LOG2_E)))
    return _with_sign(tl.fma(root * root, -2.0, 1.0), x)  # twice the square is 1 - |tanh|, precise where that is small


@triton.jit
def _erf_beside_one(x: tl.tensor) -> tl.tensor:
    """As `_tanh_beside_one`, in half the instructions of `tl.erf`. The polynomial is a fit to log2(erfc(t)) / t."""
    t = tl.minimum(tl.abs(x), 4.25, tl.PropagateNan.ALL)
    fit = tl.fma(tl.fma(tl.fma(t, 9.12228734e-6, -1.29268228e-4), t, 7.57242669e-4), t, -2.09341734e-3)
    fit = tl.fma(tl.fma(tl.fma(fit, t, -1.17244133e-4), t, 2.78506055e-2), t, -0.148349717)
    return _with_sign(1.0 - tl.exp2(t * tl.fma(tl.fma(fit, t, -0.918436468), t, -1.62790763)), x)


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    square = x * x
    series = tl.fma(tl.fma(tl.fma(square, 62 / 2835, -17 / 315), square, 2 / 15), square, -1 / 3)
    return tl.where(tl.abs(x) < 0.3, x * tl.fma(series, square, 1.0), _tanh_beside_one(x))


@triton.jit
def _expm1(x: tl.tensor) -> tl.tensor:
    series = tl.fma(tl.fma(tl.fma(tl.fma(x, 1 / 720, 1 / 120), x, 1 / 24), x, 1 / 6), x, 0.5)
    return tl.where(tl.abs(x) < 0.25, x * tl.fma(series, x, 1.0), tl.exp(x) - 1.0)


@triton.jit
def _log1p(x: tl.tensor) -> tl.tensor:
    """The quotient takes back what the sum rounded away."""
    total = x + 1.0
    return tl.where(total == 1.0, x, tl.log(total) * tl.where(x > 1.0, 1.0, x / (total - 1.0)))


# Any other op is a step.
_EXPRESSIONS = {
    "sub": "{} - {}",
    "abs": "tl.abs({})",
    "exp": "tl.exp({})",
    "expm1": "_expm1({})",
    "log": "tl.log({})",
    "log1p": "_log1p({})",
    "erf": "tl.erf({})",
    "tanh": "_tanh({})",
    "sigmoid": "sigmoid({})",
    "silu": "{0} * sigmoid({0})",
    "where": "tl.where({}, {}, {})",
    **{name: f"compare({name!r}, {{}}, {{}})" for name in COMPARISONS},
}
_SCOPE = {"tl": tl, "sigmoid": sigmoid, "compare": compare, "step": step, "__name__": __name__}
_SCOPE |= {"_tanh": _tanh, "_expm1": _expm1, "_log1p": _log1p}
_SCOPE |= {"_tanh_beside_one": _tanh_beside_one, "_erf_beside_one": _erf_beside_one}


def _expression(line: Line, readers: list[Line]) -> str:
    op, operands = line
    texts = [each if isinstance(each, str) else f"tl.cast(float({str(each)!r}), tl.float32)" for each in operands]
    if op in ("tanh", "erf") and all(each.op == "add" and each.operands[1] == 1 for each in readers) and readers:
        return f"_{op}_beside_one({texts[0]})"
    if op == "div" and isinstance(operands[1], str):  # `step` is for a divisor that many values share
        return f"tl.div_rn({texts[0]}, {texts[1]})"
    if op in _EXPRESSIONS:
        return _EXPRESSIONS[op].format(*texts)
    divisor = f"float({str(operands[1])!r})" if op == "div" else None
    return f"step({op!r}, {divisor}, {texts[0]}, {texts[1] if len(texts) > 1 else None})"


@functools.cache
def device_function(formula: str) -> Any:
    """It takes x and up in fp32. Triton's cache knows it only by its name, so that has a digest of the formula."""
    lines, name = parse(formula), f"formula_{hashlib.sha256(formula.encode()).hexdigest()[:16]}"
    source = [f"def {name}(x, up):\n"]
    for index, line in enumerate(lines):
        source.append(f"    v{index} = {_expression(line, [each for each in lines if f'v{index}' in each.operands])}\n")
    source.append(f"    return v{len(lines) - 1}\n")
    file, scope = f"<torchweld {name}>", dict(_SCOPE)
    linecache.cache[file] = (sum(map(len, source)), None, source, file)  # where Triton reads a function's source
    exec(compile("".join(source), file, "exec"), scope)
    function = triton.jit(scope[name])
    function.made_by = device_function, (formula,)  # for a worker process that builds a kernel with it
    return function
