"""The values of a weight's codes."""

import torch
from torch import Tensor

from torchweld._ir.formats import BITS, FP4_VALUES, Unpacked


def dequantized(weight: Unpacked) -> Tensor:
    """fp32 [N, K]."""
    kind, codes, depth = weight.format.codes, weight.codes, weight.codes.shape[1]
    in_order = torch.arange(depth, device=codes.device) // (weight.format.group_size or depth)
    groups = in_order if weight.g_idx is None else weight.g_idx.long()
    if kind == "fp4":
        table = torch.tensor([*FP4_VALUES, *(-value for value in FP4_VALUES)], device=codes.device)
        values = table[codes.long()]
    elif kind == "fp8":
        values = codes.float()
    else:
        values = codes.float() - (1 << BITS[kind] - 1 if weight.zeros is None else weight.zeros.float()[:, groups])
    scales = weight.scales.float() if weight.global_scale is None else weight.scales.float() * weight.global_scale
    return values * scales[:, groups]
