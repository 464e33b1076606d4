"""Binds a linear op to its kernels."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from torchweld._ir.formats import BITS, BLOCK
from torchweld._ir.gpus import Gpu
from torchweld._ir.operands import Operand
from torchweld._ir.specs import Linear, LinearOp, Weight
from torchweld._kernels.common import producers
from torchweld._kernels.common.launcher import Count, Launcher, Pointer, identity, launch_options
from torchweld._kernels.common.operands import aligned, cdiv, constant, constants, pointer
from torchweld._kernels.common.weights import format_of, scales_pointer
from torchweld._kernels.linear import tiling
from torchweld._kernels.linear.kernel import linear_kernel, reduce_kernel, unpack_kernel

_UNPACKED_TILE = (32, 256)
_REDUCED_CHANNELS = 512


class _Weights(NamedTuple):
    """Each field has an entry for each weight."""

    codes: tuple[Pointer, ...]
    scales: tuple[Pointer, ...] | None
    zeros: tuple[Pointer, ...] | None
    global_scales: tuple[Pointer, ...] | None
    biases: tuple[Pointer, ...] | None
    widths: tuple[tl.constexpr, ...]


class _Shape(NamedTuple):
    tokens: tl.constexpr
    channels: tl.constexpr
    folds: tl.constexpr
    step: tl.constexpr
    splits: tl.constexpr
    stages: tl.constexpr
    early_bytes: tl.constexpr
    ragged: tl.constexpr  # a tile may reach past a weight's last channel
    biased: tl.constexpr
    activated: tl.constexpr
    gated: tl.constexpr


def _bind(weights: Sequence[Weight[Operand]]) -> _Weights:
    binders = {"codes": aligned, "scales": scales_pointer, "zeros": aligned, "global_scale": pointer, "bias": aligned}
    pointers = [tuple(bind(getattr(weight, name)) for weight in weights) for name, bind in binders.items()]
    widths = tuple(constant(weight.codes.shape[0]) for weight in weights)
    return _Weights(*(each if each[0] else None for each in pointers), widths)  # type: ignore[arg-type, call-arg]


class LinearKernel:
    """Fills a product for each weight, or the activation's value. They come last among its tensors."""

    def __init__(self, op: LinearOp[Operand], gpu: Gpu) -> None:
        self._op, self._gpu, spec = op, gpu, op.producer
        widths, first = [weight.codes.shape[0] for weight in spec.weights], spec.weights[0]
        is_gated = op.activation is not None and len(widths) == 2
        self._widths = widths[:1] if is_gated else widths  # that programs share out
        group_bits = sum(8 * each.dtype.itemsize for each in (first.scales, first.zeros) if each)
        self._problem = tiling.Problem(
            tokens=0,
            channels=sum(self._widths),
            depth=spec.x.shape[1],
            bits=BITS[spec.format] if spec.format else 16,
            scale_bits=group_bits / spec.group_size if spec.group_size else 0,
            is_gated=is_gated,
            is_activated=op.activation is not None,
            sums_in_order=op.batch_invariant,
        )
        self._is_fp32 = spec.x.dtype == torch.float32
        self._choose = functools.lru_cache(maxsize=1024)(self._choose)  # type: ignore[method-assign]
        self._launcher = functools.cache(self._launcher)  # type: ignore[method-assign]
        self._reducer = functools.cache(self._reducer)  # type: ignore[method-assign]

    def __call__(self, tensors: list[Tensor], tokens: int) -> None:
        launcher, grid = self._choose(tokens)
        if (splits := grid[1]) == 1:
            launcher(grid, tensors, tokens)
            return
        partials = [tensors[0].new_empty((tokens, splits, width), dtype=torch.float32) for width in self._widths]
        launcher(grid, tensors := tensors + partials, tokens)
        self._reducer(splits)((sum(cdiv(width, _REDUCED_CHANNELS) for width in self._widths), tokens), tensors)

    def _choose(self, tokens: int) -> tuple[Launcher, tuple[int, int]]:
        tiles = tiling.IN_FP32 if self._is_fp32 else tiling.choose(self._problem._replace(tokens=tokens), self._gpu)
        programs = cdiv(tokens, tiles.tokens) * sum(cdiv(width, tiles.channels) for width in self._widths)
        return self._launcher(tiles), (programs, tiles.splits)

    def _launcher(self, tiles: tiling.Tiling) -> Launcher:
        op, spec, is_gated = self._op, self._op.producer, self._problem.is_gated
        shape = _Shape(
            **constants(**tiles._asdict(), ragged=any(width % tiles.channels for width in self._widths)),
            **constants(biased=spec.weights[0].bias is not None and tiles.splits == 1),
            **constants(activated=op.activation is not None, gated=is_gated),
        )
        scales_sums = not self._is_fp32  # or else a tile holds the values themselves, as it does for cuBLAS
        arguments = (
            aligned(spec.x),
            _bind(spec.weights),
            tuple(Pointer(index) for index in range(-len(self._widths), 0)),
            op.activation and producers.activation_source(op.activation, is_gated),
            Count(0),
            format_of(spec, scales_sums, scales_sums and tiles.step == BLOCK, on_sm_90=self._gpu.is_measured),
            shape,
            *identity("linear_act" if op.activation else "linear", self._gpu),
        )
        options = launch_options(self._gpu, op.dependent_launch, num_warps=4, num_stages=tiles.stages)
        return Launcher(linear_kernel, arguments, options)

    def _reducer(self, splits: int) -> Launcher:
        """Its tensors end in the products, and then the splits' sums."""
        count = len(self._widths)
        last = tuple(Pointer(index) for index in range(-2 * count, 0))
        operands = last[count:], _bind(self._op.producer.weights), last[:count]
        arguments = (*operands, splits, _REDUCED_CHANNELS, *identity("linear_reduce", self._gpu))
        return Launcher(reduce_kernel, arguments, launch_options(self._gpu, self._op.dependent_launch, num_warps=4))


class UnpackKernel:
    """Writes some channels of one weight of `spec`, as the reference rounds them, to the last of its tensors."""

    def __init__(self, spec: Linear[Operand], weight: Weight[Operand], gpu: Gpu) -> None:
        self._across = cdiv(spec.x.shape[1], _UNPACKED_TILE[1])
        operands = _bind([dataclasses.replace(weight, bias=None)]), Pointer(-1), Count(0), Count(1)
        arguments = (*operands, format_of(spec, scales_sums=False), *_UNPACKED_TILE, *identity("unpack", gpu))
        self._launcher = Launcher(unpack_kernel, arguments, launch_options(gpu, False, num_warps=4))

    def __call__(self, tensors: list[Tensor], first: int, count: int) -> None:
        self._launcher((cdiv(count, _UNPACKED_TILE[0]) * self._across, 1), tensors, first, count)
