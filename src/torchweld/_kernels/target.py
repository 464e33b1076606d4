"""What a GPU offers to the kernels."""

import functools
from typing import NamedTuple

import torch


class Target(NamedTuple):
    dependent_launch: bool = False  # a kernel can start up while the one before it drains
    casts_fp8_through_fp16: bool = False  # Triton before 3.9 rounds twice on sm_89

    @classmethod
    def of_capability(cls, capability: tuple[int, int]) -> "Target":
        return cls(dependent_launch=capability >= (9, 0), casts_fp8_through_fp16=capability == (8, 9))


@functools.cache
def target_of(device: torch.device) -> Target:
    return Target.of_capability(torch.cuda.get_device_capability(device))
