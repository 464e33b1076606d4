"""Tells the user of layers that run with 16-bit inputs, although their checkpoint quantizes those."""

import logging

import torch.distributed as dist
from torch.nn import Module

from torchweld._compiler.report import Remark

_log = logging.getLogger("torchweld")


def note(layer: Module, format: str) -> None:
    vars(layer)["_skipped_inputs"] = format


def remarks(model: Module) -> list[Remark]:
    return [Remark("matmul", name, "", _reason(format)) for name, format in _noted(model).items()]


def log(model: Module) -> None:
    """One line for a model, however many layers and ranks it has."""
    if (formats := sorted(set(_noted(model).values()))) and not (dist.is_initialized() and dist.get_rank()):
        _log.warning("%s", _reason(" and ".join(formats)))


def _noted(model: Module) -> dict[str, str]:
    return {name: format for name, layer in model.named_modules() if (format := vars(layer).get("_skipped_inputs"))}


def _reason(format: str) -> str:
    cause = "the GPU has no FP8 units" if format == "FP8" else "torchweld has no matmul for them here"
    return f"the checkpoint asks for {format} activations, but runs with 16-bit activations, since {cause}"
