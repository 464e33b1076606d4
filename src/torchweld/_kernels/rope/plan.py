"""Binds a RoPE op to its kernel."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import triton.language as tl
from torch import Tensor

from torchweld._ir.gpus import Gpu
from torchweld._ir.operands import Operand
from torchweld._ir.specs import Norm, Producer, Quantize, RopeOp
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


class _Shape(NamedTuple):
    heads: tl.constexpr  # of a program
    size: tl.constexpr
    block: tl.constexpr
    rotated: tl.constexpr  # the first columns of a head
    repeats: tl.constexpr  # of the angles, along those
    inner_dtype: tl.constexpr
    dtype: tl.constexpr


def _by_head(tensor: Tensor) -> tuple[Tensor, int, int, int]:
    """A view of [batch, tokens, heads, head size]."""
    tensor, batch_stride, stride, head_stride = in_place(tensor)
    return tensor, batch_stride, head_stride, stride


def _stream(
    rows: Producer[Operand], quant: Quantize[Operand] | None, out: Operand | None, cache: Operand | None, gpu: Gpu
) -> _Stream:
    encoding, code_steps = ("", None) if quant is None else choose_encoding(quant, gpu)
    dtype = stored_dtype(quant, encoding) if quant else None
    return _Stream(
        as_heads(rows.x.index),
        producers.BINDERS[type(rows)](rows).source,
        pointer(quant.operand if quant else None),
        as_heads(out.index, _by_head, dtype) if out else None,
        as_heads(cache.index, in_place, dtype) if cache else None,
        **constants(heads=rows.x.shape[1], is_normed=isinstance(rows, Norm), is_rotated=True),
        **constants(encoding=encoding, code_steps=code_steps, factor_steps=quant and quant.factor_steps),
    )


class RopeKernel:
    def __init__(self, op: RopeOp[Operand], outputs: dict[str, Operand], gpu: Gpu) -> None:
        """`outputs` are [batch, tokens, heads, head size]."""
        rotation, write = op.rotation, op.write
        (_, heads, _, size), key_heads = op.queries.x.shape, op.keys.x.shape[1]
        values = _stream(Producer(write.values), op.value_quant, outputs.get("values"), write.value_cache, gpu)
        streams = (
            _stream(op.queries, None, outputs["queries"], None, gpu),
            _stream(op.keys, op.key_quant, outputs.get("keys"), write.key_cache, gpu),
            values._replace(is_rotated=tl.constexpr(False)),
        )
        block = next_power_of_2(size)
        at_once = min(max(_VALUES_OF_A_PROGRAM // block, 1), next_power_of_2(key_heads))
        shape = _Shape(
            **constants(heads=at_once, size=size, block=block),
            **constants(rotated=rotation.cos.shape[-1] * rotation.repeats, repeats=rotation.repeats),
            **constants(inner_dtype=rotation.inner_dtype, dtype=rotation.rotated_dtype),
        )
        places = (as_heads(rotation.cos.index), as_heads(rotation.sin.index), aligned(write.slots), aligned(write.rows))
        arguments = (*streams, *places, *map(Count, range(5)), shape, *identity("rope_cache", gpu))
        # As in Inductor's kernels, an index out of bounds stops the program. That check needs `debug`.
        options = launch_options(gpu, op.dependent_launch, num_warps=4, debug=True, sanitize_overflow=False)
        self._launcher = Launcher(rope_kernel, arguments, options)
        self._programs = cdiv(heads, at_once) + 2 * cdiv(key_heads, at_once)  # of a token
        self._caches = write.key_cache.index, write.value_cache.index

    def __call__(self, tensors: Sequence[Tensor], batch: int, tokens: int) -> None:
        keys, values = tensors[self._caches[0]].shape, tensors[self._caches[1]].shape
        self._launcher((batch * tokens * self._programs, 1), tensors, tokens, keys[0], keys[2], values[0], values[2])
