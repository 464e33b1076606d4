"""FP8 products through PyTorch's `_scaled_mm`, for many tokens where our persistent kernel is not ahead."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchweld import _compat
from torchweld._ir.gpus import Gpu
from torchweld._ir.operands import Operand
from torchweld._ir.specs import CODE_RANGES, Matmul
from torchweld._ops.family import Plan
from torchweld._ops.products import PYTORCHS_BLOCK, PYTORCHS_BLOCK_DEPTHS, layers

_TILE = 16  # the tensor cores' kernels need K, N and addresses to be multiples of this


def plan(spec: Matmul[Operand], gpu: Gpu) -> Plan | None:
    """None where PyTorch has no kernel that is right and as fast as ours."""
    takes_all_scales = gpu.is_measured and _compat.CUBLAS_SCALES_ROWS
    if spec.scale is None or not spec.codes.dtype.is_floating_point:
        return None
    if spec.block is not None:
        fits = spec.codes.shape[1] % PYTORCHS_BLOCK_DEPTHS == 0 and all(w.shape[1] % 128 == 0 for w in spec.weights)
        is_plain = tuple(spec.block) == PYTORCHS_BLOCK and not spec.biases
        return functools.partial(_in_blocks, spec) if fits and is_plain and takes_all_scales else None
    # With scales for rows, its other kernels give only bf16. Asked for fp16, they write bf16's bits with no error.
    takes_rows = takes_all_scales or {spec.product_dtype, *(each.dtype for each in spec.biases)} == {torch.bfloat16}
    general = functools.partial(_in_rows, spec, layers(spec), takes_rows)
    is_plain = takes_rows and not spec.biases and all(map(_is_ready, spec.weights, spec.weight_scales))
    return _as_they_are(spec, general) if is_plain else general


def _is_ready(weight: Operand, scale: Operand) -> bool:
    """Whether PyTorch takes a weight in this layout, and its scales as a view of one row."""
    depth, channels = weight.shape
    steps = [(size, step) for size, step in zip(scale.shape, scale.strides, strict=False) if size != 1]
    return weight.strides == (1, depth) and not (depth % _TILE or channels % _TILE) and steps == [(channels, 1)]


def _as_they_are(spec: Matmul[Operand], general: Plan) -> Plan:
    """For weights that are ready. Calls whose tensors need a copy, or that have one scale, go to `general`."""
    assert spec.scale is not None
    first, second, dtype, is_fast = spec.codes.index, spec.scale.index, spec.product_dtype, spec.fast_accumulation
    each_layer = [(weight.index, scale.index, scale.shape == (1, weight.shape[1])) for weight, scale, _ in layers(spec)]

    def run(*tensors: Tensor) -> list[Tensor]:
        codes, scale, products = tensors[first], tensors[second], []
        is_dense = codes.is_contiguous() and scale.is_contiguous() and scale.shape == (codes.shape[0], 1)
        if not is_dense or (codes.data_ptr() | scale.data_ptr()) % _TILE:
            return general(*tensors)
        for weight_index, scale_index, is_row in each_layer:
            weight, right_scale = tensors[weight_index], tensors[scale_index]
            if (weight.data_ptr() | right_scale.data_ptr()) % _TILE:
                return general(*tensors)
            right_scale = right_scale if is_row else right_scale.view(1, -1)
            products.append(_compat.scaled_mm(codes, weight, scale, right_scale, None, None, dtype, is_fast))
        return products

    return run


def _dense(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """`tensor`, dense, aligned, and extended with zeros to `shape`."""
    if tensor.shape != shape:
        padding = [side for have, want in zip(tensor.shape, shape, strict=True) for side in (want - have, 0)]
        paddable = tensor.view(torch.uint8) if tensor.dtype in CODE_RANGES else tensor
        return F.pad(paddable, padding[::-1]).contiguous().view(tensor.dtype)
    if tensor.is_contiguous() and tensor.data_ptr() % _TILE == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _by_column(matrix: Tensor, rows: int, columns: int) -> Tensor:
    """As `_dense`, but column by column."""
    if matrix.shape == (rows, columns) and matrix.stride() == (1, rows) and matrix.data_ptr() % _TILE == 0:
        return matrix
    return _dense(matrix.t(), (columns, rows)).t()


def _vector(scale: Tensor, count: int, shape: tuple[int, int]) -> Tensor:
    """`count` scales, or one for all of them, in `shape`."""
    if scale.shape == shape:
        return _dense(scale, shape)
    return _dense(scale.reshape(-1).expand(count), (shape[0] * shape[1],)).view(shape)


def _in_rows(
    spec: Matmul[Operand], each_layer: list[tuple[Any, ...]], takes_rows: bool, *tensors: Tensor
) -> list[Tensor]:
    """No products, if the scales are for rows and PyTorch does not take those."""
    assert spec.scale is not None
    codes, scale, dtype, products = tensors[spec.codes.index], tensors[spec.scale.index], spec.product_dtype, []
    rows, depth = codes.shape
    codes, has_one_scale = _dense(codes, (rows, k := depth + -depth % _TILE)), scale.numel() == 1
    for weight, weight_scale, bias in each_layer:
        right_scale, n = tensors[weight_scale.index], (channels := weight.shape[1]) + -weight.shape[1] % _TILE
        if has_one_scale and right_scale.numel() == 1:
            scales = _vector(scale, 1, (1, 1)), _vector(right_scale, 1, (1, 1))
        elif takes_rows:  # PyTorch takes both scales per tensor or both per row, not one of each
            scales = _vector(scale, rows, (rows, 1)), _vector(right_scale, channels, (1, n))
        else:
            return []
        operands = (codes, _by_column(tensors[weight.index], k, n), *scales)
        if bias is None or bias.dtype == dtype != torch.float32:
            added = None if bias is None else _dense(tensors[bias.index], (n,))
            product = _compat.scaled_mm(*operands, added, None, dtype, spec.fast_accumulation)
            products.append(
                product if n == channels else product[:, :channels].clone(memory_format=torch.contiguous_format)
            )
        else:  # the matmul's own epilogue adds only a 16-bit bias of the output's dtype
            product = _compat.scaled_mm(*operands, None, None, torch.float32, spec.fast_accumulation)
            products.append((product[:, :channels] + tensors[bias.index]).to(dtype))
    return products


def _in_blocks(spec: Matmul[Operand], *tensors: Tensor) -> list[Tensor]:
    """It wants the scales column by column, and their columns on 16 bytes."""
    assert spec.scale is not None
    codes, scale, products = tensors[spec.codes.index], tensors[spec.scale.index], []
    tokens, depth = codes.shape
    rows, groups = tokens + -tokens % 4, depth // PYTORCHS_BLOCK[1]
    scale = scale if scale.dim() == 2 else scale.reshape(-1, 1)
    codes, scale = _dense(codes, (rows, depth)), _by_column(scale.expand(tokens, groups), rows, groups)
    for weight, weight_scale in zip(spec.weights, spec.weight_scales, strict=True):
        right, right_scale = (
            _by_column(tensors[weight.index], *weight.shape),
            _dense(tensors[weight_scale.index], weight_scale.shape),
        )
        product = _compat.scaled_mm(codes, right, scale, right_scale.t(), out_dtype=spec.product_dtype)
        products.append(product if rows == tokens else product[:tokens])
    return products
