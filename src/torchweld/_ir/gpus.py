"""What each kind of GPU can run. Ops choose by it, and reports tell of it."""

import contextvars
import enum
import functools
from contextlib import AbstractContextManager
from typing import NamedTuple

import torch

from torchweld._ir.context import holding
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

    @property
    def native_fp8(self) -> torch.dtype:
        """The kind of FP8 that it multiplies."""
        return FP8_FNUZ if self == NAMED["mi300x"] else FP8

    @property
    def launches_early(self) -> bool:
        """Whether a kernel can start up while the one before it drains."""
        return not self.is_amd and self.capability >= (9, 0)

    @property
    def is_measured(self) -> bool:
        """Whether the choices between our kernels and PyTorch's were timed on its kind."""
        return self == NAMED["h100"]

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
    "a100": Gpu((8, 0)),
    "a10": Gpu((8, 6)),
    "l4": Gpu((8, 9)),
    "l40s": Gpu((8, 9)),
    "rtx4090": Gpu((8, 9)),
    "h100": Gpu((9, 0)),
    "h200": Gpu((9, 0)),
    "b200": Gpu((10, 0)),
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
    return Gpu(torch.cuda.get_device_capability(device), bool(torch.version.hip))


_assumed: contextvars.ContextVar[Gpu | None] = contextvars.ContextVar("torchweld_gpu", default=None)


def assuming(gpu: Gpu | None) -> AbstractContextManager[None]:
    """Inside the block, the passes treat every device as `gpu`."""
    return holding(_assumed, gpu)


def compiled_for(device: torch.device) -> Gpu | None:
    return _assumed.get() or installed(device)
