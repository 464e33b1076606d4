"""A model's `forward`, compiled: layer by layer for a decoder that the engine can run, and else as a whole."""

import functools
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, PreTrainedModel

from torchweld._compat import generation, hf
from torchweld._compat.compiler import maybe_mark_dynamic
from torchweld._compiler.backend import isolation
from torchweld._engine.runner import choose_backend
from torchweld._hf import architectures, decoder
from torchweld._hf.attention import interface, probe
from torchweld._hf.cache import WholeLayerCache
from torchweld._hf.compiled_layers import CompiledLayers
from torchweld._hf.live import twin
from torchweld._hf.live.twin import Twin, Unsupported

_LAYERED_INPUTS = {"input_ids", "inputs_embeds", "attention_mask", "position_ids", "labels", "logits_to_keep"}
_LAYERED_INPUTS |= {"use_cache", "return_dict", "num_items_in_batch", "shift_labels"}
_MOST_GRAPHS = 64


def check(model: PreTrainedModel, inputs: dict[str, Any]) -> None:
    for name in twin.EXTRA_OUTPUTS:
        if inputs.get(name, getattr(model.config, name, None)):
            raise Unsupported(f"{name} is set")
    if any(isinstance(each, Cache) or name in generation.CACHE_NAMES for name, each in inputs.items()):
        raise Unsupported("it is given a cache")
    if torch.is_grad_enabled():
        tensors = (*model.parameters(), *(each for each in inputs.values() if isinstance(each, Tensor)))
        if any(each.requires_grad for each in tensors):
            raise Unsupported("it needs gradients; call it under torch.no_grad() if it does not")


class LayeredForward:
    """One graph serves all layers and all lengths."""

    def __init__(self, model: PreTrainedModel) -> None:
        """Raises for a model that is no plain decoder."""
        architectures.check_causal_lm(model)
        if model.config.get_text_config() is not model.config:  # it may keep state for its next call
            raise ValueError("it has more than a text decoder")
        self.twin = Twin(model)
        if probe.support_of(self.twin.model).windows:
            hf.set_attention(self.twin.model, interface.WITH_MASKS)
        with torch.inference_mode(False), torch.autocast(model.device.type, enabled=False):
            parts = decoder.inspect_decoder(self.twin.model)
        self._samples, self.layers = parts.cache_samples, CompiledLayers(parts, _backend(model))

    def is_outdated(self) -> bool:
        return self.twin.is_outdated()

    def __call__(self, inputs: dict[str, Any]) -> Any:
        twin.check_inputs(inputs, _LAYERED_INPUTS)
        first, mask = inputs.get("input_ids", inputs.get("inputs_embeds")), inputs.get("attention_mask")
        if not isinstance(first, Tensor) or first.dim() < 2 or not first.numel():
            raise Unsupported("its input is not a batch of tokens")
        if mask is not None and getattr(mask, "shape", None) != first.shape[:2]:
            raise Unsupported("its attention_mask does not have one value for each token")
        self.twin.follow()
        model, config, (rows, count) = self.twin.model, self.twin.source.config, first.shape[:2]
        use_cache = bool(inputs.get("use_cache", getattr(config, "use_cache", False)))
        # Outside inference mode, as all calls are, they share one graph.
        with torch.inference_mode(False), torch.no_grad():
            own = {name: each.clone() if isinstance(each, Tensor) else each for name, each in inputs.items()}
            cache = self._empty_cache(rows, count) if use_cache else None
            own |= {"use_cache": use_cache, "return_dict": True, hf.cache_keyword(model): cache}
            with self.layers.in_use(cache, functools.partial(_varying_axes, rows, count)):
                output = model(**own)
        if cache is not None:
            filled = DynamicCache(config=config)
            for index, layer in enumerate(cache.layers):
                filled.update(layer.keys, layer.values, index)
                layer.keys = layer.values = None
            output[next(name for name in generation.CACHE_NAMES if name in output)] = filled
        return output if inputs.get("return_dict", config.return_dict) else output.to_tuple()

    def _empty_cache(self, rows: int, count: int) -> Cache:
        layers = [WholeLayerCache(None) for _ in self._samples]
        for layer, pair in zip(layers, self._samples, strict=True):
            layer.keys, layer.values = (each.new_empty(rows, each.shape[1], count, each.shape[3]) for each in pair)
        return Cache(layers=layers)


def _varying_axes(rows: int, count: int, tensor: Tensor) -> list[int]:
    """By their places, since a width may happen to equal a count. Dynamo finds any others by compiling once more."""
    sizes: tuple[int | None, ...]
    if tensor.dim() == 4:  # a mask, or keys or values
        sizes = (rows, None, count, count if tensor.dtype == torch.bool or tensor.shape[1] == 1 else None)
    else:
        sizes = (count,) if tensor.dim() == 1 else (rows, count)
    return [axis for axis, (size, wanted) in enumerate(zip(tensor.shape, sizes, strict=False)) if size == wanted]


def _forward(model: PreTrainedModel, inputs: dict[str, Any]) -> Any:
    return type(model).forward(model, **inputs)


class WholeForward:
    """For encoders and all other models. It compiles the model itself, which Dynamo's guards keep track of."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._model, self._device = model, model.device
        self._compiled = torch.compile(isolation.fresh_copy(_forward), backend=_backend(model))

    def is_outdated(self) -> bool:
        return self._device != self._model.device

    def __call__(self, inputs: dict[str, Any]) -> Any:
        own = {name: each.detach() if isinstance(each, Tensor) else each for name, each in inputs.items()}
        for tensor in (each for each in own.values() if isinstance(each, Tensor)):
            for axis in range(2 if tensor.dim() == 2 else min(tensor.dim(), 1)):
                maybe_mark_dynamic(tensor, axis)
        with torch.no_grad(), isolation.allowing_graphs(_MOST_GRAPHS):
            return self._compiled(self._model, own)


def for_model(model: PreTrainedModel) -> LayeredForward | WholeForward:
    try:
        return LayeredForward(model)
    except torch.OutOfMemoryError:
        raise
    except Exception:  # a trial forward may fail in any way
        return WholeForward(model)


def _backend(model: PreTrainedModel) -> Any:
    return choose_backend("torchweld", (), model.device)
