"""Starts an engine: alone, as one of the ranks that a launcher has started, or in processes of its own."""

import numbers
from dataclasses import replace

import torch

from torchweld._models import files, loading
from torchweld._models.checkpoint import skeleton
from torchweld._models.engine import Engine
from torchweld._models.parallel import splitting, team
from torchweld._models.parallel.workers import Workers
from torchweld._models.settings import Settings

AnyEngine = Engine | Workers


def start(settings: Settings, ranks: int) -> AnyEngine:
    if not isinstance(ranks, numbers.Integral) or ranks < 1:
        raise ValueError(f"tensor_parallel_size must be a whole number of 1 or more, but is {ranks!r}")
    if (ranks := int(ranks)) == 1:
        return settings.engine()
    files.check_folder(settings.name)
    config = loading.read_config(settings.name, settings.trust_remote_code)
    splitting.check(skeleton.empty_model(config, settings.trust_remote_code), ranks)
    device = loading.resolve_device(settings.device)
    if team.is_launched():
        device = team.own_device(device)
        return replace(settings, device=device).engine(team.join(ranks, device))
    return Workers([replace(settings, device=each) for each in _devices(device, ranks)])


def _devices(first: torch.device, ranks: int) -> list[torch.device]:
    if first.type != "cuda":
        return [first] * ranks
    start, count = first.index or 0, torch.cuda.device_count()
    if start + ranks > count:
        raise ValueError(
            f"tensor_parallel_size={ranks} needs GPUs {start} to {start + ranks - 1}, but PyTorch sees {count}"
        )
    return [torch.device("cuda", start + rank) for rank in range(ranks)]
