"""transformers."""

import contextlib
import inspect
from collections.abc import Iterable, Iterator
from typing import Any

from transformers import Cache, PreTrainedConfig, PreTrainedModel, cache_utils
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.integrations import moe
from transformers.models.auto.auto_factory import add_generation_mixin_to_remote_model


def from_config(kind: type[PreTrainedModel], config: PreTrainedConfig) -> PreTrainedModel:
    """A model of that class with no trained weights. A class for the text side of a wrapper gets that side's config."""
    is_text_side = "text_config" in config.sub_configs and kind.config_class is config.sub_configs["text_config"]
    if is_text_side:
        config = config.get_text_config()
        config.architectures = [kind.__name__]
    return kind._from_config(config)


def remote_class(path: str, auto_class: str, name: str, **hub_arguments: Any) -> type[PreTrainedModel]:
    """A class from the code that comes with a model, set up as the auto classes do it."""
    kind: Any = get_class_from_dynamic_module(path, name, **hub_arguments)
    kind.register_for_auto_class(auto_class)
    return add_generation_mixin_to_remote_model(kind)


def is_kept_in_fp32(model: PreTrainedModel, name: str) -> bool:
    """Whether transformers holds the module or tensor `name` in fp32 when the model is in fp16."""
    return any(f".{kept}." in f".{name}." for kept in model._keep_in_fp32_modules or ())


def cache_keyword(model: PreTrainedModel) -> str:
    """The name under which `forward` takes a cache. It changed between transformers 5.17 and 5.27."""
    parameters = inspect.signature(model.forward).parameters
    return next((name for name in ("cache", "cache_params") if name in parameters), "past_key_values")


def own_layers(cache: Cache) -> list[Any]:
    """As in 5.17, where 5.27 has placeholders for the layers that store nothing.

    A hybrid's have a state that stays empty. Those at the end that are handed another's keys are left out.
    """
    layers, dummy = list(cache.layers), getattr(cache_utils, "DummyLayer", ())
    if any(isinstance(each, cache_utils.LinearAttentionLayer) for each in layers):
        return [cache_utils.LinearAttentionLayer() if isinstance(each, dummy) else each for each in layers]
    while layers and isinstance(layers[-1], dummy):
        layers.pop()
    return layers


def attention_name(config: object) -> str | None:
    return getattr(config, "_attn_implementation", None)


def set_attention(model: PreTrainedModel, name: str | None) -> None:
    """For the text decoder alone."""
    model.config.get_text_config()._attn_implementation = name


def has_dot_product_attention(model: PreTrainedModel) -> bool:
    return model._supports_sdpa or model._supports_flash_attn


def has_sdpa(model: PreTrainedModel) -> bool:
    return model._supports_sdpa


def compiles_whole(model: PreTrainedModel) -> bool:
    return getattr(model, "_can_compile_fullgraph", False)


def has_experts_interface(layer: Any) -> bool:
    """Whether its forward is the one that `use_experts_implementation` gave its class."""
    code = getattr(type(layer).forward, "__code__", None)
    return code is not None and code.co_filename == moe.__file__ and hasattr(layer, "is_concatenated")


def register_experts(name: str, function: Any) -> None:
    moe.ExpertsInterface.register(name, function)


@contextlib.contextmanager
def experts_named(configs: Iterable[PreTrainedConfig], name: str) -> Iterator[None]:
    """Inside the block, experts layers with these configs call the function that is registered as `name`."""
    before = [(config, config._experts_implementation_internal) for config in configs]
    try:
        for config, _ in before:
            config._experts_implementation_internal = name
        yield
    finally:
        for config, own in before:
            config._experts_implementation_internal = own


def has_plain_gate(layer: Any) -> bool:
    """Whether an experts layer's activation is `act_fn` of one half, times the other."""
    return type(layer)._apply_gate is moe._default_apply_gate and layer.is_concatenated


def apply_gate(kind: Any, layer: Any, gate_and_up: Any) -> Any:
    """The activation of the experts class `kind`, with the attributes of `layer`."""
    return kind._apply_gate(layer, gate_and_up)
