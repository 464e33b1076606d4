"""PEFT's adapters, as a twin runs them. Nothing here imports PEFT: if a model has adapters, it is loaded."""

import sys
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from torchweld._ops import lora
from torchweld._reference.lora import update


class Lora(Module):
    """Does what PEFT's layer does. Its graph knows no adapter's name or scale, so one serves all of a rank."""

    def __init__(self, base_layer: Module) -> None:
        super().__init__()
        self.base_layer = base_layer
        self.terms: list[tuple[Tensor, Tensor, Tensor | None, Tensor]] = []

    def __getattr__(self, name: str) -> Any:
        if name in ("weight", "bias", "in_features", "out_features"):
            return getattr(self.base_layer, name)
        return super().__getattr__(name)

    def select(self, layer: Any) -> None:
        """Takes on the adapters that PEFT's `layer` has active."""
        self.terms = []
        for name in _applied(layer):
            down, up = layer.lora_A[name], layer.lora_B[name]
            scale = torch.full((), layer.scaling[name], dtype=torch.float32, device=up.weight.device)
            bias = None if up.bias is None else up.bias.detach()
            self.terms.append((down.weight.detach(), up.weight.detach(), bias, scale))

    def forward(self, x: Tensor) -> Tensor:
        total = self.base_layer(x)
        dtype = total.dtype
        for down, up, bias, scale in self.terms:
            if len(self.terms) == 1 and bias is None:
                return lora.updated(x, total, down, up, scale)
            total = total + update(x := x.to(down.dtype), down, up, bias, scale)
        return total.to(dtype)


def _applied(layer: Any) -> list[str]:
    return [] if layer.merged or layer.disable_adapters else [n for n in layer.active_adapters if n in layer.lora_A]


def _is_instance(module: object, package: str, kind: str) -> bool:
    return package in sys.modules and isinstance(module, getattr(sys.modules[package], kind))


def unwrapped(model: Any) -> Any:
    """The transformers model inside PEFT's wrapper."""
    return model.get_base_model() if is_wrapper(model) else model


def is_wrapper(model: object) -> bool:
    return _is_instance(model, "peft", "PeftModel")


def is_plain_lora(layer: Any) -> bool:
    if not _is_instance(layer, "peft.tuners.lora", "Linear") or layer.lora_variant:
        return False
    return type(layer).forward is sys.modules["peft.tuners.lora"].Linear.forward


def is_adapted(layer: Module) -> bool:
    return hasattr(type(layer), "disable_adapters") and type(layer).__module__.startswith(("peft.", "torchweld."))


def selection(layer: Any) -> Hashable:
    """Changes when other adapters apply to `layer`, or at another scale."""
    scales = tuple(getattr(layer, "scaling", {}).items())
    return tuple(layer.active_adapters), layer.disable_adapters, tuple(getattr(layer, "merged_adapters", ())), scales


def problem_with(model: Any) -> str | None:
    """Why the adapters of `model`, or of PEFT's wrapper, need more than its layers' forward."""
    for name, config in getattr(model, "peft_config", {}).items():
        if config.peft_type != "LORA":
            return f"its adapter {name!r} is of type {config.peft_type.value}, not LoRA"
        if getattr(config, "alora_invocation_tokens", None):
            return f"its adapter {name!r} has alora_invocation_tokens"
    return None
