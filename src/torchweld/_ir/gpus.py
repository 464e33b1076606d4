"""What each kind of GPU can run. Ops and kernels choose by it, and reports tell of it."""

import enum
import functools
from typing import NamedTuple

import torch

from torchweld._ir.specs import FP8, FP8_FNUZ, Quantize


class Needs(enum.IntEnum):
    """What a fused op asks of a GPU. Each includes those before it."""

    KERNELS = 0
    FP8 = 1
    TIMINGS = 2  # PyTorch has a kernel too, and ours runs only where it was measured to be ahead

    @classmethod
    def of(cls, epilogue: object) -> "Needs":
        return cls.FP8 if isinstance(epilogue, Quantize) and epilogue.code_dtype.is_floating_point else cls.KERNELS


class Gpu(NamedTuple):
    capability: tuple[int, int]
    is_amd: bool = False
    multiprocessors: int = 132
    shared_bytes: int = 64 << 10  # the most for one program
    casts_to_fp8: bool = False  # exactly: on sm_89, Triton before 3.9 rounds twice

    @classmethod
    def nvidia(cls, major: int, minor: int) -> "Gpu":
        shared_kb = 227 if major in (9, 10) else 163 if (major, minor) in ((8, 0), (8, 7)) else 99
        return cls((major, minor), shared_bytes=shared_kb << 10, casts_to_fp8=major >= 9)

    @property
    def warp_size(self) -> int:
        return 64 if self.is_amd else 32

    @property
    def large_shared_memory(self) -> bool:
        return self.shared_bytes > 200_000

    @property
    def native_fp8(self) -> torch.dtype:
        """The kind of FP8 that it multiplies."""
        return FP8_FNUZ if self.is_amd and self.capability == (9, 4) else FP8

    @property
    def dependent_launch(self) -> bool:
        """Whether a kernel can start up while the one before it drains."""
        return not self.is_amd and self.capability >= (9, 0)

    @property
    def is_measured(self) -> bool:
        """Whether the choices between our kernels and PyTorch's were timed on its kind."""
        return not self.is_amd and self.capability == (9, 0)

    def lack(self, needs: Needs) -> str | None:
        """Why no kernel of ours runs, if so."""
        if self.is_amd and self.capability[0] != 9:  # AMD's numbers are no ranking
            return "of AMD's GPUs, the kernels are for the Instinct series"
        if needs >= Needs.FP8 and self.capability < ((9, 4) if self.is_amd else (8, 9)):
            return "it has no FP8"
        if self.capability < (8, 0):
            return "it is older than sm_80"
        if needs >= Needs.TIMINGS and not self.is_measured:
            return "torchweld's FP8 matmul has been timed on sm_90 only"
        return None


NAMED = {
    "a100": Gpu.nvidia(8, 0),
    "a10": Gpu.nvidia(8, 6),
    "l4": Gpu.nvidia(8, 9),
    "l40s": Gpu.nvidia(8, 9),
    "rtx4090": Gpu.nvidia(8, 9),
    "h100": Gpu.nvidia(9, 0),
    "h200": Gpu.nvidia(9, 0),
    "b200": Gpu.nvidia(10, 0),
    "mi300x": Gpu((9, 4), is_amd=True),
}


def named(name: str) -> Gpu:
    if (gpu := NAMED.get(name.lower())) is None:
        raise ValueError(f"the GPU {name!r} is not known; choose from {', '.join(NAMED)}")
    return gpu


@functools.cache
def installed(device: torch.device) -> Gpu | None:
    if device.type != "cuda" or not torch.cuda.is_available():
        return None
    found = torch.cuda.get_device_properties(device)
    gpu = Gpu((found.major, found.minor), is_amd=True) if torch.version.hip else Gpu.nvidia(found.major, found.minor)
    return gpu._replace(multiprocessors=found.multi_processor_count)


def native_fp8(device: torch.device) -> torch.dtype:
    gpu = installed(device)
    return FP8 if gpu is None else gpu.native_fp8
