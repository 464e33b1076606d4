"""A mixture of experts with random weights, whose experts never exist in 16 bits."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import PreTrainedModel

from torchweld._checkpoint.rounding import Quantized
from torchweld._hf.experts import stacked
from torchweld._hf.experts.layer import QuantExperts
from torchweld._hf.experts.stack import Stack


def build(make: Callable[[], Any], weightless: PreTrainedModel, rounded: Callable[[Tensor], Quantized]) -> Any:
    """`make` builds the model of `weightless`. Each layer draws one expert, and the others are samples of its rows."""
    layers = {name: weightless.get_submodule(name) for name in stacked.understood(weightless)}
    stacks = {(type(layer), weight) for layer in layers.values() for weight in stacked.projections(layer)}

    def first_expert(module: Module, name: str, weight: Tensor) -> Any:
        return Parameter(weight[:1].clone()) if (type(module), name) in stacks and len(weight) > 1 else None

    with register_module_parameter_registration_hook(first_expert):
        model = make()
    for name, whole in layers.items():
        layer, sampled = model.get_submodule(name), {}
        for weight in stacked.projections(layer):
            first, shape = layer.get_parameter(weight)[0], whole.get_parameter(weight).shape
            for projection, rows in stacked.split(layer, weight, first).items():
                sampled[projection] = _sampled(rounded(rows), shape[0])
            layer.get_parameter(weight).data = first.expand(shape)
        model.set_submodule(name, QuantExperts(layer, sampled))
    return model


def _sampled(like: Quantized, count: int) -> Stack:
    stack, own = Stack(like, count), dict(like.named_buffers())
    rows = torch.randint(like.out_features, (count, like.out_features), device=next(like.buffers()).device)
    for name, buffer in stack.named_buffers():
        has_rows = buffer.dim() == 3 and buffer.shape[1] == like.out_features  # a block's scales suit any rows
        buffer.view(torch.uint8).copy_(own[name].view(torch.uint8)[rows if has_rows else None])
    return stack
