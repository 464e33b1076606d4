"""Binds a matmul op to the persistent kernel."""

import functools
import math
from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from torchweld._ir.gpus import Gpu
from torchweld._ir.operands import Operand
from torchweld._ir.specs import MatmulOp
from torchweld._kernels.common import producers
from torchweld._kernels.common.launcher import Count, Descriptor, Launcher, Pointer, identity, launch_options
from torchweld._kernels.common.operands import aligned, cdiv, constants, next_power_of_2, pointer
from torchweld._kernels.matmul import tiling
from torchweld._kernels.matmul.persistent import FEW_REGISTERS, ROWS, STEP, persistent_kernel
from torchweld._kernels.matmul.plan import bind_weights, scale_strides, shared_widths

_LONGEST_RUN = 4


class _Shape(NamedTuple):
    tokens: tl.constexpr
    columns: tl.constexpr  # of a tile
    channels: tl.constexpr  # of one weight among those: half, if it gates the other
    stored: tl.constexpr  # of those at once
    stages: tl.constexpr
    run: tl.constexpr  # of steps, whose tokens' scales are copied at once
    runs: tl.constexpr  # in shared memory
    band: tl.constexpr
    warpgroups: tl.constexpr
    registers: tl.constexpr
    channel_tiles: tl.constexpr  # of all products
    products: tl.constexpr
    depth: tl.constexpr
    blocked: tl.constexpr
    biased: tl.constexpr
    gated: tl.constexpr
    scale_token_stride: tl.constexpr
    dtype: tl.constexpr


class PersistentKernel:
    """Fills a product for each weight, or a gated activation's value. It takes no epilogue."""

    def __init__(self, op: MatmulOp[Operand], outputs: dict[str, Operand], gpu: Gpu) -> None:
        self._op, self._outputs, self._gpu = op, outputs, gpu
        self._widths, self._is_gated = shared_widths(op)
        self._choose = functools.lru_cache(maxsize=1024)(self._choose)  # type: ignore[method-assign]
        self._launcher = functools.cache(self._launcher)  # type: ignore[method-assign]

    def __call__(self, tensors: list[Tensor], tokens: int) -> None:
        token_stride, group_stride = scale_strides(self._op.producer, tensors)
        for launcher, grid, begin, end in self._choose(tokens, token_stride):
            launcher(grid, tensors, group_stride, begin, end)

    def _channel_tiles(self, columns: int) -> int:
        return sum(cdiv(width, columns // (1 + self._is_gated)) for width in self._widths)

    def _choose(self, tokens: int, token_stride: int) -> list[tuple[Launcher, tuple[int, int], int, int]]:
        launches, begin, depth = [], 0, self._op.producer.codes.shape[1]
        for tiles, count in tiling.choose_persistent(tokens, depth, self._channel_tiles, self._gpu):
            programs = min(cdiv(count, tiles.tokens) * self._channel_tiles(tiles.columns), self._gpu.multiprocessors)
            launches.append((self._launcher(tiles, token_stride), (programs, 1), begin, begin := begin + count))
        return launches

    def _launcher(self, tiles: tiling.PersistentTiling, token_stride: int) -> Launcher:
        op, spec, tokens, step = self._op, self._op.producer, Count(2), STEP.value
        depth, channels, weights = spec.codes.shape[1], tiles.columns // (1 + self._is_gated), bind_weights(spec)
        stored = min(channels, ROWS.value) if spec.block else channels  # the ring's scales take some of the room
        run = math.gcd(cdiv(depth, step), _LONGEST_RUN) if spec.block else 1
        runs = next_power_of_2(cdiv(tiles.stages - 1, run) + 1) if spec.block else 1  # so none in use is overwritten
        shape = _Shape(
            **constants(run=run, runs=runs),
            **constants(**tiles._asdict(), channels=channels, channel_tiles=self._channel_tiles(tiles.columns)),
            **constants(products=len(self._widths), depth=depth, blocked=spec.block is not None),
            **constants(biased=bool(spec.biases), gated=self._is_gated),
            **constants(scale_token_stride=token_stride, stored=stored, dtype=spec.product_dtype),
        )
        codes = aligned(spec.codes)
        assert codes is not None
        read = [
            Descriptor(each, (width.value, depth), (channels, step))
            for each, width in zip(weights.codes, weights.widths, strict=True)
        ]
        written = [
            Descriptor(Pointer(each.index), (tokens, width), (ROWS.value, stored))
            for each, width in zip(self._outputs.values(), self._widths, strict=True)
        ]
        arguments = (
            Descriptor(codes, (tokens, depth), (tiles.tokens // tiles.warpgroups, step)),
            *(each for own in (read, written) for each in own + [None] * (tiling.MOST_PERSISTENT_WEIGHTS - len(own))),
            pointer(spec.scale),
            weights._replace(codes=None),  # type: ignore[arg-type]
            op.activation and producers.activation_source(op.activation, self._is_gated),
            *(Count(0), Count(1), tokens, shape),
            *identity("matmul" + "_act" * bool(op.activation) + "_persistent", self._gpu),
        )
        registers = (tiles.warpgroups * tiles.registers + FEW_REGISTERS.value) // (tiles.warpgroups + 1)
        options = launch_options(self._gpu, op.dependent_launch, num_warps=4, maxnreg=registers + -registers % 8)
        return Launcher(persistent_kernel, arguments, options)
