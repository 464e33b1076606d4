"""Binds a row op to the row kernel and launches it."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from torchweld._ir.specs import RowOp
from torchweld._kernels.common import epilogues, producers
from torchweld._kernels.common.launcher import Launch, identity, launch_options
from torchweld._kernels.common.operands import ALIGNMENT, constexprs
from torchweld._kernels.common.target import Target
from torchweld._kernels.rows import inputs, tiling
from torchweld._kernels.rows.kernel import row_kernel

_PREFETCHABLE_WIDTHS = 8  # rows of such multiples begin and end on 16 bytes


class _Parts(NamedTuple):
    fetch: tl.constexpr
    apply: tl.constexpr
    term: tl.constexpr
    sums: tl.constexpr
    finish: tl.constexpr
    needs_amax: tl.constexpr


class _Shape(NamedTuple):
    width: tl.constexpr
    vector: tl.constexpr
    rows: tl.constexpr
    block: tl.constexpr
    chunks: tl.constexpr
    slices: tl.constexpr  # programs that share a row
    full_chunks: tl.constexpr  # those that lie inside the row in every program
    early_programs: tl.constexpr
    rows_ahead: tl.constexpr


@functools.cache
def _layout(
    width: int, itemsize: int, has_sums: bool, needs_amax: bool, target: Target
) -> tuple[_Shape, dict[str, Any]]:
    vector = ALIGNMENT // itemsize
    rows, block, chunks, threads, registers, *prefetching = tiling.choose(width, vector, has_sums, needs_amax)
    slices = triton.cdiv(width, chunks * block) if chunks else 1
    full_chunks = width // block - (slices - 1) * chunks
    if not target.dependent_launch or width % _PREFETCHABLE_WIDTHS:
        prefetching = [0, 0]
    fields = (width, min(vector, block), rows, block, chunks, slices, full_chunks, *prefetching)
    options: dict[str, Any] = {"num_warps": threads // target.warp_size}
    if target.dependent_launch:
        options["maxnreg"] = registers
    return _Shape(*map(tl.constexpr, fields)), options


def plan(name: str, op: RowOp[Tensor], outputs: dict[str, Tensor], target: Target) -> Iterator[Launch]:
    """The launches that fill `outputs`. Profiles show them as torchweld_`name`."""
    x = op.producer.x
    width = x.shape[-1]
    row_count = x.numel() // width
    reader = inputs.bind(x, op.add, outputs)
    producer = producers.BINDERS[type(op.producer)](op.producer)
    operands = (reader.x, *filter(None, [reader.residual]), *producer.operands)
    for sink, finish, needs_amax in epilogues.BINDERS[type(op.epilogue)](op.epilogue, outputs, target):
        shape, options = _layout(width, x.element_size(), producer.sums > 0, needs_amax, target)
        parts = _Parts(*constexprs(producer.fetch, producer.apply, producer.term, producer.sums, finish, needs_amax))
        prefetched = operands if shape.early_programs.value else None
        arguments = (reader, producer.source, sink, outputs.get("value"), prefetched, row_count, parts, shape)
        programs = -(-row_count // shape.rows.value) * shape.slices.value
        named = (*arguments, *identity(f"torchweld_{name}", target))
        yield Launch(row_kernel, (programs,), named, options | launch_options(target))
