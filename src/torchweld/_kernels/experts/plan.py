"""Binds an experts op and a sort to their kernels."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from torchweld._ir.formats import BITS, BLOCK
from torchweld._ir.gpus import Gpu
from torchweld._ir.operands import Operand, mapped
from torchweld._ir.specs import Experts, ExpertsOp, Gating, Linear, Weight
from torchweld._kernels.common import epilogues
from torchweld._kernels.common.formulas import device_function
from torchweld._kernels.common.launcher import Count, Launcher, Pointer, identity, launch_options
from torchweld._kernels.common.operands import aligned, cdiv, constant, constants, next_power_of_2, pointer
from torchweld._kernels.common.weights import Format, format_of, scales_pointer
from torchweld._kernels.experts import tiling
from torchweld._kernels.experts.kernel import few_kernel, grouped_kernel, sum_kernel
from torchweld._kernels.experts.sort import sort_kernel

_SORT_BLOCKS = (512, 4096)  # pairs that a program reads at once: for up to the first, and for more
_SUM_BLOCK = 1024


class _Stack(NamedTuple):
    codes: Pointer | None
    scales: Pointer | None
    zeros: Pointer | None
    global_scale: Pointer | None
    bias: Pointer | None
    bias_row: tl.constexpr  # its strides
    bias_step: tl.constexpr


class _Gating(NamedTuple):
    function: tl.constexpr
    has_slope: tl.constexpr
    inner_dtype: tl.constexpr
    dtype: tl.constexpr
    before: tl.constexpr
    after: tl.constexpr
    up_steps: tl.constexpr
    slope: tl.constexpr


class _Ending(NamedTuple):
    results: tuple[Pointer | None, ...]  # the products, or their activation if that is stored, or their sum
    gating: _Gating | None
    sink: tuple[Any, ...]
    factors: Pointer | None


class _Shape(NamedTuple):
    experts: tl.constexpr
    span: tl.constexpr  # a power of 2 above the experts
    width: tl.constexpr  # an expert's channels
    depth: tl.constexpr
    expert_rows: tl.constexpr  # from one expert's first to the next one's
    stacks: tl.constexpr
    activated: tl.constexpr
    choices: tl.constexpr
    sharing: tl.constexpr  # pairs that read one row of x
    dtype: tl.constexpr
    pairs: tl.constexpr  # of a tile
    tail: tl.constexpr
    channels: tl.constexpr
    folds: tl.constexpr
    step: tl.constexpr
    stages: tl.constexpr
    is_mxfp4: tl.constexpr  # of the kind that `mxfp4.py` loads
    # For 8-bit inputs.
    blocked: tl.constexpr  # scaled at each step
    one_block: tl.constexpr  # a tile's channels share their scales
    block_rows: tl.constexpr
    groups: tl.constexpr
    input_groups: tl.constexpr
    total_dtype: tl.constexpr


def _expert_rows(spec: Experts[Operand]) -> int | None:
    """For values that are runs of a larger stack's rows, as gate and up are, and so need no copy."""
    codes = spec.weights[0].codes
    (_, _, depth), (between, row, step) = codes.shape, codes.strides
    is_alike = all(each.codes.strides == codes.strides for each in spec.weights)
    is_values = spec.format is None and spec.scale is None
    return between // depth if is_values and is_alike and (row, step) == (depth, 1) and between % depth == 0 else None


def _stack(spec: Experts[Operand], weight: Weight[Operand]) -> _Stack:
    codes = aligned(weight.codes) if _expert_rows(spec) is None else pointer(weight.codes)
    scales = scales_pointer(weight.scales) if spec.format else aligned(weight.scales)
    strides = map(constant, weight.bias.strides if weight.bias else (0, 0))
    return _Stack(codes, scales, aligned(weight.zeros), aligned(weight.global_scale), pointer(weight.bias), *strides)


def _format(spec: Experts[Operand], gpu: Gpu) -> Format | None:
    """That of one expert. In fp32 a tile holds the values themselves, as it does for cuBLAS."""
    one = mapped(spec.weights[0], lambda each: dataclasses.replace(each, shape=each.shape[1:]))
    dense = Linear(spec.x, [one], spec.format, spec.group_size)
    return None if spec.scale else format_of(dense, scales_sums=spec.x.dtype != torch.float32, on_sm_90=gpu.is_measured)


def _is_mxfp4(spec: Experts[Operand], format: Format | None) -> bool:
    if format is None or (format.scale_kind, format.scaling, format.group_size) != ("e8m0", "narrow", 32):
        return False
    groups, width = format.groups.value, spec.weights[0].codes.shape[1]
    return spec.format == "fp4" and (groups % 4 == 0 or groups % 2 == width % 2 == 0)


def _gating(gating: Gating) -> _Gating:
    function = device_function(gating.function)
    copied = {name: getattr(gating, name) for name in _Gating._fields[2:]}
    return _Gating(**constants(function=function, has_slope=gating.slope is not None, **copied))


def _shares_scales(op: ExpertsOp[Operand], channels: int) -> bool:
    """Whether each tile of that many channels lies in one row of whole blocks. Many pairs then take another loop."""
    spec = op.producer
    _, width, depth = spec.weights[0].codes.shape
    is_blocked = spec.scale is not None and spec.group_size > 0 and not op.batch_invariant
    return is_blocked and spec.block_rows % channels == width % spec.block_rows == depth % spec.group_size == 0


def _suits_large_tiles(op: ExpertsOp[Operand]) -> bool:
    """Two stacks' sums take half of the registers. ptxas then spills, but for block FP8's ending and 4 bits in bf16."""
    spec, is_alone = op.producer, len(op.producer.weights) == 1
    if spec.format is None:
        return _shares_scales(op, tiling.LARGE) and (is_alone or op.epilogue is not None)
    if BITS[spec.format] == 4:
        return spec.x.dtype == torch.bfloat16
    return is_alone and spec.x.dtype != torch.float32


def problem_of(op: ExpertsOp[Operand]) -> tiling.Problem:
    spec = op.producer
    experts, width, _ = spec.weights[0].codes.shape
    input_bits = 8 * spec.x.dtype.itemsize
    return tiling.Problem(
        experts=experts,
        choices=spec.chosen.shape[1],
        width=width,
        depth=spec.x.shape[1],
        step=(spec.scale and spec.group_size) or BLOCK,
        stacks=len(spec.weights),
        bits=BITS.get(spec.format or "", input_bits),
        input_bits=input_bits,
        group_size=op.epilogue.group_size if op.epilogue else 0,
        is_summed=op.factors is not None,
        suits_large_tiles=_suits_large_tiles(op),
        has_one_step=op.batch_invariant,
    )


class ExpertsKernel:
    """One launch, which fills `outputs`. They end its tensors, and with sorted pairs the order comes before them."""

    def __init__(
        self, op: ExpertsOp[Operand], outputs: dict[str, Operand], tiles: tiling.Tiling, are_few: bool, gpu: Gpu
    ) -> None:
        spec, problem, format = op.producer, problem_of(op), _format(op.producer, gpu)
        self._tiles, self._problem, self._are_few = tiles, problem, are_few
        is_blocked, is_mxfp4 = spec.group_size > 0, _is_mxfp4(spec, format)
        shape = _Shape(
            **constants(experts=problem.experts, span=next_power_of_2(problem.experts + 1), width=problem.width),
            **constants(depth=problem.depth, expert_rows=_expert_rows(spec) or problem.width, stacks=problem.stacks),
            **constants(choices=problem.choices, dtype=spec.dtype, activated=op.activation is not None),
            **constants(sharing=1 if spec.per_pair else problem.choices, pairs=tiles.pairs, tail=tiles.tail),
            **constants(
                channels=tiles.channels, folds=tiles.folds, step=problem.step * tiles.steps, stages=tiles.stages
            ),
            **constants(is_mxfp4=is_mxfp4, blocked=is_blocked, one_block=_shares_scales(op, tiles.channels)),
            **constants(block_rows=spec.block_rows, groups=cdiv(problem.depth, spec.group_size or problem.depth)),
            **constants(input_groups=spec.scale.shape[1] if spec.scale else 0),
            **constants(total_dtype=tl.int32 if spec.x.dtype == torch.int8 and not is_blocked else tl.float32),
        )
        (epilogue,) = epilogues.BINDERS[type(op.epilogue)](op.epilogue, outputs, gpu)
        results = tuple(pointer(each) for name, each in outputs.items() if op.epilogue is None or name == "value")
        name = "experts" + "_act" * bool(op.activation) + "_quant" * bool(op.epilogue) + "_sum" * bool(op.factors)
        arguments = (
            tuple(filter(None, (aligned(spec.x), aligned(spec.scale)))),
            tuple(_stack(spec, weight) for weight in spec.weights),
            aligned(spec.chosen) if are_few else Pointer(-len(outputs) - 1),
            _Ending(results, _gating(op.activation) if op.activation else None, epilogue.sink, aligned(op.factors)),
            Count(0),
            epilogue.finish,
            # `mxfp4.py` wants its codes as NVFP4 leaves them, with no product yet.
            format._replace(is_nvfp4=constant(True)) if format and is_mxfp4 else format,
            shape,
            *identity(name, gpu),
        )
        options = launch_options(gpu, op.dependent_launch, num_warps=tiles.warps, num_stages=tiles.stages)
        self._launcher = Launcher(few_kernel if are_few else grouped_kernel, arguments, options)

    def __call__(self, tensors: Sequence[Tensor], pairs: int) -> None:
        problem, tiles = self._problem, self._tiles
        if self._are_few:
            count = pairs // problem.choices if problem.is_summed else pairs
        else:  # each expert may leave one tile partly filled
            count = min(pairs // tiles.pairs + problem.experts + 1, pairs)
        self._launcher((count * cdiv(problem.width, tiles.channels), 1), tensors, pairs)


class SumKernel:
    """Takes an op's tensors, its products and a place for their weighted sums."""

    def __init__(self, op: ExpertsOp[Operand], gpu: Gpu) -> None:
        problem = problem_of(op)
        block = min(next_power_of_2(problem.width), _SUM_BLOCK)
        arguments = Pointer(-2), aligned(op.factors), Pointer(-1), problem.choices, problem.width, block
        options = launch_options(gpu, op.dependent_launch, num_warps=4)
        self._launcher = Launcher(sum_kernel, (*arguments, *identity("experts_sum_pairs", gpu)), options)
        self._across = cdiv(problem.width, block)

    def __call__(self, tensors: Sequence[Tensor]) -> None:
        self._launcher((len(tensors[-1]) * self._across, 1), tensors)


class SortKernel:
    """Takes the choices and a place for their order."""

    def __init__(self, experts: int, dependent_launch: bool, gpu: Gpu) -> None:
        def launcher(block: int) -> Launcher:
            arguments = aligned(Operand(0)), Pointer(1), Count(0), experts, block, *identity("experts_sort", gpu)
            warps = 4 if block == _SORT_BLOCKS[0] else 16
            return Launcher(
                sort_kernel, arguments, launch_options(gpu, dependent_launch, num_warps=warps), gives_indices=True
            )

        self._launcher, self._grid = functools.cache(launcher), (experts + 1, 1)

    def __call__(self, chosen: Tensor, order: Tensor) -> None:
        pairs = chosen.numel()
        self._launcher(_SORT_BLOCKS[pairs > _SORT_BLOCKS[0]])(self._grid, (chosen, order), pairs)
