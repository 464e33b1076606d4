"""Binds a LoRA op to its kernels."""

from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from torchweld._ir.gpus import Gpu
from torchweld._ir.operands import Operand
from torchweld._ir.specs import LoraOp
from torchweld._kernels.common.launcher import Count, Launcher, Pointer, identity, launch_options
from torchweld._kernels.common.operands import aligned, cdiv, constant, next_power_of_2, pointer
from torchweld._kernels.lora.kernel import expand_kernel, shrink_kernel

_MOST_INPUTS = 4096  # of a step in shrinking
_TOKENS, _CHANNELS = 16, 128  # of a tile in expanding


class _Adapters(NamedTuple):
    """Each field has an entry for each adapter."""

    bases: tuple[Pointer | None, ...]
    ups: tuple[Pointer | None, ...]
    scales: tuple[Pointer | None, ...]
    sums: tuple[Pointer, ...]
    widths: tuple[tl.constexpr, ...]


class LoraKernels:
    """The shrunk input comes last among a launch's tensors, and in expanding the sums come before it."""

    def __init__(self, op: LoraOp[Operand], gpu: Gpu) -> None:
        adapters = op.producer.adapters
        (rank, depth), widths = adapters[0].down.shape, [each.up.shape[0] for each in adapters]
        self._rows, self._tiles = len(adapters) * rank, sum(cdiv(width, _CHANNELS) for width in widths)
        operands = aligned(op.producer.x), tuple(aligned(each.down) for each in adapters), Pointer(-1), Count(0)
        self._shrink = Launcher(
            shrink_kernel,
            (*operands, rank, depth, min(next_power_of_2(depth), _MOST_INPUTS), *identity("lora_shrink", gpu)),
            launch_options(gpu, op.dependent_launch, num_warps=8),
        )
        bound = _Adapters(
            tuple(aligned(each.base) for each in adapters),
            tuple(aligned(each.up) for each in adapters),
            tuple(pointer(each.scale) for each in adapters),
            tuple(map(Pointer, range(-len(adapters) - 1, -1))),
            tuple(map(constant, widths)),
        )
        sizes = rank, 16 if rank <= 16 else 32, _TOKENS, _CHANNELS
        self._expand = Launcher(
            expand_kernel,
            (Pointer(-1), bound, Count(0), *sizes, *identity("lora_expand", gpu)),
            launch_options(gpu, op.dependent_launch, num_warps=4, num_stages=2),
        )

    def shrink(self, tensors: list[Tensor], tokens: int) -> None:
        self._shrink((self._rows, tokens), tensors, tokens)

    def expand(self, tensors: list[Tensor], tokens: int) -> None:
        self._expand((self._tiles * cdiv(tokens, _TOKENS), 1), tensors, tokens)
