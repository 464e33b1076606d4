"""What all kernel launches share."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from torchweld._ir import shortcuts as _shortcuts
from torchweld._ir import source
from torchweld._kernels.common.target import Target, may_launch_early


class Launch(NamedTuple):
    kernel: Any
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]
    options: dict[str, Any]


def identity(name: str, target: Target) -> tuple[str, str, bool]:
    """A kernel's last arguments: its name in profiles, a digest of the sources, and whether it waits for its inputs.

    Triton's cache key does not cover device functions that come as arguments, hence the digest.
    """
    return name, source.digest("_kernels"), target.dependent_launch


def launch_options(target: Target) -> dict[str, Any]:
    starts_early = target.dependent_launch and may_launch_early.get()
    # A fused multiply-add would skip a rounding that eager code makes.
    return {"enable_fp_fusion": False} | ({"launch_pdl": True} if starts_early else {})


def run(launches: Iterable[Launch]) -> None:
    """On the current device."""
    for kernel, grid, arguments, options in launches:
        built = kernel[grid](*arguments, **options)
        if _shortcuts.is_recording():
            _shortcuts.note_launch(built[(*grid, 1, 1)[:3]], arguments)
