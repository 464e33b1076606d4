"""The benchmark's yardstick: a kernel that moves as many bytes as a row op, and computes next to nothing."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 1024


@triton.jit
def _copy(first: tl.tensor, second: tl.tensor, outputs: tl.tuple, count: tl.tensor, BLOCK: tl.constexpr) -> None:
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = offsets < count
    mixed = tl.load(first + offsets, inside) ^ tl.load(second + offsets, inside)
    for index in tl.static_range(len(outputs)):
        tl.store(outputs[index] + offsets, mixed.to(outputs[index].dtype.element_ty), inside)


def copy(first: Tensor, second: Tensor, output_dtypes: tuple[torch.dtype, ...]) -> tuple[Tensor, ...]:
    """Reads two dense 16-bit tensors of one size, and writes a tensor of that size in each integer dtype."""
    outputs = tuple(torch.empty_like(first, dtype=dtype) for dtype in output_dtypes)
    programs = triton.cdiv(first.numel(), _BLOCK)
    _copy[(programs,)](first.view(torch.int16), second.view(torch.int16), outputs, first.numel(), _BLOCK)
    return outputs
