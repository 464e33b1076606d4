"""Epilogues: device functions that store columns of a produced row.

In `finish(sink, given, value, amax, row, columns, WIDTH)`, `given` is the one-element operand
`sink.given`, already loaded, and `amax` is the whole row's largest magnitude if it was asked for.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from torchweld._kernels.target import Target
from torchweld._specs import LARGEST_CODE, SCALE_FLOOR, Quantize


class BoundEpilogue(NamedTuple):
    sink: tuple[Any, ...] | None = None
    finish: Any = None
    needs_amax: bool = False


class _QuantizeSink(NamedTuple):
    given: Tensor | None  # the static scale, or the bound of a dynamic one
    codes: Tensor
    scales: Tensor | None
    largest: tl.constexpr
    floor: tl.constexpr
    casts_through_fp16: tl.constexpr


@triton.jit
def _clamped_quotient(value: tl.tensor, scale: tl.tensor, LARGEST: tl.constexpr) -> tl.tensor:
    """clamp(value / scale), rounded as a true division, for a fraction of one's cost.

    16-bit values often land exactly between two codes, where a bare reciprocal picks the wrong one.
    """
    reciprocal = tl.div_rn(1.0, scale)
    # Clamped first, because an infinite estimate would turn the correction into NaN.
    estimate = tl.clamp(value * reciprocal, -LARGEST, LARGEST, tl.PropagateNan.ALL)
    excess = tl.fma(estimate, scale, value * -1.0)  # Triton's -x is 0 - x, which loses the sign of zero
    return tl.clamp(tl.fma(excess, reciprocal * -1.0, estimate), -LARGEST, LARGEST, tl.PropagateNan.ALL)


@triton.jit
def _round_to_odd_fp16(value: tl.tensor) -> tl.tensor:
    """Fold the bits that fp16 lacks into its last one, so that passing through fp16 moves no value to a tie."""
    bits = value.to(tl.int32, bitcast=True)
    return ((bits | ((bits & 0x1FFF) + 0x1FFF)) & -0x2000).to(tl.float32, bitcast=True)


@triton.jit
def _quantize(
    sink: tl.tuple,
    given: "tl.tensor | None",
    value: tl.tensor,
    amax: "tl.tensor | None",
    row: tl.tensor,
    columns: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    if sink.scales is None:
        scale = given
    else:
        bounded = amax if given is None else tl.minimum(amax, given, tl.PropagateNan.ALL)
        # A product, since that is how PyTorch divides by a constant on a GPU.
        scale = tl.maximum(bounded * (1.0 / sink.largest), sink.floor, tl.PropagateNan.ALL)
        tl.store(sink.scales + row, scale)
    quotient = _clamped_quotient(value, scale, sink.largest)
    if sink.casts_through_fp16:
        quotient = _round_to_odd_fp16(quotient)
    tl.store(sink.codes + row * WIDTH + columns, quotient.to(sink.codes.dtype.element_ty), columns < WIDTH)


def _bind_quantize(quant: Quantize[Tensor], outputs: dict[str, Tensor], target: Target) -> BoundEpilogue:
    dynamic = quant.scale is None
    sink = _QuantizeSink(
        given=quant.scale_ub if dynamic else quant.scale,
        codes=outputs["codes"],
        scales=outputs.get("scales"),
        largest=tl.constexpr(LARGEST_CODE[quant.code_dtype]),
        floor=tl.constexpr(SCALE_FLOOR[quant.code_dtype]),
        casts_through_fp16=tl.constexpr(target.casts_fp8_through_fp16),
    )
    return BoundEpilogue(sink, _quantize, needs_amax=dynamic)


BINDERS: dict[type, Callable[[Any, dict[str, Tensor], Target], BoundEpilogue]] = {
    type(None): lambda *_: BoundEpilogue(),
    Quantize: _bind_quantize,
}
