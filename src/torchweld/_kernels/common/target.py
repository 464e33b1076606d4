"""What a GPU offers to the kernels."""

import contextvars
import functools
from typing import NamedTuple

import torch

from torchweld._ir.gpus import Gpu

# Off inside an op whose graph has `dependent_launch` disabled.
may_launch_early = contextvars.ContextVar("torchweld_dependent_launch", default=True)


class Target(NamedTuple):
    dependent_launch: bool = False  # a kernel can start up while the one before it drains
    casts_to_fp8: bool = False  # exactly: on sm_89, Triton before 3.9 rounds twice
    warp_size: int = 32
    multiprocessors: int = 132
    large_shared_memory: bool = False  # over 200 kB for a program

    @classmethod
    def nvidia(cls, major: int) -> "Target":
        return cls(
            dependent_launch=Gpu((major, 0)).launches_early,
            casts_to_fp8=major >= 9,
            large_shared_memory=major in (9, 10),
        )


AMD = Target(warp_size=64)


@functools.cache
def target_of(device: torch.device) -> Target:
    gpu = torch.cuda.get_device_properties(device)
    return (AMD if torch.version.hip else Target.nvidia(gpu.major))._replace(multiprocessors=gpu.multi_processor_count)
