"""Runs unquantized experts on torchweld's op, through transformers' `ExpertsInterface`. It has no derivative."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel

from torchweld._compat import hf
from torchweld._compiler.report import Remark
from torchweld._hf.experts import stacked
from torchweld._ir.specs import ACTIVATION_DTYPES
from torchweld._ops import experts, experts_sort
from torchweld._ops.experts import Routing

_NAME = "torchweld"


def _forward(layer: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    down, (biases, down_bias) = layer.down_proj, stacked.biases(layer)
    stacks = layer.gate_up_proj.chunk(2, 1) if layer.has_gate else [layer.up_proj]
    parts = [(each, None, None, None, bias) for each, bias in zip(stacks, biases, strict=True)]
    order = experts_sort.sort(top_k_index, down.shape[0])
    products = experts.multiply(hidden_states.to(down.dtype), None, Routing(top_k_index, order), parts, down.dtype)
    activated = stacked.activated(layer, type(layer), layer.has_gate and hf.has_plain_gate(layer), products)
    routing, parts = Routing(top_k_index, order, top_k_weights, True), [(down, None, None, None, down_bias)]
    return experts.multiply(activated.to(down.dtype), None, routing, parts, down.dtype)[0].to(hidden_states.dtype)


def _fits(layer: Any) -> bool:
    """The kernel reads each channel's weights as one run, and would have to copy any others for each call."""
    if not stacked.is_understood(layer) or layer.is_transposed or not layer.is_concatenated:
        return False
    weights = [layer.get_parameter(name) for name in stacked.projections(layer)]
    return all(each.dtype == layer.down_proj.dtype in ACTIVATION_DTYPES and each.is_contiguous() for each in weights)


def _layers(model: PreTrainedModel) -> dict[str, Any]:
    return {name: each for name, each in model.named_modules() if hf.has_experts_interface(each)}


def switch(model: PreTrainedModel) -> Callable[[], contextlib.AbstractContextManager[None]]:
    """Makes blocks in which the model's experts run so. Layers share their config, so all must fit, or none runs so."""
    layers = _layers(model).values()
    hf.register_experts(_NAME, _forward)
    configs = {id(each.config): each.config for each in layers} if all(map(_fits, layers)) else {}
    return functools.partial(hf.experts_named, list(configs.values()), _NAME)


def remarks(model: PreTrainedModel) -> list[Remark]:
    reason = "unquantized experts run as transformers wrote them, since some here are transposed or interleaved"
    layers = _layers(model).items()
    return [
        Remark("matmul", name, "", reason) for name, each in layers if stacked.is_understood(each) and not _fits(each)
    ]
