"""`quantize_`: quantizes the linear layers of a module that is in memory."""

import sys
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn.utils import parametrize
from transformers import PreTrainedModel

from torchweld._checkpoint.rounding import Quantized
from torchweld._checkpoint.schemes import ON_LOAD, AnyScheme
from torchweld._compat import modules
from torchweld._hf import selection
from torchweld._hf.experts import layer as quant_layer
from torchweld._hf.experts import stacked
from torchweld._hf.loading import linears
from torchweld._ir.specs import ACTIVATION_DTYPES
from torchweld._ops import fixed_buffers, quantized_layer
from torchweld.nn import QuantLinear, _QuantLinear

_Module = TypeVar("_Module", bound=Module)


def quantize_(module: _Module, quant: str, *, ignore: Iterable[str] = ()) -> _Module:
    """Quantizes the linear layers and experts in `module` as `load(quant=)` does, in place, and returns it.

    Output heads, poolers, routers, adapters and layers tied to an embedding stay as they are. So does all that is in a
    module whose name matches one of the fnmatch patterns in `ignore`. If it raises, nothing has changed.
    """
    if not isinstance(module, Module):
        raise TypeError(f"quantize_ takes a torch.nn.Module, but got a {type(module).__name__}")
    if not isinstance(quant, str) or quant not in ON_LOAD:
        raise ValueError(f"quant={quant!r} is not supported; choose from {', '.join(ON_LOAD)}")
    if selection.is_candidate(module):
        raise ValueError(f"a {type(module).__name__} cannot be replaced in place; wrap it in a torch.nn.Sequential")
    chosen = selection.layers(module, ignore)
    experts = {layer: chosen.pop(layer) for layer in list(chosen) if stacked.is_understood(layer)}
    names = {layer: name for layer, name in chosen.items() if _is_plain(name, layer)}
    layers: dict[Module, Any] = {each: quantized_experts(name, each, ON_LOAD[quant]) for each, name in experts.items()}
    for tied in _by_weight(module, names):
        layers |= _quantized(names[tied[0]], tied, ON_LOAD[quant])
    if not layers:
        raise ValueError(
            f"{type(module).__name__} has no linear layers to quantize, "
            "apart from any that are quantized already, ignored, or left alone as heads are"
        )
    _swap(module, layers)
    if (model := next((each for each in module.modules() if isinstance(each, PreTrainedModel)), None)) is not None:
        stacked.warn_of_others(model)
    return module


def _is_plain(name: str, layer: Any) -> bool:
    """False for a subclass that does more than multiply. Raises if a replacement would lose something."""
    _check_weight(name, layer, "weight")
    has_more = bool(dict(layer.named_parameters()).keys() - {"weight", "bias"} or [*layer.buffers(), *layer.children()])
    if has_more and type(layer) is not torch.nn.Linear:
        return False
    if has_more or modules.has_state_dict_hooks(layer):
        _refuse(name, "has state or state-dict hooks of its own")
    return layer.weight.numel() > 0 and (linears.is_linear(layer) or linears.is_transposed_linear(layer))


def _check_weight(name: str, layer: Any, own_name: str) -> None:
    weight = dict(layer.named_parameters()).get(own_name)
    if parametrize.is_parametrized(layer) or weight is None:
        _refuse(name, "has a parametrized or pruned weight")
    if type(weight) is not Parameter:
        _refuse(name, f"has a weight of type {type(weight).__name__}")
    if weight.is_meta:
        _refuse(name, "has its weight on the meta device, or offloaded")
    if weight.dtype not in ACTIVATION_DTYPES:
        _refuse(name, f"has a weight of dtype {weight.dtype}")
    if "forward" in vars(layer) and layer.forward != type(layer).forward.__get__(layer):
        _refuse(name, "has had its forward replaced, as by a device_map")


def _refuse(name: str, problem: str) -> NoReturn:
    raise ValueError(f"{name} {problem}, so it cannot be quantized; undo that, or name it in ignore")


def _by_weight(root: Module, chosen: dict[Module, str]) -> list[list[Module]]:
    """The chosen layers of each weight, but none whose weight anything else holds or reads in another shape."""
    holders: dict[tuple[torch.device, int], list[tuple[Module, str, Tensor]]] = defaultdict(list)
    for owner in root.modules():
        for name, tensor in (*owner.named_parameters(recurse=False), *owner.named_buffers(recurse=False)):
            if type(tensor) in (Tensor, Parameter) and tensor.layout == torch.strided and tensor.numel():
                holders[tensor.device, tensor.data_ptr()].append((owner, name, tensor))
    return [
        [owner for owner, _, _ in each]
        for each in holders.values()
        if all(owner in chosen and name == "weight" for owner, name, _ in each)
        and len({(linears.is_transposed_linear(owner), tensor.shape, tensor.stride()) for owner, _, tensor in each})
        == 1
    ]


@torch.inference_mode(False)  # or else no later step could train through the codes, or write to them
@torch.no_grad()
def _quantized(name: str, tied: list[Any], scheme: AnyScheme) -> dict[Module, Quantized]:
    weight = tied[0].weight.detach()
    if not weight.isfinite().all():
        raise ValueError(f"{name}.weight holds NaN or infinity, so it cannot be quantized")
    rows = weight.t() if linears.is_transposed_linear(tied[0]) else weight
    layers: dict[Module, Quantized] = {}
    for linear in tied:
        try:
            layer = layers[linear] = linears.from_values([(0, rows)], rows.shape, linear.bias, scheme, rows.device)
        except ValueError as error:
            raise ValueError(f"{name} cannot be quantized: {error}") from error
        if type(layer) is QuantLinear:
            layer.__class__ = _QuantLinear
        if linear is not tied[0]:
            quantized_layer.tie(layers[tied[0]], layer)
        quantized_layer.note_dtype(layer, weight.dtype)
        modules.share_call_hooks(linear, layer)
        layer.bias, layer.training = linear.bias, linear.training  # the same bias, which may be tied or in training
    return layers


@torch.inference_mode(False)
@torch.no_grad()
def quantized_experts(name: str, source: Module, scheme: AnyScheme) -> Module:
    if modules.has_state_dict_hooks(source):
        _refuse(name, "has state-dict hooks of its own")
    stacks: dict[str, Any] = {}
    for weight in stacked.projections(source):
        _check_weight(name, source, weight)
        if not torch.stack((values := source.get_parameter(weight).detach()).aminmax()).isfinite().all():
            raise ValueError(f"{name}.{weight} holds NaN or infinity, so it cannot be quantized")
        stacks |= quant_layer.quantized(source, weight, values, scheme, values.device)
    return quant_layer.QuantExperts(source, stacks)


def _swap(root: Module, layers: dict[Module, Quantized]) -> None:
    places = [(name, each) for name, each in root.named_modules(remove_duplicate=False) if each in layers]
    holders = [each for each in root.modules() if isinstance(each, PreTrainedModel) and layers.keys() & each.modules()]
    with modules.restored_on_error(root):
        for name, linear in places:
            linears.replace(root, name, layers[linear])
        if "peft" in sys.modules:
            from torchweld._hf import lora

            lora.adopt(root)
        for each in {root, *holders}:
            fixed_buffers.check_first(each)
