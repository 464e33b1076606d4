"""transformers."""

import inspect

from transformers import PreTrainedModel
from transformers.utils import cached_file


def find_file(name: str, file: str) -> str | None:
    """The path of a file of a folder or of a Hub repository, or None if there is none."""
    return cached_file(name, file, _raise_exceptions_for_missing_entries=False)


def cache_keyword(model: PreTrainedModel) -> str:
    """The name under which `forward` takes a cache. It changed between transformers 5.17 and 5.27."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


def attention_name(config: object) -> str | None:
    return getattr(config, "_attn_implementation", None)


def set_attention(model: PreTrainedModel, name: str | None) -> None:
    """For the text decoder alone."""
    model.config.get_text_config()._attn_implementation = name


def has_dot_product_attention(model: PreTrainedModel) -> bool:
    return model._supports_sdpa or model._supports_flash_attn


def compiles_whole(model: PreTrainedModel) -> bool:
    return getattr(model, "_can_compile_fullgraph", False)
