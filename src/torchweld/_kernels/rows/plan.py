"""Binds a row op to the row kernel."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from torchweld._ir.formulas import parse
from torchweld._ir.gpus import Gpu
from torchweld._ir.operands import Operand
from torchweld._ir.specs import Activation, Quantize, RowOp
from torchweld._kernels.common import epilogues, producers
from torchweld._kernels.common.launcher import ALIGNMENT, Count, Launcher, identity, launch_options
from torchweld._kernels.common.operands import cdiv, constants, pointer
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
    widths: tuple[tl.constexpr, ...]  # of the prefetched operands


class Arguments(NamedTuple):
    """The row kernel's own, in order."""

    reader: inputs.Input
    source: Any
    sink: Any
    value_out: Any
    prefetched: Any
    row_count: Count
    parts: _Parts
    shape: _Shape


def bind(op: RowOp[Operand], outputs: dict[str, Operand], gpu: Gpu) -> Iterator[tuple[Arguments, dict[str, Any]]]:
    """The arguments and options of each launch that it takes to fill `outputs`."""
    x, lead = op.producer.x, getattr(op.producer, "lead", None)
    reader = inputs.bind(x, op.add, lead, outputs)
    width, vector = reader.lead_width.value + x.shape[-1], ALIGNMENT // x.dtype.itemsize
    source, fetch, apply, term, sums, others = producers.BINDERS[type(op.producer)](op.producer)
    read = [(rows, x.shape[-1]) for rows in (reader.x, reader.residual, *others) if rows]
    operands, widths = zip(*read, *([(reader.lead, lead.shape[-1])] if lead else []), strict=True)
    may_prefetch = gpu.dependent_launch and not any(each % _PREFETCHABLE_WIDTHS for each in widths)
    is_costly = isinstance(op.producer, Activation) and any(line.op == "erf" for line in parse(op.producer.function))
    for sink, finish, needs_amax in epilogues.BINDERS[type(op.epilogue)](op.epilogue, outputs, gpu):
        tiles = tiling.choose(width, vector, sums > 0, needs_amax, is_costly)
        slices = cdiv(width, tiles.chunks * tiles.block) if tiles.chunks else 1
        prefetches = may_prefetch and (lead is None or slices == 1)  # a slice starts elsewhere in each operand
        shape = _Shape(
            **constants(width=width, vector=min(vector, tiles.block), rows=tiles.rows, block=tiles.block),
            **constants(
                chunks=tiles.chunks, slices=slices, full_chunks=width // tiles.block - (slices - 1) * tiles.chunks
            ),
            **constants(early_programs=tiles.early_programs * prefetches, rows_ahead=tiles.rows_ahead * prefetches),
            widths=tuple(map(tl.constexpr, widths)),
        )
        parts = _Parts(
            **constants(fetch=fetch, apply=apply, term=term, sums=sums, finish=finish, needs_amax=needs_amax)
        )
        prefetched = operands if shape.early_programs.value else None
        registers = tiles.registers if gpu.dependent_launch else None
        yield (
            Arguments(reader, source, sink, pointer(outputs.get("value")), prefetched, Count(0), parts, shape),
            launch_options(gpu, op.dependent_launch, num_warps=tiles.threads // gpu.warp_size, maxnreg=registers),
        )


class RowKernel:
    """The launches of one row op. Profiles show them as torchweld_`name`."""

    def __init__(self, name: str, op: RowOp[Operand], outputs: dict[str, Operand], gpu: Gpu) -> None:
        self._is_per_tensor = isinstance(op.epilogue, Quantize) and op.epilogue.granularity == "tensor"
        bound = list(bind(op, outputs, gpu))
        self._launches = [
            (
                Launcher(row_kernel, (*each, *identity(name, gpu)), options),
                each.shape.rows.value,
                each.shape.slices.value,
            )
            for each, options in bound
        ]
        # The sum may replace the residual if each element is last read by the one thread that writes it.
        (arguments, options), dtype = bound[0], op.producer.x.dtype
        shape, threads = arguments.shape, options["num_warps"] * gpu.warp_size
        has_one_reader = shape.rows.value == 1 and shape.block.value >= threads * shape.vector.value
        has_one_dtype = op.add is not None and op.add.residual.dtype == op.add.sum_dtype == dtype
        self.sums_in_place = len(bound) == 1 and has_one_reader and has_one_dtype

    def __call__(self, tensors: tuple[Tensor, ...], outputs: list[Tensor], row_count: int) -> None:
        if self._is_per_tensor:
            tensors += (tensors[0].new_zeros(1, dtype=torch.int32),)
        for launcher, rows, slices in self._launches:
            launcher((-(-row_count // rows) * slices, 1), (*tensors, *outputs), row_count)
