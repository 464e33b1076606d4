"""Binds a row op to the row kernel and launches it."""

import functools
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from torchweld._kernels import epilogues, producers
from torchweld._kernels.rows import row_kernel
from torchweld._kernels.target import Target, target_of
from torchweld._specs import RowOp

_WIDEST_IN_REGISTERS = 16384
_SWEEP_BLOCK = 8192
_COLUMNS_PER_WARP = 512
_MOST_WARPS = 16


class Tiling(NamedTuple):
    block: int
    warps: int


@functools.cache
def tiling(width: int) -> Tiling:
    """Chosen by width alone: the order of summation must not depend on the number of rows."""
    block = triton.next_power_of_2(width) if width <= _WIDEST_IN_REGISTERS else _SWEEP_BLOCK
    return Tiling(block, min(max(block // _COLUMNS_PER_WARP, 1), _MOST_WARPS))


def kernel_arguments(name: str, op: RowOp[Tensor], outputs: dict[str, Tensor], target: Target) -> dict[str, Any]:
    producer = producers.BINDERS[type(op.producer)](op.producer, outputs)
    epilogue = epilogues.BINDERS[type(op.epilogue)](op.epilogue, outputs, target)
    width = op.producer.x.shape[-1]
    block, warps = tiling(width)
    return {
        "source": producer.source,
        "sink": epilogue.sink,
        "value_ptr": outputs.get("value"),
        "NAME": f"torchweld_{name}",
        "PRODUCE": producer.produce,
        "SUMMARIZE": producer.summarize,
        "FINISH": epilogue.finish,
        "NEEDS_AMAX": epilogue.needs_amax,
        "WIDTH": width,
        "BLOCK": block,
        "DEPENDENT_LAUNCH": target.dependent_launch,
        "launch_pdl": target.dependent_launch,
        "num_warps": warps,
    }


def launch(name: str, op: RowOp[Tensor], outputs: dict[str, Tensor], target: Target) -> None:
    """Fills `outputs`, which are dense. Profiles show the kernel as torchweld_`name`."""
    x = op.producer.x
    if rows := x.numel() // x.shape[-1]:
        row_kernel[(rows,)](**kernel_arguments(name, op, outputs, target))


def launch_on_gpu(name: str, op: RowOp[Tensor], outputs: dict[str, Tensor]) -> None:
    device = op.producer.x.device
    with torch.cuda.device(device):  # Triton launches on the current device, not the tensors'
        launch(name, op, outputs, target_of(device))
