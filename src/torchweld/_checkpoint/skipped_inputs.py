"""Tells the user of layers that run with 16-bit inputs, although their checkpoint quantizes those."""

import logging
from collections import Counter

import torch.distributed as dist
from torch.nn import Module

from torchweld._compiler.report import Remark

_log = logging.getLogger("torchweld")


def note(layer: Module, format: str) -> None:
    vars(layer)["_skipped_inputs"] = format


def noted(layer: Module) -> str | None:
    return vars(layer).get("_skipped_inputs")


def remarks(model: Module) -> list[Remark]:
    """One for each format, however many layers have it."""
    counts = Counter(format for layer in model.modules() if (format := noted(layer)))
    return [Remark("matmul", "", "", _reason(format, count)) for format, count in sorted(counts.items())]


def log(model: Module) -> None:
    if not (dist.is_initialized() and dist.get_rank()):
        for remark in remarks(model):
            _log.warning("%s", remark.reason)


def _reason(format: str, layers: int) -> str:
    cause = "the GPU has no FP8 units" if format == "FP8" else "torchweld has no FP4 matmul"
    return (
        f"the checkpoint asks for {format} activations in {layers} layer{'s' * (layers > 1)}, "
        f"but runs with 16-bit activations, since {cause}"
    )
