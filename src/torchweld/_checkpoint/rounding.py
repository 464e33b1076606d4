"""Rounds a weight to the codes of a quantized layer, and gives a layer's weight back as values."""

import torch
import torch.nn.functional as F
from torch import Tensor

from torchweld import _compat, ops
from torchweld._checkpoint import nearest
from torchweld._ops.weight_only import WeightOnlyLinear
from torchweld._reference import weights
from torchweld._reference.matmul import scale_of_each_weight
from torchweld.nn import QuantLinear

Quantized = QuantLinear | WeightOnlyLinear


def to_codes(rows: Tensor, dtype: torch.dtype, block: tuple[int, int] | None) -> tuple[Tensor, Tensor]:
    """8-bit codes, with a scale for each row or block."""
    if block is None:
        return ops.quantize(rows, ops.Quant(dtype))
    (height, width), (count, depth) = block, rows.shape
    padded = F.pad(rows, (0, -depth % width, 0, -count % height))
    blocks = padded.view(len(padded) // height, height, -1, width).transpose(1, 2)
    codes, scale = ops.quantize(blocks.flatten(2), ops.Quant(dtype))
    return codes.view(blocks.shape).transpose(1, 2).reshape(padded.shape)[:count, :depth], scale.view(blocks.shape[:2])


def dequantized(layer: Quantized) -> Tensor:
    """fp32 [out features, in features]."""
    if isinstance(layer, WeightOnlyLinear):
        return weights.dequantized(layer.unpacked())
    codes = _compat.own_buffer(layer, "weight")
    return codes.float() * scale_of_each_weight(codes.t(), layer.weight_scale, layer.block_size).t()


@torch.no_grad()
def requantize_(layer: Quantized, weight: Tensor) -> None:
    """Rounds `weight` [out features, in features] to the layer's own format, in the memory that the layer has."""
    if isinstance(layer, WeightOnlyLinear):
        layer.store_(nearest.round_like(layer.unpacked(), weight))
        return
    held = _compat.own_buffer(layer, "weight")
    rows = weight.to(weight.device if held.is_cpu else held.device)  # a GPU is faster at it, wherever the layer is
    if layer.block_size is None and layer.weight_scale.numel() == 1:
        codes, scale = ops.quantize(rows, ops.Quant(held.dtype, per_tensor=True))
    else:
        codes, scale = to_codes(rows, held.dtype, layer.block_size)
    held.copy_(codes)
    layer.weight_scale.copy_(scale.reshape(layer.weight_scale.shape))
