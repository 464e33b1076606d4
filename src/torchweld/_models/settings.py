"""All that an engine is made from, so that another process can make it too."""

from dataclasses import dataclass
from typing import Any

import torch

from torchweld._models import loading
from torchweld._models.engine import Engine
from torchweld._models.parallel.team import Team
from torchweld._models.text import Codec


@dataclass(frozen=True)
class Settings:
    """The fields are `LLM`'s arguments."""

    name: str
    quant: str | None
    dtype: torch.dtype | str | None
    device: torch.device | str | None
    trust_remote_code: bool
    max_model_len: int | None
    gpu_memory_utilization: float = 0.9
    backend: Any = "torchweld"
    disabled: frozenset[str] = frozenset()
    cuda_graphs: bool = True

    def engine(self, team: Team | None = None) -> Engine:
        model = loading.read(self.name, self.quant, self.dtype, self.device, self.trust_remote_code, team)
        codec, limits = Codec(self.name, self.trust_remote_code), (self.max_model_len, self.gpu_memory_utilization)
        return Engine(model, codec, self.backend, self.disabled, *limits, self.cuda_graphs, team)
