"""Finds the layers whose weights a model's own forward writes to, as RWKV rescales some. Those cannot be quantized."""

import contextlib
import copy
from typing import Any

import torch
from transformers import PreTrainedModel

from torchweld import _compat
from torchweld._compat import hf, modules
from torchweld._hf.meta import NoAddresses


class _Writes(_compat.TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.storages: list[torch.UntypedStorage] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        written = modules.written_arguments(func, args, kwargs or {})
        self.storages += [each.untyped_storage() for each in written if isinstance(each, torch.Tensor)]
        return func(*args, **kwargs or {})


def layers(model: PreTrainedModel) -> set[str]:
    """By watching one token go through a twin with no weights, for as far as it gets without them."""
    writes, storages = _Writes(), {}
    with contextlib.suppress(Exception):  # a write that is missed is an error when it happens
        with torch.device("meta"):
            twin = hf.from_config(type(model), copy.deepcopy(model.config)).eval()
        storages = {name: weight.untyped_storage() for name, weight in twin.named_parameters() if weight.dim() == 2}
        with torch.no_grad(), writes, NoAddresses():
            twin(input_ids=torch.zeros(1, 1, dtype=torch.long, device="meta"))
    written = set(map(id, writes.storages))
    return {
        name.rpartition(".")[0] for name, each in storages.items() if id(each) in written and name.endswith(".weight")
    }
