"""transformers' experts layers, as its `ExpertsInterface` describes them. No model has code of its own here."""

import logging
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from transformers import PreTrainedModel

from torchweld._compat import hf
from torchweld._compiler.report import Remark
from torchweld._hf import architectures

GATE, UP, DOWN = "gate_proj", "up_proj", "down_proj"
_FLAGS = {"has_gate", "has_bias"}

_log = logging.getLogger("torchweld")


def projections(layer: Any) -> dict[str, tuple[str, ...]]:
    """The name of each stacked weight, with those of the projections in it."""
    return ({"gate_up_proj": (GATE, UP)} if layer.has_gate else {UP: (UP,)}) | {DOWN: (DOWN,)}


def split(layer: Any, weight: str, matrix: Tensor) -> dict[str, Tensor]:
    """One expert's part of a stacked `weight`, as a view [out features, in features] for each projection."""
    return split_rows(layer, weight, matrix.t() if layer.is_transposed else matrix)


def split_rows(layer: Any, weight: str, rows: Tensor) -> dict[str, Tensor]:
    """As `split`, for anything that has a row for each output."""
    count = len(names := projections(layer)[weight])
    parts = rows.chunk(count) if layer.is_concatenated else [rows[first::count] for first in range(count)]
    return dict(zip(names, parts, strict=True))


def biases(layer: Any) -> tuple[list[Tensor | None], Tensor | None]:
    """Views [experts, out features]: for gate and up, or up alone, and for down."""
    if not layer.has_bias:
        return [None] * (1 + layer.has_gate), None
    if not layer.has_gate:
        return [layer.up_proj_bias], layer.down_proj_bias
    both = layer.gate_up_proj_bias
    return list(both.chunk(2, 1)) if layer.is_concatenated else [both[:, ::2], both[:, 1::2]], layer.down_proj_bias


def activated(layer: Any, kind: type, has_plain_gate: bool, products: list[Tensor]) -> Tensor:
    """The activation of the experts class `kind`, on the products of gate and up, or of up alone."""
    if not layer.has_gate:
        return layer.act_fn(products[0])
    if has_plain_gate:  # with no copy
        return layer.act_fn(products[0]) * products[1]
    joined = torch.cat(products, 1) if layer.is_concatenated else torch.stack(products, 2).flatten(1)
    return hf.apply_gate(kind, layer, joined)


def is_understood(layer: Any) -> bool:
    """Whether the interface's matmuls and activation are all that it does."""
    if not hf.has_experts_interface(layer):
        return False
    weights = set(projections(layer))
    biases = {f"{name}_bias" for name in weights if layer.has_bias}
    flags = {name for name, value in vars(layer).items() if name.startswith("has_") and value}
    return {name for name, _ in layer.named_parameters(recurse=False)} == weights | biases and flags <= _FLAGS


def layers(model: PreTrainedModel, flat_too: bool = False) -> Iterator[tuple[str, Module]]:
    """Those of the text side that hold unquantized experts in one tensor, understood or not. A flat one is a matrix."""
    inside = {layer for stack in architectures.text_stacks(model) for layer in stack.modules()}
    for name, layer in model.named_modules():
        axes = {own: each.dim() for own, each in layer.named_parameters(recurse=False) if not own.endswith("bias")}
        is_stacked = any(count > 2 or (flat_too and count == 2 and own != "weight") for own, count in axes.items())
        if layer in inside and is_stacked and "expert" in f"{name} {type(layer).__name__}".lower():
            yield name, layer


def understood(model: PreTrainedModel) -> list[str]:
    """By name, so that no list keeps the weights of a replaced layer alive."""
    return [name for name, layer in layers(model) if is_understood(layer)]


def remarks(model: PreTrainedModel) -> list[Remark]:
    reason = "{} runs as transformers wrote it, and is never quantized: it is not one of the ExpertsInterface's"
    return [
        Remark("matmul", name, "", reason.format(type(layer).__name__))
        for name, layer in layers(model, flat_too=True)
        if not is_understood(layer)
    ]


def warn_of_others(model: PreTrainedModel) -> None:
    """For when the rest of a model has been quantized."""
    for reason in dict.fromkeys(remark.reason for remark in remarks(model)):
        _log.warning("%s", reason)
