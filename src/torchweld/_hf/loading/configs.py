"""Reads a model's config.json and generation_config.json."""

import re
from typing import Any

from huggingface_hub.errors import StrictDataclassError
from transformers import AutoConfig, GenerationConfig, PreTrainedConfig

from torchweld._checkpoint import formats, limits
from torchweld._checkpoint.files import CONFIG, Source
from torchweld._checkpoint.schemes import ON_LOAD, Recipe

_GENERATION = "generation_config.json"
_TOKEN_FIELDS = ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id")
_BAD_VALUE = (StrictDataclassError, TypeError, ArithmeticError, AttributeError, LookupError)


def read_config(source: Source) -> PreTrainedConfig:
    what = f"{CONFIG} of {source.name}"
    limits.check_config(what, source.read_json(CONFIG) or {})
    try:
        config = source.from_pretrained(AutoConfig)
    except _BAD_VALUE as error:
        raise ValueError(f"{what} is not valid: {error}") from error
    config.name_or_path = source.name
    return config


def read_config_and_recipe(source: Source, quant: str | None) -> tuple[PreTrainedConfig, Recipe | None]:
    """The config without its quantization settings, and what those say. Raises unless `quant` can apply."""
    if quant is not None and quant not in ON_LOAD:
        raise ValueError(f"quant={quant!r} is not supported; choose from {', '.join(ON_LOAD)}, or None")
    recipe = formats.take_recipe(source, config := read_config(source))
    if recipe is not None and quant is not None:
        raise ValueError(f"{source.name} is already quantized, so leave out quant={quant!r}")
    return config, recipe


def read_generation_config(source: Source) -> GenerationConfig:
    """The settings for `generate()`. transformers would skip a file that it cannot read, and its end tokens with it."""
    file = _GENERATION if source.find(_GENERATION) else CONFIG
    fields = source.read_json(file) or {}
    try:
        fields |= {key: _token_ids(key, fields[key]) for key in _TOKEN_FIELDS if fields.get(key) is not None}
        return GenerationConfig.from_dict(fields) if file == _GENERATION else GenerationConfig.from_model_config(fields)
    except (ValueError, *_BAD_VALUE) as error:
        raise ValueError(f"{file} of {source.name} is not valid: {error}") from error


def _token_ids(key: str, value: Any) -> int | list[int]:
    """An id written "73" or 73.0 would never equal a token."""
    items = value if isinstance(value, list) else [value]
    if not all(wholes := [re.fullmatch(r"\s*(-?[0-9]+)(\.0)?\s*", str(item)) for item in items]):
        raise ValueError(f"{key} must be a token id or a list of them, but is {value!r:.80}")
    ids = [int(whole[1]) for whole in wholes if whole]
    return ids if isinstance(value, list) else ids[0]
