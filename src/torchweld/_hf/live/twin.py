"""A copy of a live model that holds no weights of its own.

The engine sets a model's attention, hooks its head and reroutes its layers. It does all that to the twin, so the
owner's model stays as it was, and may train meanwhile.
"""

import copy
import inspect
import operator
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from transformers import PreTrainedConfig, PreTrainedModel

from torchweld._compat import hf, live
from torchweld._hf.attention import interface, probe
from torchweld._hf.experts.stack import Stack
from torchweld._hf.live import adapters, weights
from torchweld._ops.quantized_layer import QuantizedLayer

STATE = "_torchweld_optimized"  # what `optimize` keeps on a model
_METHODS = {"forward", "generate", "prepare_inputs_for_generation", "save_pretrained", "init_continuous_batching"}
_NOT_COPIED = live.MODULE_STATE | live.BOOKKEEPING | _METHODS | {STATE}
_NOT_FOLLOWED = _NOT_COPIED | {"config", "generation_config", "peft_config", "gradient_checkpointing", probe.ATTRIBUTE}
EXTRA_OUTPUTS = ("output_attentions", "output_hidden_states", "output_router_logits")  # a twin gives none
_PER_CALL = {"use_cache", "return_dict", *EXTRA_OUTPUTS}
_UNUSED = _PER_CALL | live.CONFIG_BOOKKEEPING | {"architectures", "dtype", "transformers_version"}
_UNUSED |= {"bos_token_id", "eos_token_id", "pad_token_id"}
_LIBRARIES = ("transformers.", "peft.")
_MODEL_CODE = (*_LIBRARIES, "transformers_modules.", "torch.", "torchweld.")  # with a checkpoint's own
_CAP = "attn_logit_softcapping"
_STANDARD_ATTENTION = ("eager", "sdpa", "flash_attention_", "flex_attention", "kernels-community/", *interface.NAMES)


class Unsupported(ValueError):
    """The message says why a twin would not give the model's results."""


class Twin:
    def __init__(self, source: PreTrainedModel) -> None:
        check(source)
        _check_code(source)
        self.source, self._structure = source, structure(source)
        self._settings = copy.deepcopy(_settings(source.config)), _dropped_caps(source)
        self._copies: dict[Module, Module] = {}
        self._seen: dict[Module, tuple[dict[str, Any], dict[str, Any]]] = {}  # attributes and buffers
        self._places: Hashable = None
        self.model: Any = self._copy(source, configs={})
        self.follow()
        self._choose_attention()

    def is_outdated(self) -> bool:
        """Whether the model has other layers, dtypes, devices or settings now, and so needs a new twin."""
        settings = _settings(self.source.config), _dropped_caps(self.source)
        return self._structure != structure(self.source) or self._settings != settings

    @torch.inference_mode(False)
    def follow(self) -> bool:
        """Catches up with the model. True if a graph that was recorded before would now read the wrong memory."""
        has_changed = False
        for module, (attributes, buffers) in self._seen.items():
            own, twins = vars(module), vars(self._copies[module])
            has_changed |= _carry_over(own, attributes, twins, _NOT_FOLLOWED)
            has_changed |= _carry_over(own[live.BUFFERS], buffers, twins[live.BUFFERS], frozenset())
        selections = [adapters.selection(each) for each in self._copies if adapters.is_adapted(each)]
        places = (*selections, *((each.data_ptr(), each.stride(), each.requires_grad) for each in self._tensors()))
        if places != self._places:
            has_changed, self._places = True, places
            for module, own_copy in self._copies.items():
                if isinstance(own_copy, adapters.Lora):
                    own_copy.select(module)
        return has_changed

    def versions(self) -> list[int]:
        """A quick sign that weights were written. Only `checksums` is sure."""
        return [live.version(each) for each in self._tensors()]

    def checksums(self) -> list[int]:
        sums = [weights.checksum(each) for each in self._tensors()]
        return torch.stack([each.to(self.source.device) for each in sums]).tolist()

    def _tensors(self) -> Iterator[Tensor]:
        return (tensor for module in self.source.modules() for tensor in _own_tensors(module))

    def _copy(self, module: Any, configs: dict[int, Any]) -> Module:
        if module in self._copies:
            return self._copies[module]
        if adapters.is_plain_lora(module):
            self._copies[module] = adapters.Lora(self._copy(module.base_layer, configs)).eval()
            return self._copies[module]
        self._copies[module] = twin = object.__new__(type(module))
        Module.__init__(twin)
        own, twins = vars(module), vars(twin)
        for name in own.keys() - _NOT_COPIED:
            twins[name] = copy.deepcopy(own[name], configs) if isinstance(own[name], PreTrainedConfig) else own[name]
        # With the tables themselves shared, a twin keeps no weight alive that its owner has moved or replaced.
        twins[live.PARAMETERS] = own[live.PARAMETERS]
        is_weight = isinstance(module, QuantizedLayer | Stack)  # a forward may replace other buffers, as some RoPE does
        twins[live.BUFFERS] = own[live.BUFFERS] if is_weight else dict(own[live.BUFFERS])
        twins[live.CHILDREN] = {
            name: None if child is None else self._copy(child, configs) for name, child in own[live.CHILDREN].items()
        }
        for name in live.HOOKS:
            twins[name] = OrderedDict((key, hook) for key, hook in own[name].items() if _is_ours(hook))
        twins.update({name: copy.copy(own[name]) for name in live.HOOK_FLAGS}, training=False)
        self._seen[module] = dict(own), own[live.BUFFERS] if is_weight else dict(own[live.BUFFERS])
        return twin

    def _choose_attention(self) -> None:
        model = self.model
        for config in {id(each): each for each in (model.config, model.config.get_text_config())}.values():
            config.update({"return_dict": True} | dict.fromkeys(EXTRA_OUTPUTS, False))
        for module in _dropped_caps(self.source):
            setattr(self._copies[module], _CAP, None)
        if hf.attention_name(model.config.get_text_config()) != "eager":
            hf.set_attention(model, "sdpa" if hf.has_sdpa(model) else "eager")
        with torch.inference_mode(False), torch.autocast(model.device.type, enabled=False):
            probe.adopt(model, weightless=model)


def check(model: PreTrainedModel) -> None:
    """Raises if a call of the model does anything that its twin, or a graph compiled earlier, would leave out."""
    if problem := adapters.problem_with(model):
        raise Unsupported(problem)
    attention = hf.attention_name(model.config.get_text_config()) or "eager"
    if not attention.startswith(_STANDARD_ATTENTION):
        raise Unsupported(f"its attention is {attention!r}")
    if live.has_global_hooks():
        raise Unsupported("there is a forward hook on all modules")
    devices = set()
    for name, module in model.named_modules():
        own, name = vars(module), name or "the model"
        for hook in (hook for table in live.HOOKS for hook in own[table].values()):
            if not _is_ours(hook) and not _is_idle(hook):
                raise Unsupported(f"{name} has a forward hook")
        if has_own_method(module, "forward") and not (module is model and live.MIXED_PRECISION_FORWARD in own):
            raise Unsupported(f"{name} has had its forward replaced, as by a device_map")
        if adapters.is_adapted(module) and getattr(module, "merged", False) and module.disable_adapters:
            raise Unsupported(f"{name} has an adapter that is disabled, but still merged")
        for tensor in _own_tensors(module):
            if type(tensor) not in (Tensor, Parameter):
                raise Unsupported(f"{name} holds a {type(tensor).__name__}")
            devices |= {tensor.device} if tensor.dim() else set()
    if len(devices) > 1 or torch.device("meta") in devices:
        raise Unsupported(f"its tensors are on {' and '.join(sorted(map(str, devices)))}, not on one real device")


def check_inputs(inputs: dict[str, Any], known: set[str]) -> None:
    """Raises for any other argument of a call, unless it only declines an output. `is_causal=False` does more."""
    for name in sorted(inputs.keys() - known):
        if inputs[name] is not None and not (inputs[name] is False and name.startswith("output_")):
            raise Unsupported(f"{name} is given")


def _check_code(model: PreTrainedModel) -> None:
    """Other code may count on a row being a whole sequence, or keep results on a module that its owner never sees."""
    for name, module in model.named_modules():
        if not _home(type(module).forward).startswith(_MODEL_CODE):
            raise Unsupported(f"{name or 'the model'} has a forward from outside transformers, PEFT and PyTorch")


def _dropped_caps(model: PreTrainedModel) -> dict[Module, float]:
    """transformers' SDPA function leaves out a soft cap on the scores, so the twin of a model that uses it must too."""
    if hf.attention_name(model.config.get_text_config()) != "sdpa":
        return {}
    return {module: cap for module in model.modules() if (cap := vars(module).get(_CAP))}


def has_own_method(module: Module, method: str) -> bool:
    """Whether `module` has a `method` of its own that is neither its class's nor `optimize`'s."""
    if (own := vars(module).get(method)) is None:
        return False
    function = getattr(own, "__func__", None)
    usual: Any = getattr(type(module), method, None)
    # accelerate's unwrap_model leaves the class's own, without its decorators.
    is_usual = function in (usual, inspect.unwrap(usual)) or getattr(function, STATE, None) is function
    return not (function is not None and is_usual and own.__self__ is module)


def _home(hook: Any) -> str:
    return getattr(getattr(hook, "func", hook), "__module__", None) or ""


def _is_ours(hook: Any) -> bool:
    return _home(hook).startswith("torchweld.")


def _is_idle(hook: Any) -> bool:
    return _home(hook).startswith(_LIBRARIES) and getattr(hook, "__name__", None) in live.IDLE_HOOKS


def _own_tensors(module: Module) -> list[Tensor]:
    own = vars(module)
    return [each for table in (live.PARAMETERS, live.BUFFERS) for each in own[table].values() if each is not None]


def structure(module: Any) -> list[Any]:
    """Plain LoRA counts as one module, whatever adapters it has."""
    if adapters.is_plain_lora(module):
        return [id(module), structure(module.base_layer)]
    own = vars(module)
    tensors = [(each.shape, each.dtype, each.device) for each in _own_tensors(module)]
    hooks = [key for table in live.HOOKS for key, hook in own[table].items() if _is_ours(hook)]
    children = [(name, None if child is None else structure(child)) for name, child in own[live.CHILDREN].items()]
    return [id(module), type(module), type(module).forward, tensors, hooks, children]


def _settings(config: PreTrainedConfig) -> dict[str, Any]:
    fields = {name: value for name, value in vars(config).items() if name not in _UNUSED}
    return {name: _settings(each) if isinstance(each, PreTrainedConfig) else each for name, each in fields.items()}


def has_same_entries(now: dict[str, Any], before: dict[str, Any]) -> bool:
    return len(now) == len(before) and not any(map(operator.is_not, now.values(), before.values()))


def _carry_over(now: dict[str, Any], before: dict[str, Any], twins: dict[str, Any], skipped: Any) -> bool:
    """Gives `twins` the entries that are new since `before`, which it brings up to date. True if there were any."""
    if has_same_entries(now, before):
        return False
    changed = {name: each for name, each in now.items() if name not in before or before[name] is not each}
    removed = before.keys() - now.keys() - skipped
    before.clear()
    before.update(now)
    twins.update((name, changed[name]) for name in changed.keys() - skipped)
    for name in removed:
        twins.pop(name, None)
    return bool(removed or changed.keys() - skipped)
