"""PEFT's LoRA on quantized layers. Only a use of PEFT imports this."""

import warnings
import zlib
from collections.abc import Callable
from typing import Any

import torch
from peft import LoraConfig
from peft.tuners import lora
from peft.tuners.tuners_utils import BaseTunerLayer, check_adapters_to_merge, check_target_module_exists
from torch import Tensor
from torch.nn import Module
from transformers import PreTrainedModel

from torchweld._checkpoint import rounding
from torchweld._compat import peft as compat
from torchweld._hf.experts.layer import QuantExperts
from torchweld._hf.loading import linears
from torchweld._ops.quantized_layer import QuantizedLayer, WeightAsValues, is_tied

# Values of init_lora_weights. Any other, such as PiSSA's, is taken to rewrite the base's weight.
_INITS = (True, False, "gaussian", "eva", "nora")
_INITS_THAT_READ = ("orthogonal", "mica")
# PEFT would pass over these, since they are for other kinds of layers.
_FOREIGN_OPTIONS = ("use_qalora", "megatron_config")
_LEAST_KEPT = 0.9  # of an update, or a merge warns


class QuantLoraLinear(compat.KnowsQuantizedBase, lora.Linear):  # pickles hold this name
    """A merge rounds the sum to the base layer's format, in place. An unmerge puts the old codes back."""

    # The base's tensors from before the first merge, on the CPU, and their checksums after the last.
    _unmerged: tuple[list[Tensor], list[int]] | None = None

    get_base_layer: Callable[[], Any]  # one of rounding.Quantized

    def update_layer(self, adapter_name: str, r: int, lora_alpha: int, config: LoraConfig, **kwargs: Any) -> None:
        base = self.get_base_layer()
        _check_options(config, base, kwargs.get("target_name") or "the layer")
        self.fan_in_fan_out = linears.was_transposed(base)
        super().update_layer(adapter_name, r, lora_alpha, config, **kwargs)

    @torch.no_grad()
    def merge(self, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        """Always safe, since codes cannot hold a NaN."""
        base = self.get_base_layer()
        if not (names := [name for name in check_adapters_to_merge(self, adapter_names) if name in self.lora_A]):
            return
        if is_tied(base):
            raise RuntimeError("an adapter cannot be merged into a quantized weight that several layers share")
        before, bias = rounding.dequantized(base), base.bias
        weight = self._with_updates(before.clone(), names)
        for name in (name for name in names if self.lora_bias[name]):
            if bias is None:
                raise RuntimeError(
                    f"the adapter {name} has lora_bias=True, but its base layer has no bias to merge into"
                )
            bias = bias + self.lora_B[name].bias * self.scaling[name]
        if not all(each.isfinite().all() for each in (weight, bias) if each is not None):
            raise ValueError(f"merging {', '.join(names)} gives NaN or infinity, so an adapter is broken")
        old = self._restorable() if self.merged else [each.to("cpu", copy=True) for each in _tensors(base)]
        rounding.requantize_(base, weight)
        if bias is not base.bias:
            base.bias.copy_(bias)
        self._unmerged = None if old is None else (old, _checksums(base))
        self.merged_adapters.extend(names)
        wanted, made = weight - before, rounding.dequantized(base) - before
        if (made * wanted).sum() < _LEAST_KEPT * wanted.square().sum():
            warnings.warn(
                "merging lost over a tenth of the adapter's update, which is finer than the steps of the quantized "
                "weights; leave the adapter unmerged, or merge it before the model is quantized",
                stacklevel=1,  # one place, so that it is shown once
            )

    @torch.no_grad()
    def unmerge(self) -> None:
        if not self.merged:
            warnings.warn("no adapter is merged, so there is nothing to unmerge", stacklevel=2)
            return
        if (old := self._restorable()) is None:
            raise RuntimeError(
                f"{', '.join(self.merged_adapters)} cannot be unmerged: the layer was quantized or changed after the "
                "merge, and subtracting the adapter would not give its codes back"
            )
        for tensor, saved in zip(_tensors(self.get_base_layer()), old, strict=True):
            tensor.copy_(saved)
        self._unmerged = None
        self.merged_adapters.clear()

    def _with_updates(self, weight: Tensor, names: list[str]) -> Tensor:
        """Writes to `weight` [out features, in features]."""
        as_stored = weight.t() if self.fan_in_fan_out else weight
        for name in names:
            if name not in self.lora_variant:
                as_stored += self.get_delta_weight(name)
            elif len(names) == 1 and not self.merged:  # a variant may read the base itself
                as_stored.copy_(self.lora_variant[name].merge_safe(self, name, as_stored))
            else:
                raise RuntimeError(f"{name} is no plain LoRA, so it merges into a quantized layer only by itself")
        return weight

    def _restorable(self) -> list[Tensor] | None:
        old, checksums = self._unmerged or (None, None)
        return old if checksums == _checksums(self.get_base_layer()) else None


def _tensors(layer: Module) -> list[Tensor]:
    return [*layer.buffers(), *layer.parameters()]


def _checksums(layer: Module) -> list[int]:
    """A bias counts as fp32, since `.to()` may widen it."""
    tensors = [*layer.buffers(), *(bias.float() for bias in layer.parameters())]
    return [zlib.crc32(each.detach().cpu().flatten().view(torch.uint8).numpy().data) for each in tensors]


def _check_options(config: LoraConfig, base: Module, name: str) -> None:
    init = config.init_lora_weights
    for option in (option for option in _FOREIGN_OPTIONS if getattr(config, option)):
        raise ValueError(f"{option} is not supported on {name}, which is quantized")
    if config.kasa_config or (init.lower() if isinstance(init, str) else init) not in (*_INITS, *_INITS_THAT_READ):
        option = "kasa_config" if config.kasa_config else f"init_lora_weights={init!r}"
        raise ValueError(f"{option} rewrites the weight of {name}, which is quantized; apply it before quantize_")
    may_read = [*compat.variant_options(config), *([f"init_lora_weights={init!r}"] if init in _INITS_THAT_READ else [])]
    if may_read and not isinstance(base, WeightAsValues):
        raise ValueError(
            f"{may_read[0]} is not supported on {name}, whose weight holds codes; "
            "load the model unquantized and call quantize_ on it, or use plain LoRA"
        )


def prepare(config: Any, model: Module, wants_all_linear: bool) -> None:
    """Tells an adapter's config about the quantized layers of `model`. Other tuners than LoRA refuse them."""
    _check_experts(config, model)
    names = [name for name, layer in model.named_modules() if isinstance(layer, QuantizedLayer)]
    for option in ("modules_to_save", "target_parameters"):
        for target in getattr(config, option, None) or ():
            for name in (name for name in names if f".{target}." in f".{name}.weight."):
                raise ValueError(f"{option} has {target!r}, but {name} is quantized, so its weight cannot be trained")
    if wants_all_linear:
        head = model.get_output_embeddings() if isinstance(model, PreTrainedModel) else None
        wrapped = {part for each in model.modules() if isinstance(each, BaseTunerLayer) for part in each.modules()}
        config.target_modules |= {name for name in names if model.get_submodule(name) not in {head} | wrapped}
    if isinstance(config, LoraConfig):
        compat.register_layer(config, QuantizedLayer, QuantLoraLinear)


def _check_experts(config: Any, model: Module) -> None:
    """PEFT would pass over a weight that is a parameter no longer."""
    targets = [*(getattr(config, "modules_to_save", None) or ()), *(getattr(config, "target_parameters", None) or ())]
    for name, layer in model.named_modules():
        if not isinstance(layer, QuantExperts):
            continue
        for part in (f"{name}.{each}" for each in (*layer.weight_shapes, *layer.stacks())):
            is_target = getattr(config, "target_modules", None) and check_target_module_exists(config, part)
            if is_target or any(f".{target}." in f".{part}." for target in targets):
                raise ValueError(
                    f"the adapter is for {part}, but those experts are quantized; "
                    'name other layers in its config, or use quantize_ with ignore=["*.experts"]'
                )


def adopt(model: Module) -> None:
    """For PEFT's layers whose bases have been quantized since they were made."""
    for layer in model.modules():
        if type(layer) is lora.Linear and isinstance(layer.get_base_layer(), QuantizedLayer):
            layer.__class__ = QuantLoraLinear
