"""PEFT. This module does not import it."""

import dataclasses
import functools
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

import torch
from torch.nn import Module

_TUNERS = "peft.tuners.tuners_utils"

Listener = Callable[[Any, Module, bool], None]  # gets the config, the model, and whether it asked for "all-linear"


@functools.cache
def before_injection(listener: Listener) -> None:
    """From now on, PEFT calls `listener` before it puts an adapter into a model, even if it is imported later.

    PEFT takes new kinds of layers only through each adapter's config, and shows that config to no model.
    """
    if _TUNERS in sys.modules:
        _patch(sys.modules[_TUNERS], listener)
    else:
        sys.meta_path.insert(0, _PatchingFinder(listener))


def _patch(tuners: Any, listener: Listener) -> None:
    # A release without this function must still import. It then refuses our layers.
    if (expand := getattr(tuners, "_maybe_include_all_linear_layers", None)) is None:
        return

    @functools.wraps(expand)
    def expand_and_tell(peft_config: Any, model: Module) -> Any:
        targets = getattr(peft_config, "target_modules", None)
        peft_config = expand(peft_config, model)
        listener(peft_config, model, isinstance(targets, str) and targets.lower() == "all-linear")
        return peft_config

    tuners._maybe_include_all_linear_layers = expand_and_tell


class _PatchingFinder:
    def __init__(self, listener: Listener) -> None:
        self._listener = listener

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        if name != _TUNERS or (spec := PathFinder.find_spec(name, path)) is None:
            return None
        loader: Any = spec.loader
        run = loader.exec_module

        def run_and_patch(module: Any) -> None:
            run(module)
            _patch(module, self._listener)

        loader.exec_module = run_and_patch
        return spec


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
