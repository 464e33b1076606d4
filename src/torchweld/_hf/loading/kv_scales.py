"""Finds each attention module's KV-cache scales, wherever the checkpoint's writer put them."""

from typing import Any

import torch
from torch.nn import Module

from torchweld._checkpoint.rounding import Quantized
from torchweld._checkpoint.scales import Scales
from torchweld._checkpoint.schemes import Recipe
from torchweld._hf.attention import kv_rounding
from torchweld._hf.loading.skeleton import Skeleton

_SPELLINGS = ("{}_scale", "{}_proj.{}_scale", "{}_proj.output_scale", "kv_scale", "qkv_proj.output_scale")


def _spellings(module: str, letter: str) -> list[str]:
    return [f"{module}.{spelling.replace('{}', letter)}" for spelling in _SPELLINGS]


def install(skeleton: Skeleton, scales: Scales, recipe: Recipe) -> None:
    """Call it once the linear layers are in place."""
    model = skeleton.model
    parents = {_parent(key): model.get_submodule(_parent(name)) for key, name in skeleton.places.items()}
    listed = _listed(skeleton, parents, recipe.kv_layers)
    scaled = {name for name in parents if scales.find(*_spellings(name, "k"), *_spellings(name, "v"))}
    if not scaled:
        attentions = [module for module in parents.values() if is_attention(module)]
        if not (recipe.omits_unit_kv_scales and attentions):
            raise ValueError("the quantization config asks for an FP8 KV cache, but there is no k_scale or v_scale")
        for module in attentions:
            is_rounded = not listed or module in listed
            kv_rounding.install(module, *(torch.ones(1, dtype=torch.float32) if is_rounded else None for _ in "kv"))
        return
    kinds = {type(parents[name]) for name in scaled} | set(map(type, listed))
    has_quantized_linears = _is_quantized(model)
    for name, module in parents.items():
        if type(module) not in kinds:
            continue
        was_skipped = name not in scaled and has_quantized_linears and not _is_quantized(module)
        if module not in listed if listed else was_skipped:  # the writer left it out
            kv_rounding.install(module, None, None)
        else:
            kv_rounding.install(module, *(scales.take_one(*_spellings(name, letter)) for letter in "kv"))


def install_unit_scales(model: Module, layers: int) -> None:
    """For each attention module that has no scales, but those past the cache's `layers`, which write nothing."""
    device = next(model.parameters()).device
    for module in [each for each in model.modules() if is_attention(each)]:
        if not hasattr(module, "kv_rounding"):
            kv_rounding.install(module, None, None)
        rounding: Any = module.kv_rounding
        if rounding.k_scale is None and (getattr(module, "layer_idx", None) or 0) < layers:
            rounding.k_scale, rounding.v_scale = (torch.ones(1, dtype=torch.float32, device=device) for _ in "kv")


def _listed(skeleton: Skeleton, parents: dict[str, Module], names: tuple[str, ...]) -> set[Module]:
    """The modules that a config names, as they are called on disk or in the live model."""
    known = dict(skeleton.model.named_modules()) | parents
    for name in names:
        if name not in known or not is_attention(known[name]):
            raise ValueError(
                f"the quantization config asks for an FP8 KV cache in {name}, which is no attention module"
            )
    return {known[name] for name in names}


def _parent(weight_name: str) -> str:
    return ".".join(weight_name.split(".")[:-2])


def is_attention(module: Module) -> bool:
    """It takes a cache, and has no part to pass it on to."""
    return [each for each in module.modules() if kv_rounding.cache_parameter(each)] == [module]


def _is_quantized(module: Module) -> bool:
    return any(isinstance(each, Quantized) for each in module.modules())
