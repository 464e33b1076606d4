"""Binds a matmul op to its kernel."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchweld._ir.specs import Matmul, MatmulOp
from torchweld._kernels.common import epilogues, producers
from torchweld._kernels.common.launcher import Launch, identity, launch_options
from torchweld._kernels.common.operands import ALIGNMENT, aligned, constexprs
from torchweld._kernels.common.target import Target
from torchweld._kernels.matmul import tiling
from torchweld._kernels.matmul.kernel import matmul_kernel

_STEP = 128  # of the depth, unless the scales' blocks set it


class _Weights(NamedTuple):
    """Each field has an entry for each weight."""

    codes: tuple[Tensor | None, ...]
    widths: tuple[tl.constexpr, ...]
    scales: tuple[Tensor, ...] | None
    row_strides: tuple[tl.constexpr, ...] | None
    group_strides: tuple[tl.constexpr, ...] | None
    biases: tuple[Tensor, ...] | None


class _Shape(NamedTuple):
    tokens: tl.constexpr
    channels: tl.constexpr
    folds: tl.constexpr
    stages: tl.constexpr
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


class _Scale(NamedTuple):
    tensor: Tensor
    row_stride: int
    group_stride: int


def _as_matrix(scale: Tensor, has_groups: bool) -> _Scale:
    """An axis of one element broadcasts."""
    matrix = scale if has_groups and scale.dim() == 2 else scale.reshape(-1, 1)
    return _Scale(matrix, *(stride * (size > 1) for size, stride in zip(matrix.shape, matrix.stride(), strict=True)))


def _bind_weights(spec: Matmul[Tensor]) -> _Weights:
    scales = [_as_matrix(scale, spec.block is not None) for scale in spec.weight_scales]
    return _Weights(
        tuple(aligned(weight.t()) for weight in spec.weights),
        constexprs(*(weight.shape[1] for weight in spec.weights)),
        tuple(scale.tensor for scale in scales) or None,
        constexprs(*(scale.row_stride for scale in scales)) or None,
        constexprs(*(scale.group_stride for scale in scales)) or None,
        tuple(bias.contiguous() for bias in spec.biases) or None,
    )


def plan(
    op: MatmulOp[Tensor], products: Sequence[Tensor], outputs: dict[str, Tensor], target: Target
) -> Iterator[Launch]:
    """Fills `products`, or with an activation `outputs`. An epilogue's scales must be static or for groups."""
    spec, quant = op.producer, op.epilogue
    (token_count, depth), widths = spec.codes.shape, [weight.shape[1] for weight in spec.weights]
    is_activated, is_blocked = op.activation is not None, spec.block is not None
    is_gated, is_exact = is_activated and len(widths) == 2, spec.codes.dtype == torch.int8 and not is_blocked
    shared_out = widths[:1] if is_gated else widths
    block_channels, step = spec.block or (1, _STEP)
    problem = (token_count, sum(shared_out), depth, step, is_gated, quant.group_size if quant else 0, is_exact)
    tiles = tiling.choose(tiling.Problem(*problem), target)

    scale, token_stride, group_stride = (None, 0, 0) if spec.scale is None else _as_matrix(spec.scale, is_blocked)
    early_bytes = 0 if depth % ALIGNMENT else tiles.early_bytes
    sizes = (tiles.tokens, tiles.channels, tiles.folds, tiles.stages, early_bytes, step, depth)
    is_ragged, is_scaled = any(width % tiles.channels for width in widths), scale is not None and not is_blocked
    flags = (is_ragged, is_scaled, is_blocked, bool(spec.biases), is_activated, is_gated)
    dtypes = (tl.int32 if is_exact else tl.float32, spec.product_dtype if is_activated else None)
    shape = _Shape(*constexprs(*sizes, *flags, block_channels, token_stride, *dtypes))

    activation = op.activation and producers.activation_source(op.activation, is_gated)
    (epilogue,) = epilogues.BINDERS[type(quant)](quant, outputs, target)
    stored = tuple(products) or ((outputs["value"],) if "value" in outputs else None)
    operands = (aligned(spec.codes), scale, _bind_weights(spec), stored, activation, epilogue.sink)
    name = "torchweld_matmul" + "_act" * is_activated + "_quant" * bool(quant)
    yield Launch(
        matmul_kernel,
        (triton.cdiv(token_count, tiles.tokens) * sum(triton.cdiv(width, tiles.channels) for width in shared_out),),
        (*operands, token_count, group_stride, epilogue.finish, shape, *identity(name, target)),
        {"num_warps": tiles.warps, "num_stages": tiles.stages, **launch_options(target)},
    )
