"""Binds sampling to its kernels."""

import torch
from torch import Tensor

from torchweld._ir.gpus import Gpu
from torchweld._kernels.common.launcher import Count, Launcher, Pointer, identity, launch_options
from torchweld._kernels.common.operands import cdiv, next_power_of_2
from torchweld._kernels.sampling.kernel import BLOCK, maxima_kernel, sample_kernel

_SAMPLING_THREADS = 1024  # a row has one program, which hides the latency of its many passes with warps


class SamplingKernel:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._launchers: dict[tuple[torch.dtype, int, bool], tuple[Launcher, Launcher]] = {}

    def _bind(self, blocks: int, is_greedy: bool) -> tuple[Launcher, Launcher]:
        gpu, sizes = self._gpu, (Count(0), Count(1), blocks)
        maxima = (Pointer(0), Pointer(1), *sizes, *identity("logit_maxima", gpu))
        sample = (*map(Pointer, range(4)), None if is_greedy else Pointer(4), *sizes, *identity("sample", gpu))
        warps = 8 if is_greedy else _SAMPLING_THREADS // gpu.warp_size
        return (
            Launcher(maxima_kernel, maxima, launch_options(gpu, True, num_warps=8)),
            Launcher(sample_kernel, sample, launch_options(gpu, True, num_warps=warps)),
        )

    def __call__(self, logits: Tensor, settings: Tensor | None, chosen: Tensor | None = None) -> Tensor:
        """As the reference's `sample`. Also writes the tokens to the start of `chosen`, with 0 for NO_TOKEN."""
        rows, width = logits.shape
        blocks = cdiv(width, BLOCK.value)
        padded = max(next_power_of_2(blocks), 32)
        if (launchers := self._launchers.get(key := (logits.dtype, padded, settings is None))) is None:
            launchers = self._launchers[key] = self._bind(*key[1:])
        maxima = logits.new_empty((rows, padded), dtype=torch.float32)
        tokens = logits.new_empty(rows, dtype=torch.int64)
        tensors = [logits, maxima, tokens, torch.empty_like(tokens) if chosen is None else chosen]
        if settings is not None:
            tensors.append(settings)
        launchers[0]((rows, blocks), tensors, logits.stride(0), width)
        launchers[1]((rows, 1), tensors, logits.stride(0), width)
        return tokens
