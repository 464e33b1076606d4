"""Holds what Inductor's code leaves in a graph's written inputs against what the graph leaves there, run op by op.

Inductor decides whether an op writes in place or to a copy, so a write can go astray though the op is right.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchweld._compiler.backend.lowering import Compiled
from torchweld._tools.verify import copies

# Each op is held tightly on its own. Here differences add up along the graph, and the question is where values went.
_MOST_ERROR_OF_WRITTEN_ROWS = 1 / 2
_MOST_ERROR_OF_A_KEPT_ROW = 1 / 8  # it may have been written again with what it held; that is a step of FP8


@dataclass
class WriteTally:
    values: int = 0
    unequal: int = 0
    mismatch: str = ""

    def add(self, actual: Tensor, expected: Tensor, before: Tensor) -> None:
        """Of one input, with its codes as numbers."""
        ours, theirs, old = (torch.atleast_2d(each) for each in (actual, expected, before))
        unequal, is_written = _unequal(ours, theirs), _unequal(theirs, old).any(-1)
        self.values, self.unequal = self.values + unequal.numel(), self.unequal + int(unequal.sum())
        errors, sizes = _squares(ours, theirs, unequal.any(-1) & ~is_written)
        if strays := int((errors > sizes * _MOST_ERROR_OF_A_KEPT_ROW**2).sum()):
            self.mismatch = f"Inductor's code overwrites {strays} rows that the graph leaves as they were"
        errors, sizes = _squares(ours, theirs, is_written)
        if errors.sum() > sizes.sum() * _MOST_ERROR_OF_WRITTEN_ROWS**2:
            self.mismatch = self.mismatch or "Inductor's code leaves other values in the rows that the graph writes"


def _bits(x: Tensor) -> Tensor:
    return x.view({1: torch.uint8, 2: torch.int16, 4: torch.int32}.get(x.itemsize, torch.int64))


def _unequal(one: Tensor, other: Tensor) -> Tensor:
    return _bits(one) != _bits(other)


def _squares(ours: Tensor, theirs: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Of the error and of the expected values, summed over each of the `rows`."""
    ours, theirs = (_bits(each)[rows].view(each.dtype).float().nan_to_num(1e30).double() for each in (ours, theirs))
    return (ours - theirs).square().sum(-1), theirs.square().sum(-1)


def _address(value: object) -> int | None:
    is_plain = type(value) in (Tensor, torch.nn.Parameter) and isinstance(value, Tensor)
    return value.untyped_storage().data_ptr() if is_plain else None  # type: ignore[attr-defined]


def _outside(views: Sequence[Tensor]) -> Tensor:
    """The bytes of their one storage that none of `views` holds."""
    whole = views[0].new_empty(0, dtype=torch.uint8).set_(views[0].untyped_storage())
    is_outside = torch.ones_like(whole, dtype=torch.bool)
    for view in views:
        *strides, offset = (each * view.itemsize for each in (*view.stride(), view.storage_offset()))
        is_outside.as_strided((*view.shape, view.itemsize), (*strides, 1), offset).fill_(False)
    return whole[is_outside]


class SecondRun:
    """One call of Inductor's code, on copies of the storages of `written`. Make it before the graph writes to them."""

    def __init__(self, generated: Compiled, inputs: Sequence[Any], written: Sequence[Tensor]) -> None:
        addresses, memo = set(filter(None, map(_address, written))), dict[int, Any]()
        self._written = [each for each in inputs if _address(each) in addresses]
        self._before = [each.clone() for each in self._written]
        self._copies = [copies.of_tensor(each, memo) for each in self._written]
        generated(*(memo[id(each)] if _address(each) in addresses else each for each in inputs))

    def compare(self, tally: WriteTally, code_dtype: torch.dtype | None) -> None:
        """After the graph has run. Bytes are taken for codes of `code_dtype`."""
        for tensors in zip(self._copies, self._written, self._before, strict=True):
            tally.add(
                *(each.view(code_dtype) if code_dtype and each.dtype == torch.uint8 else each for each in tensors)
            )
        for address in set(map(_address, self._written)):
            pairs = [pair for pair in zip(self._written, self._copies, strict=True) if _address(pair[0]) == address]
            if not torch.equal(*map(_outside, zip(*pairs, strict=True))):
                tally.mismatch = "Inductor's code writes outside an input, to the tensor that it is a view of"
