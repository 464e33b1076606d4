"""Epilogues: device functions that store a tile of the producer's value, which is zero past the row's end.

    finish(sink, operand, value, amax, tile, WIDTH)

`operand` is the one-element operand `sink.operand`, already loaded. `amax` is the whole row's largest
magnitude, if the epilogue asked for it. An epilogue binds to one launch of the kernel, or to several.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import triton
import triton.language as tl

from torchweld._ir.gpus import Gpu
from torchweld._ir.operands import Operand
from torchweld._ir.specs import Pad, Quantize
from torchweld._kernels.common.codes import choose_encoding, encode, stored_dtype
from torchweld._kernels.common.launcher import Pointer
from torchweld._kernels.common.operands import constants, magnitude_bits, pointer, store_rows
from torchweld._kernels.common.steps import follow


class _NoSink(NamedTuple):
    operand: None = None


@triton.jit
def _store_nothing(
    sink: tl.tuple, operand: None, value: tl.tensor, amax: None, tile: tl.tuple, WIDTH: tl.constexpr
) -> None:
    pass


class BoundEpilogue(NamedTuple):
    sink: tuple[Any, ...] = _NoSink()
    finish: Any = _store_nothing
    needs_amax: bool = False


class _QuantizeSink(NamedTuple):
    operand: Pointer | None
    codes: Pointer | None
    scales: Pointer | None
    tensor_amax: Pointer | None
    encoding: tl.constexpr
    code_steps: tl.constexpr
    factor_steps: tl.constexpr
    scale_steps: tl.constexpr
    group_size: tl.constexpr
    column_alignment: tl.constexpr


@triton.jit
def _store_codes(sink: tl.tuple, codes: tl.tensor, tile: tl.tuple, WIDTH: tl.constexpr) -> None:
    store_rows(sink.codes, encode(codes, sink.encoding), tile, WIDTH)


@triton.jit
def _quantize_static(
    sink: tl.tuple, operand: "tl.tensor | None", value: tl.tensor, amax: None, tile: tl.tuple, WIDTH: tl.constexpr
) -> None:
    factor = None if operand is None else follow(sink.factor_steps, operand, None)
    _store_codes(sink, follow(sink.code_steps, value, factor), tile, WIDTH)


@triton.jit
def _quantize_per_token(
    sink: tl.tuple, operand: "tl.tensor | None", value: tl.tensor, amax: tl.tensor, tile: tl.tuple, WIDTH: tl.constexpr
) -> None:
    _store_codes(sink, follow(sink.code_steps, value, follow(sink.factor_steps, amax, operand)), tile, WIDTH)
    if tile.start == 0:
        tl.store(sink.scales + tile.rows, follow(sink.scale_steps, amax, operand))


@triton.jit
def _quantize_per_group(
    sink: tl.tuple, operand: "tl.tensor | None", value: tl.tensor, amax: None, tile: tl.tuple, WIDTH: tl.constexpr
) -> None:
    ROWS: tl.constexpr = value.shape[0]
    BLOCK: tl.constexpr = value.shape[1]
    SIZE: tl.constexpr = sink.group_size if sink.group_size < BLOCK else BLOCK
    GROUPS: tl.constexpr = (WIDTH + SIZE - 1) // SIZE
    grouped = tl.reshape(value, [ROWS, BLOCK // SIZE, SIZE])
    largest = tl.max(magnitude_bits(grouped), 2).to(tl.float32, bitcast=True)
    codes = follow(sink.code_steps, grouped, follow(sink.factor_steps, largest, operand)[:, :, None])
    _store_codes(sink, tl.reshape(codes, [ROWS, BLOCK]), tile, WIDTH)

    # Laid out as the threads hold them, the scales need no trip through shared memory.
    THREADS: tl.constexpr = SIZE // 8 if SIZE > 8 else 1
    scales = follow(sink.scale_steps, largest, operand)[:, :, None]
    scales = tl.reshape(tl.broadcast_to(scales, [ROWS, BLOCK // SIZE, THREADS]), [ROWS, BLOCK // SIZE * THREADS])
    thread = tl.arange(0, BLOCK // SIZE * THREADS)[None, :]
    groups = tile.start // SIZE + thread // THREADS
    if sink.column_alignment == 0:
        offsets = tile.rows * GROUPS + groups
    else:
        offsets = tile.rows + groups * (tl.cdiv(tile.row_count, sink.column_alignment) * sink.column_alignment)
    tl.store(sink.scales + offsets, scales, (thread % THREADS == 0) & (groups < GROUPS))


@triton.jit
def _find_tensor_amax(
    sink: tl.tuple, operand: "tl.tensor | None", value: tl.tensor, amax: tl.tensor, tile: tl.tuple, WIDTH: tl.constexpr
) -> None:
    if tile.start == 0:
        same_address = sink.tensor_amax + tile.rows * 0
        tl.atomic_max(same_address, magnitude_bits(amax), sem="relaxed")


@triton.jit
def _quantize_per_tensor(
    sink: tl.tuple, operand: "tl.tensor | None", value: tl.tensor, amax: None, tile: tl.tuple, WIDTH: tl.constexpr
) -> None:
    largest = tl.load(sink.tensor_amax).to(tl.float32, bitcast=True)
    _store_codes(sink, follow(sink.code_steps, value, follow(sink.factor_steps, largest, operand)), tile, WIDTH)
    if tl.program_id(0) == 0:
        tl.store(sink.scales, follow(sink.scale_steps, largest, operand))


_PASSES = {
    "static": [(_quantize_static, False)],
    "token": [(_quantize_per_token, True)],
    "group": [(_quantize_per_group, False)],
    "tensor": [(_find_tensor_amax, True), (_quantize_per_tensor, False)],
}


def _bind_quantize(quant: Quantize[Operand], outputs: dict[str, Operand], gpu: Gpu) -> list[BoundEpilogue]:
    """A scale for the whole tensor needs a zeroed int32, which comes just before the launch's outputs."""
    encoding, code_steps = choose_encoding(quant, gpu)
    sink = _QuantizeSink(
        pointer(quant.operand),
        pointer(outputs["codes"], stored_dtype(quant, encoding)),
        pointer(outputs.get("scales")),
        Pointer(-len(outputs) - 1) if quant.granularity == "tensor" else None,
        **constants(encoding=encoding, code_steps=code_steps, factor_steps=quant.factor_steps),
        **constants(
            scale_steps=quant.scale_steps, group_size=quant.group_size, column_alignment=quant.column_alignment
        ),
    )
    return [BoundEpilogue(sink, finish, needs_amax) for finish, needs_amax in _PASSES[quant.granularity]]


class _PadSink(NamedTuple):
    padded: Pointer | None
    zeros: tl.constexpr
    operand: None = None


@triton.jit
def _pad(sink: tl.tuple, operand: None, value: tl.tensor, amax: None, tile: tl.tuple, WIDTH: tl.constexpr) -> None:
    BLOCK: tl.constexpr = value.shape[1]
    store_rows(sink.padded, value, tile, WIDTH + sink.zeros)
    if tile.start == 0:
        tail = sink.padded + tile.rows * (WIDTH + sink.zeros) + WIDTH
        for start in range(0, sink.zeros, BLOCK):
            columns = start + tl.arange(0, BLOCK)[None, :]
            tl.store(tail + columns, tl.zeros(value.shape, tl.float32), columns < sink.zeros)


def _bind_pad(pad: Pad, outputs: dict[str, Operand], gpu: Gpu) -> list[BoundEpilogue]:
    return [BoundEpilogue(_PadSink(pointer(outputs["padded"]), tl.constexpr(pad.count)), _pad)]


BINDERS: dict[type, Callable[[Any, dict[str, Operand], Gpu], list[BoundEpilogue]]] = {
    type(None): lambda *_: [BoundEpilogue()],
    Quantize: _bind_quantize,
    Pad: _bind_pad,
}
