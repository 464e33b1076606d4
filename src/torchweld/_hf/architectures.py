"""Which transformers class a config names, and what kind of model that is."""

import transformers
from torch.nn import Module
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedConfig, PreTrainedModel

from torchweld._checkpoint.files import AdapterSource, Source
from torchweld._compat import hf

_CAUSAL_ENDINGS = ("ForCausalLM", "LMHeadModel")
_CAUSAL_AUTO_CLASS = "AutoModelForCausalLM"


def model_class(source: Source, config: PreTrainedConfig) -> type[PreTrainedModel]:
    """The class in the config's `architectures`. With none there, the causal language model of its type."""
    names = config.architectures or [""]
    if not (isinstance(names, list) and isinstance(name := names[0], str)):
        raise ValueError(f"architectures must be a list of class names in config.json, but is {names!r:.80}")
    is_causal = not name or name.endswith(_CAUSAL_ENDINGS)
    own_code = {auto: path for auto, path in getattr(config, "auto_map", {}).items() if auto.startswith("AutoModel")}
    autos = [auto for auto, path in own_code.items() if path.endswith(f".{name}")]
    autos += [_CAUSAL_AUTO_CLASS] if is_causal and _CAUSAL_AUTO_CLASS in own_code else []
    if autos and source.trust_remote_code:
        base = source.base if isinstance(source, AdapterSource) else source
        return hf.remote_class(own_code[autos[0]], autos[0], base.name, **base.hub_arguments)
    named = getattr(transformers, name, None)
    fits = isinstance(named, type) and isinstance(config, getattr(named, "config_class", None) or ())
    # For some wrappers, transformers has a class that reads only the text side of the checkpoint.
    is_wrapper = name.endswith("ForConditionalGeneration") and "text_config" in config.sub_configs
    if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING and (is_wrapper or (is_causal and not fits)):
        return MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    if named is not None and fits:
        return named
    if autos:
        raise ValueError(f"{name} is in the code that comes with {source.name}; trust_remote_code=True runs that")
    raise ValueError(
        f"architectures is {config.architectures} in config.json of {source.name}, "
        f"which names no class that transformers has for the model type {config.model_type!r}"
    )


def is_causal_lm(model: PreTrainedModel) -> bool:
    """Whether the model continues a sequence of tokens by itself."""
    is_causal = getattr(model.config.get_text_config(), "is_causal", True)
    return model.can_generate() and not model.config.is_encoder_decoder and is_causal


def check_causal_lm(model: PreTrainedModel) -> None:
    if not is_causal_lm(model):
        raise ValueError(
            f"LLM runs causal language models, and this {type(model).__name__} is not one. "
            "Use torchweld.load() and call the model itself"
        )


def text_stacks(model: PreTrainedModel) -> list[Module]:
    """The parts of a model that work on text, without its heads and its vision or audio towers."""
    base = model.base_model if isinstance(model.base_model, PreTrainedModel) else model  # a head may be its `decoder`
    has_text_encoder = model.config.is_encoder_decoder and model.main_input_name == "input_ids"
    return [base.get_encoder(), base.get_decoder()] if has_text_encoder else [base.get_decoder()]
