"""Starts an engine: alone, as one of the ranks that a launcher has started, or in processes of its own."""

import numbers
from dataclasses import replace

import torch

from torchweld._engine.engine import Engine, Executor
from torchweld._engine.parallel import groups
from torchweld._engine.parallel.workers import Workers
from torchweld._engine.settings import Settings
from torchweld._engine.text import Tokenizer
from torchweld._hf.loading import configs, loader, skeleton
from torchweld._hf.tensor_parallel import splitting


def engine(settings: Settings, ranks: int = 1) -> Engine:
    return Engine(executor(settings, ranks), Tokenizer(settings.tokenizer or settings.source), settings.options)


def executor(settings: Settings, ranks: int) -> Executor:
    if not isinstance(ranks, numbers.Integral) or ranks < 1:
        raise ValueError(f"tensor_parallel_size must be a whole number of 1 or more, but is {ranks!r}")
    if (ranks := int(ranks)) == 1:
        return settings.runner()
    splitting.check(skeleton.empty_model(settings.source, configs.read_config(settings.source)), ranks)
    device = loader.resolve_device(settings.device)
    if groups.is_launched():
        device = groups.own_device(device)
        groups.runners.add(runner := replace(settings, device=device).runner(groups.join(ranks, device)))
        return runner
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
