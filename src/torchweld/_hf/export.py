"""The config and tensors under which a live model with quantized layers is stored.

Every reader builds a model from the config and fills it. So one is built here too, with no weights, and whatever would
not land in it as it is in the live model is refused.
"""

import collections
import copy
import logging
import re
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.modeling_utils import remove_tied_weights_from_state_dict

from torchweld._checkpoint import writer
from torchweld._checkpoint.rounding import Quantized
from torchweld._compat import hf
from torchweld._hf.attention.kv_rounding import KVRounding
from torchweld._hf.experts import export as export_experts
from torchweld._hf.loading import kv_scales, linears

State = dict[str, Tensor]

_FUSED = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), ("w1", "w3"), ("query", "key", "value"))  # by vLLM
_KEY_PROJECTIONS = ("k_proj", "qkv_proj")  # compressed-tensors knows an attention module by them

_log = logging.getLogger("torchweld")


def prepare(model: PreTrainedModel, given: State | None, original_names: bool) -> State:
    """Describes the quantization in `model.config`, and gives the tensors. `given` stands in for the state dict."""
    if getattr(model, "hf_quantizer", None) is not None:
        raise ValueError("the model cannot be saved: transformers has quantized it too, and a config holds one method")
    layers = {name: each for name, each in model.named_modules(remove_duplicate=False) if isinstance(each, Quantized)}
    state = dict(model.state_dict() if given is None else given)
    if weightless := next((key for key, each in state.items() if isinstance(each, Tensor) and each.is_meta), None):
        raise ValueError(f"the model cannot be saved: {weightless} is on the meta device, so it has no values")
    rebuilt = _rebuilt(model, layers)
    layers |= export_experts.separate(model, rebuilt, state)
    _check_fits(rebuilt, layers, state)
    entries = collections.defaultdict[str, State](dict)
    for key in [key for key in state if key.rpartition(".")[0] in layers]:
        entries[key.rpartition(".")[0]][key.rpartition(".")[2]] = state.pop(key)
    stored = {name: _stored(name, layer, entries[name], given is not None) for name, layer in layers.items()}
    _check_fused(stored)
    has_kv_scales = _move_kv_scales(model, state)
    for name, each in stored.items():
        state |= {f"{name}.{key}": tensor for key, tensor in each.tensors.items()}
    state = remove_tied_weights_from_state_dict(_without_aliases(state, rebuilt), model)
    on_disk = _names_on_disk(model, rebuilt)
    if original_names and _takes_names_on_disk(rebuilt, stored, on_disk):
        state = _renamed(model, state, stored)
    if stored or has_kv_scales:
        vars(model.config)["quantization_config"] = _config(rebuilt, stored, on_disk, has_kv_scales)
    if name := next((name for name, each in stored.items() if each.caveat), None):
        _log.warning("torchweld will read %s, but transformers will raise an error: %s", name, stored[name].caveat)
    return state


def _refusal(name: str, reason: object) -> ValueError:
    return ValueError(f"{name} cannot be saved: {reason}")


def _rebuilt(model: PreTrainedModel, layers: Iterable[str]) -> PreTrainedModel:
    """The model that a reader builds. A quantized head is tied no longer, so the config may have to say that."""
    for _ in range(2):
        with torch.device("meta"):
            rebuilt = hf.from_config(type(model), type(model.config).from_dict(model.config.to_dict()))
        parameters = dict(rebuilt.named_parameters(remove_duplicate=False))
        uses = collections.Counter(map(id, parameters.values()))
        if not (tied := [name for name in layers if uses[id(parameters.get(f"{name}.weight"))] > 1]):
            return rebuilt
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    raise _refusal(tied[0], f"it is quantized, but {type(model).__name__} always ties its weight to another")


def _check_fits(rebuilt: PreTrainedModel, layers: dict[str, Quantized], state: State) -> None:
    places, kind = dict(rebuilt.named_modules(remove_duplicate=False)), type(rebuilt).__name__
    shapes = {key: each.shape for key, each in state.items() if isinstance(each, Tensor)}
    strays = sorted(shapes.keys() - rebuilt.state_dict().keys())
    for name, layer in layers.items():
        if name not in places:
            raise _refusal(name, f"{kind} has no such layer; if it belongs to an adapter, merge that first")
        if not linears.is_linear(places[name]):
            raise _refusal(name, f"compressed-tensors holds only torch.nn.Linear, not {type(places[name]).__name__}")
        if (layer.bias is None) != (places[name].bias is None):
            raise _refusal(name, f"it has {'no' if layer.bias is None else 'a'} bias, but the config says otherwise")
        shapes[f"{name}.weight"] = torch.Size([layer.out_features, layer.in_features])
    for key, needed in rebuilt.named_parameters(remove_duplicate=False):
        owner = key.rpartition(".")[0]
        if key not in shapes and (inner := next((each for each in strays if each.startswith(f"{owner}.")), None)):
            raise _refusal(owner, f"{kind} has no place for {inner}; if it belongs to an adapter, merge that first")
        if shapes.get(key, needed.shape) != needed.shape:
            reason = f"it has shape {list(shapes[key])}, but the config needs {list(needed.shape)}"
            raise _refusal(key, f"{reason}. One rank's part of a split model is no model")


def _stored(name: str, layer: Quantized, own: State, is_given: bool) -> writer.Stored:
    """`own` are the layer's entries in the state dict."""
    if is_given and own:
        try:
            clones = {id(each): each.clone() for each in layer.buffers()}  # or an expert would copy its whole stack
            (layer := copy.deepcopy(layer, clones)).load_state_dict(own)
        except RuntimeError as error:
            raise _refusal(name, error) from None
    try:
        stored = writer.stored(layer)
    except ValueError as error:
        raise _refusal(name, error) from None
    if is_given:  # so that the copies do not add up on the GPU
        return stored._replace(tensors={key: each.cpu() for key, each in stored.tensors.items() if own})
    return stored


def _check_fused(stored: dict[str, writer.Stored]) -> None:
    firsts: dict[tuple[str, tuple[str, ...]], tuple[str, Any]] = {}
    for name, each in stored.items():
        parent, _, own_name = name.rpartition(".")
        traits = each.scheme, float(each.tensors.get("weight_global_scale", 1))
        for fused in (names for names in _FUSED if own_name in names):
            first, first_traits = firsts.setdefault((parent, fused), (name, traits))
            if traits != first_traits:
                raise _refusal(name, f"its scheme or global scale differs from {first}'s, and vLLM reads both by one")


def _move_kv_scales(model: PreTrainedModel, state: State) -> bool:
    """From the modules that round, to the attention modules themselves. Returns whether there are any."""
    if not any(isinstance(each, KVRounding) and each.k_scale is not None for each in model.modules()):
        return False
    for name, module in model.named_modules(remove_duplicate=False):
        if not kv_scales.is_attention(module):
            continue
        if getattr(getattr(module, "kv_rounding", None), "k_scale", None) is None:
            raise _refusal(name, "it has no KV-cache scales, and compressed-tensors has them in all layers or none")
        if not any(hasattr(module, projection) for projection in _KEY_PROJECTIONS):
            raise _refusal(name, f"compressed-tensors has KV-cache scales only beside {' or '.join(_KEY_PROJECTIONS)}")
        for key in ("k_scale", "v_scale"):
            if (scale := state.pop(f"{name}.kv_rounding.{key}", None)) is not None:
                state[f"{name}.{key}"] = scale.reshape(1)
    return True


def _without_aliases(state: State, rebuilt: PreTrainedModel) -> State:
    """Tensors that share memory get their own, unless a reader will tie them again."""
    parameters = dict(rebuilt.named_parameters(remove_duplicate=False))
    owners: dict[tuple[torch.device, int], object] = {}
    for key, tensor in state.items():
        if isinstance(tensor, Tensor):
            owner = parameters.get(key, key)
            if owners.setdefault((tensor.device, tensor.untyped_storage().data_ptr()), owner) is not owner:
                state[key] = tensor.to("cpu", copy=True)
    return state


def _names_on_disk(model: PreTrainedModel, rebuilt: PreTrainedModel) -> dict[str, str]:
    """What transformers calls each tensor in a file. Those that it joins, splits or permutes are absent."""
    state = rebuilt.state_dict()
    names = {id(tensor): key for key, tensor in state.items()}
    return {names[id(each)]: key for key, each in revert_weight_conversion(model, state).items() if id(each) in names}


def _takes_names_on_disk(rebuilt: PreTrainedModel, stored: dict[str, writer.Stored], on_disk: dict[str, str]) -> bool:
    """Not if codes would be rearranged. And transformers takes experts that it must join for packed, except in FP8."""
    has_joined_experts = any("experts" in key and key not in on_disk for key in rebuilt.state_dict())
    is_fp8 = all(each.scheme["format"] == "float-quantized" for each in stored.values())
    return all(f"{name}.weight" in on_disk for name in stored) and (is_fp8 or not has_joined_experts)


def _renamed(model: PreTrainedModel, state: State, stored: dict[str, writer.Stored]) -> State:
    """transformers does not cast a tensor that it renames, so layers with scales of another dtype keep their names."""
    uncast = {torch.float64, torch.float32, torch.bfloat16, torch.float16} - {model.dtype}
    stays = {name for name, each in stored.items() if any(tensor.dtype in uncast for tensor in each.tensors.values())}
    kept = {key: each for key, each in state.items() if key.rpartition(".")[0] in stays}
    return revert_weight_conversion(model, {key: each for key, each in state.items() if key not in kept}) | kept


def _config(
    rebuilt: PreTrainedModel, stored: dict[str, writer.Stored], on_disk: dict[str, str], has_kv_scales: bool
) -> writer.Json:
    """A reader may know a layer by its live name, by that on disk, or by that in the model with or without a head."""
    prefix, is_base = f"{rebuilt.base_model_prefix}.", rebuilt.base_model is rebuilt

    def on_file(name: str) -> str:
        return on_disk.get(f"{name}.weight", name).removesuffix(".weight")

    def spellings(names: Iterable[str]) -> set[str]:
        others = {name: prefix + name if is_base else name.removeprefix(prefix) for name in names}
        return {*others, *others.values(), *map(on_file, others)}

    def targets(names: list[str]) -> set[str]:
        """Patterns, since transformers warns of each name that it does not find. vLLM renames only plain names."""
        renamed = {each for name in names if on_file(name) != name for each in (name, on_file(name))}
        return renamed | _patterns(prefix, names if is_base else [name.removeprefix(prefix) for name in names])

    places = dict(rebuilt.named_modules(remove_duplicate=False))
    plain = [name for name, module in places.items() if name not in stored and _multiplies(module)]
    by_scheme = collections.defaultdict(list)
    for name, each in stored.items():
        by_scheme[repr(each.scheme)].append(name)
    # In vLLM, "Linear" beats the names of the layers that it fuses, and covers experts, but no head.
    is_uniform = (
        len(by_scheme) == 1
        and all(isinstance(places[name], torch.nn.Linear) for name in plain)
        and not any(places[name] is rebuilt.get_output_embeddings() for name in stored)
    )
    groups = [(stored[names[0]].scheme, {"Linear"} if is_uniform else targets(names)) for names in by_scheme.values()]
    return writer.quantization_config(groups, (spellings(plain) | {"lm_head"}) - stored.keys(), has_kv_scales)


def _patterns(optional_prefix: str, names: Iterable[str]) -> set[str]:
    """They match just these names. Those that differ only in one index are joined, and then those in the next."""
    paths = [tuple(map(re.escape, name.split("."))) for name in names]
    for axis in range(max(map(len, paths), default=0)):
        indices = collections.defaultdict(list)
        for path in (path for path in paths if _is_index(path, axis)):
            indices[path[:axis], path[axis + 1 :]].append(path[axis])
        paths = [path for path in paths if not _is_index(path, axis)]
        paths += [(*before, f"({'|'.join(each)})", *after) for (before, after), each in indices.items()]
    return {f"re:({re.escape(optional_prefix)})?" + r"\.".join(path) + "$" for path in paths}


def _is_index(path: tuple[str, ...], axis: int) -> bool:
    return axis < len(path) and path[axis].isdigit()


def _multiplies(module: Module) -> bool:
    """What is a convolution or a router here may be a linear layer in vLLM."""
    weights = module.parameters(recurse=False)
    return not isinstance(module, torch.nn.Embedding) and any(weight.dim() > 1 for weight in weights)
