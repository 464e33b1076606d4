"""All that an engine is made from, so that another process can make it too."""

from dataclasses import dataclass
from typing import Any

import torch

from torchweld._checkpoint.files import Source
from torchweld._engine.engine import Engine
from torchweld._engine.text import Tokenizer
from torchweld._hf.loading import loader
from torchweld._hf.tensor_parallel.group import TensorParallelGroup


@dataclass(frozen=True)
class Settings:
    """The fields are `LLM`'s arguments."""

    source: Source
    quant: str | None
    dtype: torch.dtype | str | None
    device: torch.device | str | None
    max_model_len: int | None
    gpu_memory_utilization: float = 0.9
    backend: Any = "torchweld"
    disabled: frozenset[str] = frozenset()
    cuda_graphs: bool = True

    def engine(self, tp: TensorParallelGroup | None = None) -> Engine:
        model = loader.read(self.source, self.quant, self.dtype, self.device, tp)
        tokenizer, limits = Tokenizer(self.source), (self.max_model_len, self.gpu_memory_utilization)
        return Engine(model, tokenizer, self.backend, self.disabled, *limits, self.cuda_graphs, tp)
