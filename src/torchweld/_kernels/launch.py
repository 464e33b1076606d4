"""Binds a row op to the row kernel and launches it."""

import functools
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchweld import _source
from torchweld._kernels import epilogues, inputs, producers, tiling
from torchweld._kernels.operands import ALIGNMENT, constexprs
from torchweld._kernels.rows import row_kernel
from torchweld._kernels.target import Target, target_of
from torchweld._specs import RowOp

_MOST_REMEMBERED = 4096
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


class Launch(NamedTuple):
    programs: int
    arguments: tuple[Any, ...]
    options: dict[str, Any]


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
    # A fused multiply-add would skip a rounding that eager code makes.
    options: dict[str, Any] = {"num_warps": threads // target.warp_size, "enable_fp_fusion": False}
    if target.dependent_launch:
        options |= {"launch_pdl": True, "maxnreg": registers}
    return _Shape(*map(tl.constexpr, fields)), options


def plan(name: str, op: RowOp[Tensor], outputs: dict[str, Tensor], target: Target) -> Iterator[Launch]:
    """The launches that fill `outputs`. Profiles show them as torchweld_`name`."""
    x = op.producer.x
    width = x.shape[-1]
    row_count = x.numel() // width
    given = inputs.bind(x, op.add, outputs)
    producer = producers.BINDERS[type(op.producer)](op.producer)
    operands = (given.x, *filter(None, [given.residual]), *producer.operands)
    for sink, finish, needs_amax in epilogues.BINDERS[type(op.epilogue)](op.epilogue, outputs, target):
        shape, options = _layout(width, x.element_size(), producer.sums > 0, needs_amax, target)
        parts = _Parts(*constexprs(producer.fetch, producer.apply, producer.term, producer.sums, finish, needs_amax))
        prefetched = operands if shape.early_programs.value else None
        arguments = (given, producer.source, sink, outputs.get("value"), prefetched, row_count, parts, shape)
        programs = -(-row_count // shape.rows.value) * shape.slices.value
        yield Launch(
            programs, (*arguments, f"torchweld_{name}", _source.digest("_kernels"), target.dependent_launch), options
        )


_built: dict[Hashable, Any] = {}


def _signature(op: RowOp[Tensor]) -> list[Hashable]:
    """All that Triton specialises a kernel on follows from this."""
    signature: list[Hashable] = [op.store_value, op.producer.x.shape[-1]]
    for stage in filter(None, (op.add, op.producer, op.epilogue)):
        for field in vars(stage).values():
            if not isinstance(field, Tensor):
                signature.append(field)
            elif field.is_contiguous():
                signature.append((field.dtype,))
            else:
                signature.append((field.dtype, field.shape, field.stride(), field.data_ptr() % ALIGNMENT))
    return signature


def launch(name: str, op: RowOp[Tensor], outputs: dict[str, Tensor]) -> None:
    """For a non-empty input on a GPU."""
    device = op.producer.x.device
    signature = (name, device, *_signature(op))
    with torch.cuda.device(device.index):  # Triton launches on the current device, not the tensors'
        for index, (programs, arguments, options) in enumerate(plan(name, op, outputs, target_of(device))):
            # Triton's own look-up walks every argument, and takes longer than all the rest of a call.
            if kernel := _built.get((index, signature)):
                kernel[programs, 1, 1](*arguments)
            else:
                if len(_built) >= _MOST_REMEMBERED:
                    _built.clear()
                _built[index, signature] = row_kernel[programs, 1, 1](*arguments, **options)
