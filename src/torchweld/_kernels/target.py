"""What a GPU offers to the kernels."""

import functools
from typing import NamedTuple

import torch


class Target(NamedTuple):
    dependent_launch: bool = False  # a kernel can start up while the one before it drains
    casts_to_fp8: bool = False  # exactly: on sm_89, Triton before 3.9 rounds twice
    warp_size: int = 32

    @classmethod
    def nvidia(cls, major: int) -> "Target":
        return cls(dependent_launch=major >= 9, casts_to_fp8=major >= 9)


AMD = Target(warp_size=64)


@functools.cache
def target_of(device: torch.device) -> Target:
    return AMD if torch.version.hip else Target.nvidia(torch.cuda.get_device_capability(device)[0])
