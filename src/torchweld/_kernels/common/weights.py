"""Loads a tile of a weight in any format, as values for the tensor cores.

    load_tile(weight, channels, starts, format, WIDTH)

Codes are decoded two at a time, in the halves of a 32-bit word, by shifts and masks. With the layout of
`_reference/packing.py`, each thread then holds the very registers that an H100's tensor cores read.

Triton decodes in those registers only if the tile is computed from loads and constants alone, with no scalar that is
known at run time. Otherwise the values take a trip through shared memory.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from torchweld._ir.formats import BITS, BLOCK
from torchweld._ir.operands import Operand
from torchweld._ir.specs import FP8, Linear
from torchweld._kernels.common.launcher import Pointer
from torchweld._kernels.common.operands import aligned, cdiv, constants

_BLOCK = tl.constexpr(BLOCK)
_NVFP4_UNIT = tl.constexpr(256.0)  # of a scaled code; with less, the largest scale would overflow
_PAIR_PRODUCT = tl.constexpr("mul.bf16x2 $0, $1, $2;")
_SCALE_KINDS = {FP8: "e4m3", torch.float8_e8m0fnu: "e8m0"}


class Format(NamedTuple):
    bits: tl.constexpr  # 16 for values
    is_integer: tl.constexpr
    is_nvfp4: tl.constexpr  # with narrow scaling, and whole words of scales
    depth: tl.constexpr
    stride: tl.constexpr  # of a row, in words or values
    group_size: tl.constexpr
    groups: tl.constexpr
    scale_kind: tl.constexpr  # "e4m3", "e8m0" or a dtype
    has_zeros: tl.constexpr
    has_global_scale: tl.constexpr
    # "narrow": in 16 bits, where that rounds once at most. "wide": in fp32. "after": the caller scales its sums.
    # "blocks": the caller scales the sum of each BLOCK inputs.
    scaling: tl.constexpr
    multiplies_in_ptx: tl.constexpr
    code_dtype: tl.constexpr
    dtype: tl.constexpr


class Weight(NamedTuple):
    """What `load_tile` reads. Pointers that the format lacks are 0."""

    codes: tl.tensor
    scales: tl.tensor
    zeros: tl.tensor
    global_scale: tl.tensor  # its value, or 1


def format_of(spec: Linear[Operand], scales_sums: bool, scales_blocks: bool = False, on_sm_90: bool = False) -> Format:
    """With `scales_sums`, tiles may leave out their `sum_scale`, and with `scales_blocks` their `block_scale`."""
    weight, depth, dtype = spec.weights[0], spec.x.shape[1], spec.x.dtype
    scale_dtype, size = (weight.scales or spec.x).dtype, spec.group_size or cdiv(depth, BLOCK) * BLOCK
    fits = scale_dtype == dtype or (scale_dtype, dtype) == (torch.float8_e8m0fnu, torch.bfloat16)
    is_narrow = (fits and weight.global_scale is None) or (spec.format, scale_dtype) == ("fp4", FP8)
    scaling = "wide" if not scales_sums else "after" if size >= depth else "narrow" if is_narrow else "wide"
    scaling = "blocks" if scales_blocks and size < depth and size % BLOCK == 0 else scaling
    is_nvfp4 = (spec.format, scale_dtype, size, scaling) == ("fp4", FP8, 16, "narrow") and cdiv(depth, size) % 4 == 0
    return Format(
        **constants(bits=BITS.get(spec.format or "", 16), depth=depth, stride=weight.codes.shape[1]),
        **constants(group_size=size, groups=cdiv(depth, size), scale_kind=_SCALE_KINDS.get(scale_dtype, scale_dtype)),
        **constants(has_zeros=weight.zeros is not None, has_global_scale=weight.global_scale is not None),
        **constants(is_integer=spec.format in ("int4", "int8"), is_nvfp4=is_nvfp4),
        **constants(multiplies_in_ptx=on_sm_90 and dtype == torch.bfloat16),
        **constants(scaling=scaling, code_dtype=dtype if scales_sums else torch.float16, dtype=dtype),
    )


def scales_pointer(scales: Operand | None) -> Pointer | None:
    """They are read as integers, since not every GPU or Triton has their dtype."""
    if scales is None or (pointer := aligned(scales)) is None:
        return None
    return dataclasses.replace(pointer, dtype={1: torch.uint8, 2: torch.int16, 4: torch.int32}[scales.dtype.itemsize])


@triton.constexpr_function
def _gcd(one: int, other: int) -> int:
    return math.gcd(one, other)


@triton.constexpr_function
def _mask(count: int, lowest: int) -> int:
    """An int32 with `count` bits set in each half."""
    return (((1 << count) - 1 << lowest) * 0x10001 ^ 1 << 31) - (1 << 31)


@triton.constexpr_function
def _mantissa_bits(dtype: Any) -> int:
    return dtype.fp_mantissa_width


@triton.constexpr_function
def _exponent_bias(dtype: Any) -> int:
    return dtype.exponent_bias


@triton.constexpr_function
def _unit(is_integer: bool, dtype: Any) -> float:
    """What 1 in a decoded code stands for."""
    return 64.0 if is_integer and dtype == tl.bfloat16 else 1.0


@triton.jit
def _shifted(words: tl.tensor, LEFT: tl.constexpr) -> tl.tensor:
    return words << LEFT if LEFT >= 0 else words >> -LEFT


@triton.jit
def _number(VALUE: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    return tl.full([], VALUE, tl.float32).to(DTYPE)


@triton.jit
def _halves(words: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Along a new last axis. It compiles to nothing."""
    return tl.join(words.to(tl.int16), (words >> 16).to(tl.int16)).to(DTYPE, bitcast=True)


@triton.jit
def _tiny_floats(words: tl.tensor, AT: tl.constexpr, BITS: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """The e2m1 or e4m3 codes at bit `AT` of each half. They become the low end of the exponent, subnormals included."""
    LOWEST: tl.constexpr = _mantissa_bits(DTYPE) - (1 if BITS == 4 else 3)
    if BITS == 4 and tl.bfloat16 == DTYPE:  # one product makes both shifts, since its copies do not overlap
        copies = (words >> AT // 8 * 8 & _mask(4, AT % 8)) * ((1 << 12 | 1 << LOWEST) >> AT % 8)
        bits = copies & (_mask(1, 15) | _mask(3, LOWEST))
    else:
        sign = _shifted(words, 16 - BITS - AT) & _mask(1, 15)
        bits = sign | _shifted(words, LOWEST - AT) & _mask(BITS - 1, LOWEST)
    return _halves(bits, DTYPE)


@triton.jit
def _floats(words: tl.tensor, AT: tl.constexpr, BITS: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    return _tiny_floats(words, AT, BITS, DTYPE) * _number(
        2.0 ** (_exponent_bias(DTYPE) - (1 if BITS == 4 else 7)), DTYPE
    )


@triton.jit
def _integers(words: tl.tensor, AT: tl.constexpr, BITS: tl.constexpr, format: tl.tuple) -> tl.tensor:
    """The unsigned numbers at bit `AT` of each half, less the middle code, in `_unit`s.

    Either nibble of a byte fits in the mantissa where it lies: under 1024 in fp16, and as a subnormal in bf16.
    """
    PLACE: tl.constexpr = 2 ** (AT % 8)
    MIDDLE: tl.constexpr = 2 ** (format.bits - 1)
    DTYPE: tl.constexpr = format.code_dtype
    codes = words >> AT // 8 * 8 & _mask(BITS, AT % 8)
    if tl.float16 == DTYPE:
        codes, factor, term = codes | 0x64006400, _number(1 / PLACE, DTYPE), _number(-1024 / PLACE - MIDDLE, DTYPE)
    else:
        factor, term = _number(2.0**127 / PLACE, DTYPE), _number(-MIDDLE / 64, DTYPE)
    return tl.fma(_halves(codes, DTYPE), factor, term)


@triton.jit
def _pair(words: tl.tensor, AT: tl.constexpr, format: tl.tuple) -> tl.tensor:
    if format.is_integer:
        pair = _integers(words, AT, format.bits, format)
    elif format.is_nvfp4:
        pair = _tiny_floats(words, AT, 4, format.code_dtype)
    else:
        pair = _floats(words, AT, format.bits, format.code_dtype)
    return pair


@triton.jit
def _codes(
    weight: tl.tuple, channels: tl.tensor, starts: tl.tensor, format: tl.tuple, WIDTH: tl.constexpr
) -> tl.tensor:
    ROWS: tl.constexpr = channels.shape[0]
    PER_WORD: tl.constexpr = 32 // format.bits
    columns = tl.multiple_of(starts // PER_WORD, 16)[:, None] + tl.arange(0, WIDTH // PER_WORD)[None, :]
    words = _load(weight.codes + channels.to(tl.int64)[:, None] * format.stride, columns, format.stride, format, WIDTH)
    words = tl.reshape(words, [ROWS, WIDTH // PER_WORD // 16, 4, 4])
    pairs = tl.join(_pair(words, 0, format), _pair(words, 8, format))
    if format.bits == 4:
        pairs = tl.join(pairs, tl.join(_pair(words, 4, format), _pair(words, 12, format)))
    # From [row, run, thread, word, half, pair] to [row, run, word, pair, thread, half].
    pairs = tl.reshape(pairs, [ROWS, WIDTH // PER_WORD // 16, 4, 4, 2, PER_WORD // 2])
    return tl.reshape(tl.permute(pairs, 0, 1, 3, 5, 2, 4), [ROWS, WIDTH])


@triton.jit
def _load(rows: tl.tensor, columns: tl.tensor, COUNT: tl.constexpr, format: tl.tuple, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.load(rows + columns) if format.depth % WIDTH == 0 else tl.load(rows + columns, columns < COUNT, 0)


@triton.jit
def _of_groups(
    matrix: tl.tensor, channels: tl.tensor, starts: tl.tensor, format: tl.tuple, WIDTH: tl.constexpr
) -> tl.tensor:
    """int32 [rows, runs of inputs that lie in one group], with the entry of each in its low bits."""
    RUN: tl.constexpr = _gcd(format.group_size, WIDTH) if format.groups > 1 else WIDTH
    RUNS: tl.constexpr = WIDTH // RUN
    BITS: tl.constexpr = matrix.dtype.element_ty.primitive_bitwidth
    PER_WORD: tl.constexpr = 32 // BITS
    if (format.group_size == RUN or RUNS == 1) and format.groups % PER_WORD == 0:
        # Triton copies ahead, through shared memory, only what is at least 32 bits wide.
        first = starts // format.group_size
        rows = matrix.to(tl.pointer_type(tl.int32)) + channels[:, None] * (format.groups // PER_WORD)
        columns = (first // PER_WORD)[:, None] + tl.arange(0, (RUNS + PER_WORD - 1) // PER_WORD)[None, :]
        if RUNS >= PER_WORD:
            entries = _load(rows, columns, format.groups // PER_WORD, format, WIDTH)
        else:  # a load for each part of the word, since a shift by a variable would keep the tile out of registers
            part = (first % PER_WORD)[:, None]
            entries = tl.load(rows + columns, part == 0, 0)
            for index in tl.static_range(RUNS, PER_WORD, RUNS):
                entries |= tl.load(rows + columns, part == index, 0) >> BITS * index
        if RUNS >= 4 and PER_WORD == 4:
            entries = tl.interleave(entries, entries >> 16)
        if RUNS >= 2 and PER_WORD >= 2:
            entries = tl.interleave(entries, entries >> BITS)
    else:
        groups = (starts[:, None] + tl.arange(0, RUNS)[None, :] * RUN) // format.group_size
        entries = tl.load(matrix + channels[:, None] * format.groups + tl.minimum(groups, format.groups - 1))
    return entries.to(tl.int32)


@triton.jit
def _scales(bits: tl.tensor, KIND: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    if KIND == "e4m3":
        scales = tl.split(_floats(bits, 0, 8, tl.float16 if tl.float32 == DTYPE else DTYPE))[0]
    elif KIND == "e8m0":  # its smallest is subnormal
        scales = tl.maximum((bits & 0xFF) << 7, 0x40).to(tl.int16).to(tl.bfloat16, bitcast=True)
    elif tl.float32 == KIND:
        scales = bits.to(tl.float32, bitcast=True)
    else:
        scales = bits.to(tl.int16).to(KIND, bitcast=True)
    return scales.to(DTYPE)


@triton.jit
def _nvfp4_scales(
    weight: tl.tuple, channels: tl.tensor, starts: tl.tensor, format: tl.tuple, WIDTH: tl.constexpr
) -> tl.tensor:
    """They are so many that they are decoded in pairs too. They also make up for the size of `_tiny_floats`."""
    rows = weight.scales.to(tl.pointer_type(tl.int32)) + channels[:, None] * (format.groups // 4)
    words = _load(rows, (starts // 64)[:, None] + tl.arange(0, WIDTH // 64)[None, :], format.groups // 4, format, WIDTH)
    scales = tl.join(_floats(words, 0, 8, format.code_dtype), _floats(words, 8, 8, format.code_dtype))
    scales *= _number(2.0 ** (_exponent_bias(format.code_dtype) - 1) / _NVFP4_UNIT, format.code_dtype)
    return tl.reshape(scales, [channels.shape[0], WIDTH // 16])


@triton.jit
def _wide_scales(bits: tl.tensor, weight: tl.tuple, format: tl.tuple) -> tl.tensor:
    scales = _scales(bits, format.scale_kind, tl.float32)
    scales = scales * weight.global_scale if format.has_global_scale else scales
    return scales * _unit(format.is_integer, format.code_dtype)


@triton.jit
def _spread(of_runs: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    ROWS: tl.constexpr = of_runs.shape[0]
    RUNS: tl.constexpr = of_runs.shape[1]
    return tl.reshape(tl.broadcast_to(of_runs[:, :, None], [ROWS, RUNS, WIDTH // RUNS]), [ROWS, WIDTH])


@triton.jit
def load_tile(
    weight: tl.tuple, channels: tl.tensor, starts: tl.tensor, format: tl.tuple, WIDTH: tl.constexpr
) -> tl.tensor:
    """[rows, WIDTH], where each row has its own channel, and its own start below the depth.

    Starts are multiples of WIDTH, and that of BLOCK. Past the depth it holds numbers that must meet zeros.
    """
    if format.bits == 16:
        columns = tl.multiple_of(starts, WIDTH)[:, None] + tl.arange(0, WIDTH)[None, :]
        rows = weight.codes + channels.to(tl.int64)[:, None] * format.stride
        tile = _load(rows, columns, format.depth, format, WIDTH)
    else:
        DTYPE: tl.constexpr = format.code_dtype
        tile = _codes(weight, channels, starts, format, WIDTH)
        if format.has_zeros:
            zeros = _integers(_of_groups(weight.zeros, channels, starts, format, WIDTH), 0, 8, format)
            tile = tl.fma(_spread(tl.split(zeros)[0], WIDTH), _number(-1.0, DTYPE), tile)
        if format.is_nvfp4:
            scales = _spread(_nvfp4_scales(weight, channels, starts, format, WIDTH), WIDTH)
            if format.multiplies_in_ptx:  # for a plain product, LLVM parts each pair and joins it again
                tile = tl.inline_asm_elementwise(_PAIR_PRODUCT, "=r,r,r", [tile, scales], tl.bfloat16, True, 2)
            else:
                tile *= scales
        elif format.scaling == "narrow" or format.scaling == "wide":
            bits = _of_groups(weight.scales, channels, starts, format, WIDTH)
            if format.scaling == "narrow":
                tile *= _spread(_scales(bits, format.scale_kind, DTYPE), WIDTH)
            else:
                scales = _wide_scales(bits, weight, format)
                tile = (tile.to(tl.float32) * _spread(scales, WIDTH)).to(format.dtype)
    return tile


@triton.jit
def block_scale(weight: tl.tuple, channels: tl.tensor, starts: tl.tensor, format: tl.tuple) -> tl.tensor:
    """The fp32 factor [rows, 1] that a tile of BLOCK inputs leaves out."""
    scale = 1.0
    if format.scaling == "blocks":
        scale = _wide_scales(_of_groups(weight.scales, channels, starts, format, _BLOCK), weight, format)
    return scale


@triton.jit
def sum_scale(weight: tl.tuple, channels: tl.tensor, format: tl.tuple) -> tl.tensor:
    """The fp32 factor that the tiles of `channels` leave out."""
    scale = 1.0
    if format.bits < 16:
        if format.scaling == "after":
            bits = tl.load(weight.scales + channels).to(tl.int32)
            scale = _wide_scales(bits, weight, format)
        elif format.scaling == "narrow":
            UNIT: tl.constexpr = _NVFP4_UNIT if format.is_nvfp4 else _unit(format.is_integer, format.code_dtype)
            scale = weight.global_scale * UNIT
    return scale
