"""All that an engine is made from, so that another process can make it too."""

from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase

from torchweld._checkpoint.files import Source
from torchweld._engine.limits import Options
from torchweld._engine.runner import Runner
from torchweld._hf.loading import loader
from torchweld._hf.tensor_parallel.group import TensorParallelGroup


@dataclass(frozen=True)
class Settings:
    """The fields are `LLM`'s arguments."""

    source: Source
    quant: str | None
    dtype: torch.dtype | str | None
    device: torch.device | str | None
    options: Options = field(default_factory=Options)
    backend: Any = "torchweld"
    disabled: frozenset[str] = frozenset()
    tokenizer: Source | PreTrainedTokenizerBase | None = None  # if not the model's

    def runner(self, tp: TensorParallelGroup | None = None) -> Runner:
        model = loader.read(self.source, self.quant, self.dtype, self.device, tp)
        return Runner(model, self.backend, self.disabled, self.options, tp)
