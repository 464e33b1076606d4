"""Moves tensors' memory to the host and back. The tensors stay the same objects, with their views and ties."""

import contextlib
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, UntypedStorage


class Offload:
    """A tensor that is out must not be read."""

    def __init__(self) -> None:
        self._on_host: dict[UntypedStorage, UntypedStorage] = {}

    def move_out(self, tensors: Iterable[Tensor]) -> None:
        for storage in (tensor.untyped_storage() for tensor in tensors):
            if storage not in self._on_host and storage.resizable():
                copy = torch.empty(storage.nbytes(), dtype=torch.uint8, device="cpu").untyped_storage()
                self._on_host[storage] = copy.copy_(storage)
                storage.resize_(0)

    def move_back(self, storages: Iterable[UntypedStorage] | None = None) -> None:
        """If the device is too full, a later call goes on with the rest."""
        for storage in list(self._on_host if storages is None else storages):
            storage.resize_(self._on_host[storage].nbytes())
            storage.copy_(self._on_host[storage])
            del self._on_host[storage]

    @contextlib.contextmanager
    def visiting(self, tensors: Iterable[Tensor]) -> Iterator[None]:
        """Inside the block, `tensors` are on their device."""
        away = {each.untyped_storage(): each for each in tensors if each.untyped_storage() in self._on_host}
        try:
            self.move_back(away)
            yield
        finally:
            self.move_out(away.values())
