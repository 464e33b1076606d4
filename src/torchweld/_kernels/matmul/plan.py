"""Binds a matmul op to its kernel."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from torchweld._ir.gpus import Gpu
from torchweld._ir.operands import Operand
from torchweld._ir.specs import Matmul, MatmulOp
from torchweld._kernels.common import epilogues, producers
from torchweld._kernels.common.launcher import ALIGNMENT, Count, Launcher, Pointer, identity, launch_options
from torchweld._kernels.common.operands import aligned, cdiv, constant, constants, pointer
from torchweld._kernels.matmul import tiling
from torchweld._kernels.matmul.kernel import matmul_kernel

_STEP = 128  # of the depth, unless the scales' blocks set it


class _Weights(NamedTuple):
    """Each field has an entry for each weight."""

    codes: tuple[Pointer, ...]
    widths: tuple[tl.constexpr, ...]
    scales: tuple[Pointer | None, ...] | None
    row_strides: tuple[tl.constexpr, ...] | None
    group_strides: tuple[tl.constexpr, ...] | None
    biases: tuple[Pointer | None, ...] | None


class _Shape(NamedTuple):
    tokens: tl.constexpr
    channels: tl.constexpr
    folds: tl.constexpr
    steps: tl.constexpr
    early_bytes: tl.constexpr
    step: tl.constexpr
    depth: tl.constexpr
    ragged: tl.constexpr  # a tile may reach past a weight's last channel
    scaled: tl.constexpr  # once, at the end
    blocked: tl.constexpr  # scaled at each step
    biased: tl.constexpr
    activated: tl.constexpr
    gated: tl.constexpr
    block_channels: tl.constexpr  # that share a weight scale
    scale_token_stride: tl.constexpr
    total_dtype: tl.constexpr
    dtype: tl.constexpr


def _by_channel(weight: Tensor) -> tuple[Tensor]:
    """A view of [depth, channels] in which each channel is dense, and the first on a vector boundary."""
    if weight.stride() == (1, weight.shape[0]) and weight.data_ptr() % ALIGNMENT == 0:
        return (weight,)
    return (weight.t().clone(memory_format=torch.contiguous_format),)


def _weight_pointer(weight: Operand) -> Pointer:
    if weight.strides == (1, weight.shape[0]):
        return Pointer(weight.index, _by_channel, if_dense=(), has_layout=True)
    return Pointer(weight.index, _by_channel)


def _strides(shape: Sequence[int], strides: Sequence[int], has_groups: bool) -> tuple[int, int]:
    """From row to row, and from group to group. An axis of one element broadcasts."""
    steps = [stride * (size > 1) for size, stride in zip(shape, strides, strict=True)]
    return (steps[0], steps[1]) if has_groups and len(steps) == 2 else (sum(steps), 0)


def bind_weights(spec: Matmul[Operand]) -> _Weights:
    strides = [_strides(each.shape, each.strides, spec.block is not None) for each in spec.weight_scales]
    return _Weights(
        tuple(map(_weight_pointer, spec.weights)),
        tuple(constant(weight.shape[1]) for weight in spec.weights),
        tuple(map(pointer, spec.weight_scales)) or None,
        tuple(constant(each[0]) for each in strides) or None,
        tuple(constant(each[1]) for each in strides) or None,
        tuple(map(aligned, spec.biases)) or None,
    )


def scale_strides(spec: Matmul[Operand], tensors: list[Tensor]) -> tuple[int, int]:
    """Of a call's input scales, from token to token and from group to group. It may put a copy among `tensors`."""
    if spec.scale is None:
        return 0, 0
    scale = tensors[spec.scale.index]
    if spec.block and scale.dim() == 2:
        return _strides(scale.shape, scale.stride(), True)
    if scale.numel() == 1:
        return 0, 0
    tensors[spec.scale.index] = scale.contiguous()
    return 1, 0


def shared_widths(op: MatmulOp[Operand]) -> tuple[list[int], bool]:
    """The widths that programs share out, and whether a program takes a gate's channels with those that it gates."""
    widths = [weight.shape[1] for weight in op.producer.weights]
    is_gated = op.activation is not None and len(widths) == 2
    return widths[:1] if is_gated else widths, is_gated


class MatmulKernel:
    """Fills a product for each weight, or an activation's `outputs`. An epilogue's scales are static or for groups."""

    def __init__(self, op: MatmulOp[Operand], outputs: dict[str, Operand], gpu: Gpu) -> None:
        self._op, self._outputs, self._gpu = op, outputs, gpu
        spec, (self._widths, is_gated) = op.producer, shared_widths(op)
        self._problem = tiling.Problem(
            tokens=0,
            channels=sum(self._widths),
            depth=spec.codes.shape[1],
            step=spec.block[1] if spec.block else _STEP,
            is_gated=is_gated,
            group_size=op.epilogue.group_size if op.epilogue else 0,
            is_exact=spec.codes.dtype == torch.int8 and spec.block is None,
            is_blocked=spec.block is not None,
            may_fold=not op.batch_invariant,
        )
        self._choose = functools.lru_cache(maxsize=1024)(self._choose)  # type: ignore[method-assign]
        self._launcher = functools.cache(self._launcher)  # type: ignore[method-assign]

    def __call__(self, tensors: list[Tensor], tokens: int) -> None:
        token_stride, group_stride = scale_strides(self._op.producer, tensors)
        launcher, grid = self._choose(tokens, token_stride)
        launcher(grid, tensors, tokens, group_stride)

    def _choose(self, tokens: int, token_stride: int) -> tuple[Launcher, tuple[int, int]]:
        tiles = tiling.choose(self._problem._replace(tokens=tokens), self._gpu)
        programs = cdiv(tokens, tiles.tokens) * sum(cdiv(width, tiles.channels) for width in self._widths)
        return self._launcher(tiles, token_stride), (programs, 1)

    def _launcher(self, tiles: tiling.Tiling, token_stride: int) -> Launcher:
        op, spec, problem, outputs = self._op, self._op.producer, self._problem, self._outputs
        shape = _Shape(
            **constants(tokens=tiles.tokens, channels=tiles.channels, folds=tiles.folds, steps=tiles.steps),
            **constants(early_bytes=0 if problem.depth % ALIGNMENT else tiles.early_bytes),
            **constants(step=problem.step, depth=problem.depth, ragged=any(w % tiles.channels for w in self._widths)),
            **constants(scaled=spec.scale is not None and spec.block is None, blocked=spec.block is not None),
            **constants(biased=bool(spec.biases), activated=op.activation is not None, gated=problem.is_gated),
            **constants(block_channels=spec.block[0] if spec.block else 1, scale_token_stride=token_stride),
            **constants(total_dtype=tl.int32 if problem.is_exact else tl.float32),
            **constants(dtype=op.activation and spec.product_dtype),
        )
        activation = op.activation and producers.activation_source(op.activation, problem.is_gated)
        (epilogue,) = epilogues.BINDERS[type(op.epilogue)](op.epilogue, outputs, self._gpu)
        stored = [each for name, each in outputs.items() if op.activation is None or name == "value"]
        operands = (aligned(spec.codes), pointer(spec.scale), bind_weights(spec), tuple(map(pointer, stored)) or None)
        name = "matmul" + "_act" * bool(op.activation) + "_quant" * bool(op.epilogue)
        return Launcher(
            matmul_kernel,
            (
                *operands,
                activation,
                epilogue.sink,
                Count(0),
                Count(1),
                epilogue.finish,
                shape,
                *identity(name, self._gpu),
            ),
            launch_options(self._gpu, op.dependent_launch, num_warps=tiles.warps, num_stages=tiles.stages),
        )
