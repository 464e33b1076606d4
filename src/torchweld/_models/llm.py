"""`LLM`: offline text generation."""

import numbers
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torchweld._models.engine import Engine, choose_backend
from torchweld._models.loading import load
from torchweld._models.sampling import SamplingParams
from torchweld._models.text import Codec
from torchweld._report import Report, fusion_names

Prompt = str | Sequence[int]


@dataclass(frozen=True)
class Completion:
    token_ids: list[int]  # with the end token, if one came
    text: str  # empty if the model has no tokenizer


@dataclass(frozen=True)
class RequestOutput:
    prompt_token_ids: list[int]
    outputs: list[Completion]


class LLM:
    """Loads a model as `load` does, compiles it, and generates text.

    `backend` is any `torch.compile` backend, or None to run eagerly; `disable` names fusions to leave
    out. `max_model_len` caps a prompt with its answer. It defaults to the model's context, or to what
    fits beside the weights in `gpu_memory_utilization` of the GPU's memory.
    """

    def __init__(
        self,
        folder_or_hub_id: str | os.PathLike[str],
        quant: str | None = None,
        dtype: torch.dtype | str | None = None,
        device: torch.device | str | None = None,
        max_model_len: int | None = None,
        tensor_parallel_size: int = 1,
        gpu_memory_utilization: float = 0.9,
        backend: str | Callable[..., Any] | None = "torchweld",
        disable: Iterable[str] = (),
        cuda_graphs: bool = True,
    ) -> None:
        if tensor_parallel_size != 1:
            raise ValueError(f"tensor_parallel_size={tensor_parallel_size} is not supported; it must be 1")
        if not 0 < gpu_memory_utilization <= 1:
            raise ValueError(f"gpu_memory_utilization must be above 0 and at most 1, not {gpu_memory_utilization}")
        if max_model_len is not None and (not isinstance(max_model_len, int) or max_model_len < 2):
            raise ValueError(f"max_model_len must be a whole number of 2 or more, but is {max_model_len!r}")
        disabled = fusion_names(disable)
        model = load(folder_or_hub_id, quant, dtype, device)
        self._engine = Engine(
            model,
            Codec(os.fspath(folder_or_hub_id)),
            choose_backend(backend, disabled, model.device),
            max_model_len,
            gpu_memory_utilization,
            cuda_graphs,
        )

    @property
    def report(self) -> Report:
        """What fused and what did not, in every decoder layer."""
        return self._engine.report

    def generate(
        self, prompts: Prompt | Sequence[Prompt], sampling_params: SamplingParams | None = None
    ) -> list[RequestOutput]:
        """Continues each prompt as it is, with no chat template. A prompt is a string or token ids."""
        params = sampling_params or SamplingParams()
        if not isinstance(params, SamplingParams):
            raise TypeError(f"sampling_params must be a SamplingParams, but is a {type(params).__name__}")
        # All are checked first, so that a bad one costs no finished work.
        tokenized = [self._tokenize(index, prompt) for index, prompt in enumerate(_as_list(prompts))]
        return [self._complete(prompt, params) for prompt in tokenized]

    def _tokenize(self, index: int, prompt: Prompt) -> list[int]:
        try:
            return self._engine.tokenize(prompt)
        except ValueError as error:
            raise ValueError(f"prompt {index}: {error}") from None

    def _complete(self, prompt: list[int], params: SamplingParams) -> RequestOutput:
        tokens = list(self._engine.generate(prompt, params))
        return RequestOutput(prompt, [Completion(tokens, self._engine.codec.continuation(prompt, tokens))])


def _as_list(prompts: Any) -> list[Prompt]:
    if isinstance(prompts, str):
        return [prompts]
    items = prompts.tolist() if isinstance(prompts, torch.Tensor) else list(prompts)
    return [items] if items and isinstance(items[0], numbers.Integral) else items
