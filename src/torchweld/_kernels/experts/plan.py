"""Binds an experts op to its kernel."""

import dataclasses
import functools
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from torchweld._ir.formats import BITS, BLOCK
from torchweld._ir.gpus import Gpu
from torchweld._ir.operands import Operand, mapped
from torchweld._ir.specs import Experts, ExpertsOp, Linear
from torchweld._kernels.common.launcher import Count, Launcher, Pointer, identity, launch_options
from torchweld._kernels.common.operands import aligned, cdiv, constants, next_power_of_2
from torchweld._kernels.common.weights import Format, format_of, scales_pointer
from torchweld._kernels.experts import tiling
from torchweld._kernels.experts.kernel import experts_kernel


class _Weights(NamedTuple):
    """Each field has an entry for each weight."""

    codes: tuple[Pointer, ...]
    scales: tuple[Pointer, ...]
    zeros: tuple[Pointer, ...] | None
    global_scales: tuple[Pointer, ...] | None


class _Shape(NamedTuple):
    experts: tl.constexpr
    width: tl.constexpr  # an expert's channels
    depth: tl.constexpr
    choices: tl.constexpr
    span: tl.constexpr  # a power of 2 that covers the pairs, or if they are sorted the experts
    pairs: tl.constexpr  # of a tile
    channels: tl.constexpr
    step: tl.constexpr
    stages: tl.constexpr
    # For 8-bit inputs.
    blocked: tl.constexpr  # scaled at each step
    block_rows: tl.constexpr
    groups: tl.constexpr
    input_groups: tl.constexpr
    total_dtype: tl.constexpr


def _bind(spec: Experts[Operand]) -> _Weights:
    scales = scales_pointer if spec.format else aligned
    binders = {"codes": aligned, "scales": scales, "zeros": aligned, "global_scale": aligned}
    pointers = [tuple(bind(getattr(weight, name)) for weight in spec.weights) for name, bind in binders.items()]
    return _Weights(*(each if each[0] else None for each in pointers))  # type: ignore[arg-type]


def _format(spec: Experts[Operand]) -> Format | None:
    """That of one expert. In fp32 a tile holds the values themselves, as it does for cuBLAS."""
    one = mapped(spec.weights[0], lambda each: dataclasses.replace(each, shape=each.shape[1:]))
    dense = Linear(spec.x, [one], spec.format, spec.group_size)
    return format_of(dense, scales_sums=spec.x.dtype != torch.float32) if spec.format else None


class ExpertsKernel:
    """Fills a product for each weight."""

    def __init__(self, op: ExpertsOp[Operand], gpu: Gpu) -> None:
        self._op, self._gpu, spec = op, gpu, op.producer
        self._experts, self._width, _ = spec.weights[0].codes.shape
        self._step = BLOCK if spec.format else spec.group_size or BLOCK
        self._step_bytes = self._step * BITS[spec.format or "int8"] // 8, self._step * spec.x.dtype.itemsize
        self._choose = functools.lru_cache(maxsize=1024)(self._choose)  # type: ignore[method-assign]
        self._launcher = functools.cache(self._launcher)  # type: ignore[method-assign]

    def __call__(self, tensors: tuple[Tensor, ...], products: list[Tensor]) -> None:
        chosen = tensors[self._op.producer.chosen.index]
        launcher, grid, is_sorted = self._choose(pairs := chosen.numel())
        launcher(grid, [*tensors, *(self._sorted(chosen) if is_sorted else ()), *products], pairs)

    def _sorted(self, chosen: Tensor) -> tuple[Tensor, Tensor]:
        """The pairs by expert, and the bounds of each expert's. Choices that name none come last."""
        ids = chosen.flatten()
        ids, order = ids.masked_fill((ids < 0) | (ids > self._experts), self._experts).int().sort(stable=True)
        every = torch.arange(self._experts + 2, dtype=torch.int32, device=ids.device)
        return order, torch.searchsorted(ids, every, out_int32=True)

    def _choose(self, pairs: int) -> tuple[Launcher, tuple[int, int], bool]:
        tiles = tiling.choose(pairs, self._experts, self._step_bytes, self._gpu)
        # Each expert may leave one tile partly filled.
        most_tiles = min(pairs // tiles.pairs + self._experts + 1, pairs) if tiles.is_sorted else pairs
        span = next_power_of_2(self._experts + 1 if tiles.is_sorted else max(pairs, tiling.MOST_UNSORTED // 4))
        programs = most_tiles * len(self._op.producer.weights) * cdiv(self._width, tiling.CHANNELS)
        return self._launcher(tiles, span), (programs, 1), tiles.is_sorted

    def _launcher(self, tiles: tiling.Tiling, span: int) -> Launcher:
        spec, count = self._op.producer, len(self._op.producer.weights)
        depth, is_blocked = spec.x.shape[1], spec.group_size > 0
        shape = _Shape(
            **constants(experts=self._experts, width=self._width, depth=depth, choices=spec.chosen.shape[1], span=span),
            **constants(pairs=tiles.pairs, channels=tiling.CHANNELS, step=self._step, stages=tiles.stages),
            **constants(blocked=is_blocked, block_rows=spec.block_rows, groups=cdiv(depth, spec.group_size or depth)),
            **constants(input_groups=spec.scale.shape[1] if spec.scale else 0),
            **constants(total_dtype=tl.int32 if spec.x.dtype == torch.int8 and not is_blocked else tl.float32),
        )
        arguments = (
            aligned(spec.x),
            aligned(spec.scale),
            (Pointer(-count - 2), Pointer(-count - 1)) if tiles.is_sorted else (aligned(spec.chosen),),
            _bind(spec),
            tuple(Pointer(index) for index in range(-count, 0)),
            Count(0),
            _format(spec),
            shape,
            *identity("experts", self._gpu),
        )
        options = launch_options(self._gpu, self._op.dependent_launch, num_warps=4, num_stages=tiles.stages)
        return Launcher(experts_kernel, arguments, options)
