"""Loads a tile of MXFP4 experts in bf16 with one product a value, since decoding takes as long as the bytes do.

As for NVFP4, a code stays 2 ** -126 times its value and its scale makes up for most of that. The sums make up for the
rest. A scale from 2 ** 32 on then overflows, and one below 2 ** -102 is too small to be exact.
"""

import triton
import triton.language as tl

from torchweld._kernels.common.weights import _PAIR_PRODUCT, _codes, _halves, _load, _mask, _number, _spread

UNIT = tl.constexpr(2.0**30)  # what 1 in a tile stands for


@triton.jit
def _scale_words(
    scales: tl.tensor, lines: tl.tensor, starts: tl.tensor, format: tl.tuple, WIDTH: tl.constexpr
) -> tl.tensor:
    """Four scales in each. Triton copies ahead only whole words."""
    words, columns = (
        scales.to(tl.pointer_type(tl.int32)),
        (starts // 128)[:, None] + tl.arange(0, WIDTH // 128)[None, :],
    )
    if format.groups % 4 == 0:
        found = _load(words + lines[:, None] * (format.groups // 4), columns, format.groups // 4, format, WIDTH)
    else:  # odd rows start in the middle of a word
        words += (lines[:, None] * (format.groups // 2) >> 1) + columns
        is_odd, inside = lines[:, None] & 1 == 1, columns * 4 < format.groups
        found = tl.load(words, inside & ~is_odd, 0) | tl.load(words, inside & is_odd, 0) >> 16 & 0xFFFF
        found |= tl.load(words + 1, is_odd & (columns * 4 + 2 < format.groups), 0) << 16
    return found


@triton.jit
def load_tile(
    weight: tl.tuple, lines: tl.tensor, starts: tl.tensor, format: tl.tuple, WIDTH: tl.constexpr
) -> tl.tensor:
    words = _scale_words(weight.scales, lines, starts, format, WIDTH)
    scales = tl.join(_halves(words << 7 & _mask(8, 7), tl.bfloat16), _halves(words >> 1 & _mask(8, 7), tl.bfloat16))
    scales = tl.reshape(scales * _number(2.0**126 / UNIT, tl.bfloat16), [lines.shape[0], WIDTH // 32])
    tile, scales = _codes(weight, lines, starts, format, WIDTH), _spread(scales, WIDTH)
    if format.multiplies_in_ptx:
        tile = tl.inline_asm_elementwise(_PAIR_PRODUCT, "=r,r,r", [tile, scales], tl.bfloat16, True, 2)
    else:
        tile *= scales
    return tile
