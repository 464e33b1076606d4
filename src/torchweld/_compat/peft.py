"""PEFT. This module does not import it."""

import dataclasses
import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import Module

from torchweld._compat.imports import when_imported

_TUNERS, _EXPAND = "peft.tuners.tuners_utils", "_maybe_include_all_linear_layers"

Listener = Callable[[Any, Module, bool], None]  # gets the config, the model, and whether it asked for "all-linear"


@functools.cache
def before_injection(listener: Listener) -> None:
    """From now on, PEFT calls `listener` before it puts an adapter into a model, even if it is imported later.

    PEFT takes new kinds of layers only through each adapter's config, and shows that config to no model.
    """
    when_imported(_TUNERS, lambda tuners: _patch(tuners, listener))


def _patch(tuners: Any, listener: Listener) -> None:
    # A release without this function must still import. It then refuses our layers.
    if (expand := getattr(tuners, _EXPAND, None)) is None:
        return

    @functools.wraps(expand)
    def expand_and_tell(peft_config: Any, model: Module) -> Any:
        targets = getattr(peft_config, "target_modules", None)
        peft_config = expand(peft_config, model)
        listener(peft_config, model, isinstance(targets, str) and targets.lower() == "all-linear")
        return peft_config

    # Others of PEFT's modules import the function by name, and may have done so already.
    for name, module in list(sys.modules.items()):
        if name.startswith("peft.") and getattr(module, _EXPAND, None) is expand:
            setattr(module, _EXPAND, expand_and_tell)


def register_layer(config: Any, base: type[Module], layer: type[Module]) -> None:
    config._register_custom_module({base: layer})


def variant_options(config: Any) -> list[str]:
    """The options set in a LoRA config that change what a layer computes, as `use_dora` does."""
    options = [field.name for field in dataclasses.fields(config) if field.metadata.get("is_lora_variant")]
    return [option for option in options if getattr(config, option)]


class KnowsQuantizedBase:
    """For a layer of PEFT's, which would warn of its base's type, and give adapters the dtype of its codes."""

    def _get_in_out_features(self, module: Any) -> tuple[int, int]:
        return module.in_features, module.out_features

    def _get_base_layer_device_and_dtype(self, base_layer: Any) -> tuple[torch.device, torch.dtype]:
        return next(base_layer.buffers()).device, base_layer._dtype
