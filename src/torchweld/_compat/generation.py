"""The private parts of transformers' `generate`."""

import dataclasses
from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel
from transformers.generation import GenerateDecoderOnlyOutput

SAMPLE = "_sample"  # the method that decodes greedily or by sampling
# Those that `SAMPLE` goes by. A class that overrides one may feed the model something other than the tokens.
DECODING_METHODS = (SAMPLE, "_prefill", "prepare_inputs_for_generation", "_update_model_kwargs_for_generation")
CACHE_NAMES = ("cache", "past_key_values")  # the name changed between transformers 5.17 and 5.27


def with_sample(kind: type[PreTrainedModel], sample: Callable[..., Any]) -> type[PreTrainedModel]:
    """A subclass whose `generate` decodes with `sample`. The public `custom_generate` would lose stop strings."""
    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}  # transformers looks classes up by them
    return type(kind.__name__, (kind,), {SAMPLE: sample, **names})


def pad_token(config: GenerationConfig) -> Tensor | None:
    return config._pad_token_tensor


def is_given_by_caller(cache: object) -> bool:
    return getattr(cache, "_is_user_defined", False)


def output(cache: object, **fields: Any) -> GenerateDecoderOnlyOutput:
    (name,) = (each.name for each in dataclasses.fields(GenerateDecoderOnlyOutput) if each.name in CACHE_NAMES)
    return GenerateDecoderOnlyOutput(**fields, **{name: cache})
