"""The private parts of transformers' `generate`."""

import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel
from transformers.generation import GenerateDecoderOnlyOutput
from transformers.generation.continuous_batching import ContinuousBatchingManager

from torchweld._compat import hf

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


@functools.cache
def batch_with(choose: Callable[[PreTrainedModel], str | None]) -> None:
    """Has `generate_batch` run a model on the attention that `choose` names, if any, until it is done.

    It has no hook for that, and fails on any attention that is not transformers' own.
    """
    original = ContinuousBatchingManager.switch_to_cb_friendly_attn

    @functools.wraps(original)
    def switch(self: ContinuousBatchingManager, model: Any, *args: Any, **kwargs: Any) -> None:
        before = model.config._attn_implementation
        if (name := choose(model)) is None:
            return original(self, model, *args, **kwargs)
        model.set_attn_implementation(name)
        original(self, model, *args, **kwargs)
        self._original_attn_impl = before

    ContinuousBatchingManager.switch_to_cb_friendly_attn = switch


class Decoding:
    """One sequence, with the cache and the other inputs that `generate` would give the model."""

    def __init__(self, model: Any, length: int) -> None:
        """It will not grow past `length` tokens."""
        self._model, self._length = model, length
        self._inputs: dict[str, Any] = {}

    def prefill(self, tokens: Tensor, rows: int) -> Tensor:
        """Starts anew from [1, count] `tokens`, and returns the logits of the last `rows`."""
        model = self._model
        plain = copy.copy(model)  # the model's own generation config may ask for beams, or for another cache
        plain.generation_config = GenerationConfig(max_length=self._length, pad_token_id=0)
        inputs = {"attention_mask": torch.ones_like(tokens), "custom_generate": _prepared}
        inputs |= {"logits_to_keep": rows} if model._supports_logits_to_keep() else {}
        config, self._inputs = type(model).generate(plain, tokens, **inputs)
        if len(logits := self._note(model._prefill(tokens, config, self._inputs))[-rows:]) != rows:
            raise ValueError(f"{type(model).__name__} gives no logits for a prompt's earlier tokens")
        return logits

    def decode(self, tokens: Tensor) -> Tensor:
        """The logits of the last of `tokens`, which is the only new one."""
        inputs = self._model.prepare_inputs_for_generation(tokens, next_sequence_length=1, **self._inputs)
        return self._note(self._model(**inputs, return_dict=True))[-1:]

    @property
    def cache(self) -> Any:
        return self._inputs[hf.cache_keyword(self._model)]

    def _note(self, output: Any) -> Tensor:
        self._inputs = self._model._update_model_kwargs_for_generation(output, self._inputs, is_encoder_decoder=False)
        return output.logits[0]


def _prepared(
    model: Any, input_ids: Tensor, logits_processor: Any, stopping_criteria: Any, generation_config: Any, **inputs: Any
) -> tuple[GenerationConfig, dict[str, Any]]:
    return generation_config, inputs
