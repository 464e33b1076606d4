"""Fills a model's skeleton with quantized linear layers, one at a time."""

import contextlib
import contextvars
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.utils.logging import tqdm

from torchweld._checkpoint import packed, rounding, skipped_inputs
from torchweld._checkpoint.scales import Scales
from torchweld._checkpoint.schemes import AnyScheme, Recipe, Scheme, WeightOnly
from torchweld._checkpoint.shards import Shards
from torchweld._compat import hf
from torchweld._hf import architectures, selection, written_weights
from torchweld._hf.experts import stacked
from torchweld._hf.experts.layer import has_quantized_experts
from torchweld._hf.loading import experts, kv_scales, linears, skeleton
from torchweld._ir import gpus
from torchweld._ops import quantized_layer
from torchweld.nn import QuantLinear, _QuantLinear

# Picks the parts of the matrices that are to be read. It is told the scheme of an experts layer's down projections.
Narrow = Callable[[skeleton.Skeleton, Shards, Callable[[str], AnyScheme | None]], None]

_pretended_gpu: contextvars.ContextVar[gpus.Gpu | None] = contextvars.ContextVar("torchweld_gpu", default=None)


@contextlib.contextmanager
def as_if_on(gpu: gpus.Gpu | None) -> Iterator[None]:
    """Checkpoints that are read inside the block get the layers that `gpu` would run, whatever their device."""
    token = _pretended_gpu.set(gpu)
    try:
        yield
    finally:
        _pretended_gpu.reset(token)


def read(
    empty: PreTrainedModel, shards: Shards, recipe: Recipe, dtype: torch.dtype, device: torch.device, narrow: Narrow
) -> PreTrainedModel:
    """A checkpoint that holds codes and scales."""
    packed.present(shards, recipe)
    stored = experts.StoredExperts(empty, shards)
    built, scales = skeleton.build(empty, shards, dtype, device, stored), Scales(shards)
    model, gpu = built.model, _pretended_gpu.get() or gpus.installed(device)
    for key in built.unexpected:
        # AutoGPTQ gave every layer a bias.
        if not (key.endswith(".bias") and key in shards.entries and not shards.read(key).any()):
            raise ValueError(f"{key} is unused: {type(model).__name__} has no place for it")
    downs = {name.removesuffix(f".{stacked.DOWN}"): key for key, name in built.places.items() if key in stored.shapes}
    narrow(
        built, shards, lambda owner: stored.down_scheme(downs[owner], owner, recipe, gpu) if owner in downs else None
    )
    for key in built.left_out:
        scales.skip(key.rpartition(".")[0])
    experts.read(model, built.places, stored, recipe, gpu, scales, device)
    holders, written = defaultdict[object, list[str]](list), written_weights.layers(empty)
    for name, module in model.named_modules():
        for weight in module.parameters(recurse=False):
            holders[weight].append(name)
    for key, name in tqdm(built.places.items(), desc="Reading layers"):
        if not shards.entries[key].holds_codes:
            model.get_parameter(name).data = shards.read(key, device, dtype)
            continue
        owner = name.removesuffix(".weight")
        if owner == name or not linears.is_linear(linear := model.get_submodule(owner)):
            raise ValueError(f"{packed.holding(key, shards)}, but only the weights of torch.nn.Linear layers may")
        scheme = recipe.scheme_on(gpu, (key.removesuffix(".weight"), owner))
        is_int8 = shards.entries[key].dtype == torch.int8 and not isinstance(scheme, WeightOnly)
        if hf.is_kept_in_fp32(model, owner) and not is_int8:  # as T5 does
            what = f"{key} holds FP8 codes" if isinstance(scheme, Scheme) else packed.holding(key, shards)
            raise ValueError(f"{what}, but {type(model).__name__} casts that layer's input to its weight's dtype")
        if owner in written:
            raise ValueError(
                f"{packed.holding(key, shards)}, but {type(model).__name__} rewrites that weight as it runs"
            )
        if len(tied := holders[linear.weight]) > 1:
            raise ValueError(f"{packed.holding(key, shards)}, but {tied[0]} and {tied[1]} share that weight")
        model.set_submodule(owner, linears.from_codes(key, scheme, linear.bias, shards, scales, device))
    if recipe.has_kv_scales:
        kv_scales.install(built, scales, recipe)
    scales.check_all_used()
    if not (
        recipe.has_kv_scales
        or any(entry.holds_codes for entry in shards.entries.values())
        or any(map(stored.holds_codes, stored.shapes))
    ):
        raise ValueError("the checkpoint has a quantization config, but no 8-bit weights, nor packed ones")
    linears.share_input_scales(model)
    skipped_inputs.log(model)
    _hide_codes(model)
    return model


def quantize(
    empty: PreTrainedModel, shards: Shards, scheme: AnyScheme, dtype: torch.dtype, device: torch.device, narrow: Narrow
) -> PreTrainedModel:
    """An unquantized checkpoint, with the linear layers of its text side quantized as they are read."""
    names = linears_to_quantize(empty)  # raises before anything is read
    built = skeleton.build(empty, shards, dtype, device, stored := experts.StoredExperts(empty, shards))
    narrow(built, shards, lambda _: scheme)
    model, firsts = built.model, dict[str, rounding.Quantized]()
    experts.quantize(model, built.places, stored, scheme, device)
    keys = {model.get_parameter(name): key for key, name in built.places.items()}  # a tied weight has several names
    for name in tqdm(names, desc="Quantizing layers"):
        linear: Any = model.get_submodule(name)
        key = keys.get(linear.weight)
        weight, is_transposed = linear.weight.detach(), linears.is_transposed_linear(linear)
        if is_transposed:
            weight = (shards.read(key) if key else weight).t()
        own = linears.for_part(key, scheme, shards.entries[key].cut) if key and isinstance(scheme, Scheme) else scheme
        height = own.block[0] if isinstance(own, Scheme) and own.block else 1
        pieces = shards.pieces(key, height) if key and not is_transposed else [(0, weight)]
        if not isinstance(own, Scheme):
            pieces = ((start, piece.to(dtype)) for start, piece in pieces)
        linears.replace(model, name, layer := linears.from_values(pieces, weight.shape, linear.bias, own, device))
        if key and (first := firsts.setdefault(key, layer)) is not layer:
            quantized_layer.tie(first, layer)
    for unread in (each for each in model.parameters() if each in keys):
        unread.data = shards.read(keys[unread], device, dtype)
    stacked.warn_of_others(model)
    _hide_codes(model)
    return model


def linears_to_quantize(model: PreTrainedModel) -> list[str]:
    stacks = architectures.text_stacks(model)
    heads = [model.get_output_embeddings(), *(getattr(stack, "pooler", None) for stack in stacks)]
    if any(stacked.layers(model)):  # elsewhere they are quantized, and stored state dicts have them so
        heads += selection.routers(model)
    chosen = {layer for stack in stacks for layer in stack.modules()}
    chosen -= set(map(model.get_submodule, written_weights.layers(model)))
    chosen -= {layer for head in heads if isinstance(head, torch.nn.Module) for layer in head.modules()}
    chosen = {layer for layer in chosen if linears.is_linear(layer) or linears.is_transposed_linear(layer)}
    if not chosen:
        raise ValueError(f"{type(model).__name__} has no torch.nn.Linear layers to quantize")
    return [name for name, layer in model.named_modules() if layer in chosen and not hf.is_kept_in_fp32(model, name)]


def _hide_codes(model: PreTrainedModel) -> None:
    """Mamba's layers and their like read a linear layer's weight. Only in dense models is that promised to be codes."""
    tensors = (each for stack in architectures.text_stacks(model) for each in stack.parameters())
    if any(each.dim() > 2 for each in tensors) or has_quantized_experts(model):
        for layer in (each for each in model.modules() if type(each) is QuantLinear):
            layer.__class__ = _QuantLinear
