"""Binds a RoPE op to its kernel."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import triton.language as tl
from torch import Tensor

from torchweld._ir.gpus import Gpu
from torchweld._ir.operands import Operand
from torchweld._ir.specs import Norm, Producer, Quantize, RopeOp, RotateOp
from torchweld._kernels.common import producers
from torchweld._kernels.common.codes import choose_encoding, stored_dtype
from torchweld._kernels.common.heads import Heads, as_heads, in_place
from torchweld._kernels.common.launcher import Count, Launcher, Pointer, identity, launch_options
from torchweld._kernels.common.operands import aligned, cdiv, constants, next_power_of_2, pointer
from torchweld._kernels.rope.kernel import rope_kernel

_VALUES_OF_A_PROGRAM = 1024


class _Stream(NamedTuple):
    """The queries, the keys or the values."""

    x: Heads
    norm: tuple[Any, ...] | None
    operand: Pointer | None
    out: Heads | None
    cache: Heads | None
    heads: tl.constexpr
    is_normed: tl.constexpr
    is_rotated: tl.constexpr
    encoding: tl.constexpr  # empty if the cache holds values
    code_steps: tl.constexpr
    factor_steps: tl.constexpr


class _Angles(NamedTuple):
    rows: Heads
    step: Any  # from column to column, since they may be every other value of a table


class _Shape(NamedTuple):
    heads: tl.constexpr  # of a program
    size: tl.constexpr
    block: tl.constexpr
    rotated: tl.constexpr  # the first columns of a head
    repeats: tl.constexpr  # of the angles, along those
    interleaved: tl.constexpr
    has_leads: tl.constexpr
    cached: tl.constexpr
    inner_dtype: tl.constexpr
    dtype: tl.constexpr


def _by_head(tensor: Tensor) -> tuple[Tensor, int, int, int]:
    """A view of [batch, tokens, heads, head size]."""
    tensor, batch_stride, stride, head_stride = in_place(tensor)
    return tensor, batch_stride, head_stride, stride


def _with_step(tensor: Tensor) -> tuple[Any, ...]:
    """Missing axes broadcast."""
    return *in_place(tensor if tensor.dim() == 4 else tensor[(None,) * (4 - tensor.dim())]), tensor.stride(-1)


def _angles(operand: Operand) -> _Angles:
    return _Angles(rows := as_heads(operand.index, _with_step), rows.pointer.stride(3))


def _stream(
    rows: Producer[Operand],
    out: Operand | None,
    gpu: Gpu,
    quant: Quantize[Operand] | None = None,
    cache: Operand | None = None,
    is_token_major: bool = False,
) -> _Stream:
    encoding, code_steps = ("", None) if quant is None else choose_encoding(quant, gpu)
    dtype = stored_dtype(quant, encoding) if quant else None
    return _Stream(
        as_heads(rows.x.index),
        producers.BINDERS[type(rows)](rows).source,
        pointer(quant.operand if quant else None),
        as_heads(out.index, _by_head, dtype) if out else None,
        as_heads(cache.index, _by_head if is_token_major else in_place, dtype) if cache else None,
        **constants(heads=rows.x.shape[1], is_normed=isinstance(rows, Norm), is_rotated=True),
        **constants(encoding=encoding, code_steps=code_steps, factor_steps=quant and quant.factor_steps),
    )


class RopeKernel:
    def __init__(self, op: RopeOp[Operand] | RotateOp[Operand], outputs: dict[str, Operand], gpu: Gpu) -> None:
        """`outputs` are [batch, tokens, heads, head size]."""
        rotation, (_, heads, _, size), key_heads = op.rotation, op.queries.x.shape, op.keys.x.shape[1]
        queries, self._write, self._first = _stream(op.queries, outputs["queries"], gpu), None, op.queries.x.index
        streams: tuple[Any, ...]
        if isinstance(op, RopeOp):
            write = self._write = op.write
            keys = _stream(op.keys, outputs.get("keys"), gpu, op.key_quant, write.key_cache, write.is_token_major)
            cached = op.value_quant, write.value_cache, write.is_token_major
            values = _stream(Producer(write.values), outputs.get("values"), gpu, *cached)
            streams = (queries, keys, values._replace(is_rotated=tl.constexpr(False)), None)
            places = aligned(write.slots), aligned(write.rows)
        else:
            leads = tuple(_stream(rows, out, gpu) for rows, out in zip(op.leads, outputs.values(), strict=False))
            streams, places = (queries, _stream(op.keys, outputs["keys"], gpu), None, leads or None), (None, None)
        is_cached = self._write is not None
        block = next_power_of_2(size)
        at_once = min(max(_VALUES_OF_A_PROGRAM // block, 1), next_power_of_2(key_heads))
        shape = _Shape(
            **constants(heads=at_once, size=size, block=block),
            **constants(rotated=rotation.cos.shape[-1] * rotation.repeats, repeats=rotation.repeats),
            **constants(interleaved=rotation.interleaved, has_leads=streams[3] is not None, cached=is_cached),
            **constants(inner_dtype=rotation.inner_dtype, dtype=rotation.rotated_dtype),
        )
        angles, name = (_angles(rotation.cos), _angles(rotation.sin)), "rope_cache" if is_cached else "rope"
        arguments = (*streams, *angles, *places, *map(Count, range(6)), shape, *identity(name, gpu))
        # As in Inductor's kernels, an index out of bounds stops the program. That check needs `debug`.
        options = launch_options(gpu, op.dependent_launch, num_warps=4, debug=is_cached, sanitize_overflow=False)
        self._launcher = Launcher(rope_kernel, arguments, options)
        self._programs = cdiv(heads, at_once) + (1 + is_cached) * cdiv(key_heads, at_once)  # of a token

    def __call__(self, tensors: Sequence[Tensor], batch: int, tokens: int) -> None:
        grid = batch * tokens * self._programs, 1
        if (write := self._write) is None:
            self._launcher(grid, tensors, tokens, tokens - tensors[self._first].shape[2], 0, 0, 0, 0)
            return
        keys, values = tensors[write.key_cache.index].shape, tensors[write.value_cache.index].shape
        axis = 1 if write.is_token_major else 2
        self._launcher(grid, tensors, tokens, 0, keys[0], keys[axis], values[0], values[axis])
