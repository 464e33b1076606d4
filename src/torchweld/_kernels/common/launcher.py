"""Launches a Triton kernel whose arguments were bound once, with stand-ins for what changes from call to call.

Triton's own path binds and hashes every argument on each call, which takes the host longer than most of our kernels
take the GPU. Here it runs only for the first call, and for one whose addresses or sizes need another build.
"""

import dataclasses
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchweld import _compat
from torchweld._ir import source
from torchweld._ir.gpus import Gpu

ALIGNMENT = 16  # what Triton specializes addresses and integers on

View = Callable[[Tensor], tuple[Any, ...]]  # gives a tensor that the kernel can read, and then any of its strides


@dataclasses.dataclass(frozen=True)
class Pointer:
    """Stands for the launch's tensor at `index`, as `view` gives it."""

    index: int
    view: View | None = None
    dtype: torch.dtype | None = None  # that the kernel reads its memory as, if not its own

    def stride(self, place: int) -> "_Stride":
        return _Stride(self, place)


@dataclasses.dataclass(frozen=True)
class _Stride:
    pointer: Pointer
    place: int  # among those that the view gives


@dataclasses.dataclass(frozen=True)
class Count:
    """Stands for the launch's integer at `index`."""

    index: int


def identity(name: str, gpu: Gpu) -> tuple[str, str, bool]:
    """A kernel's last arguments: its name in profiles, a digest of the sources, and whether it waits for its inputs.

    Triton's cache key does not cover device functions that come as arguments, hence the digest.
    """
    return f"torchweld_{name}", source.digest("_kernels"), gpu.dependent_launch


def launch_options(gpu: Gpu, dependent_launch: bool, **options: Any) -> dict[str, Any]:
    """Triton's options, without those that are None. A fused multiply-add would skip a rounding of eager code."""
    options |= {"enable_fp_fusion": False, "launch_pdl": (gpu.dependent_launch and dependent_launch) or None}
    return {name: value for name, value in options.items() if value is not None}


def _leaves(tree: Any) -> list[Any]:
    return [leaf for item in tree for leaf in _leaves(item)] if isinstance(tree, tuple) else [tree]


class Launcher:
    def __init__(self, kernel: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        self.kernel, self.options, self._arguments = kernel, options, arguments
        leaves = _leaves(arguments)
        strides = {leaf for leaf in leaves if isinstance(leaf, _Stride)}
        pointers = dict.fromkeys(leaf for leaf in leaves if isinstance(leaf, Pointer))
        self._views = [(pointer.index, pointer.view) for pointer in pointers]
        counts = [Count(index) for index in range(1 + max((x.index for x in leaves if type(x) is Count), default=-1))]
        ordered = [each.stride(at) for each in pointers for at in range(sum(s.pointer == each for s in strides))]
        self._places = {leaf: place for place, leaf in enumerate([*pointers, *counts, *ordered])}
        self._constants: list[Any] = []
        self._getters: list[Callable[[list[Any]], Any]] = []
        self._compile(arguments)
        self._binaries: dict[tuple[int, ...], Callable[..., None]] = {}

    def _compile(self, tree: tuple[Any, ...]) -> int:
        """Adds the steps that build `tree` from a launch's values, and returns the place of the result.

        The values are the addresses, the integers, each tuple as it is built, and from the end the constants.
        """
        places = []
        for item in tree:
            if isinstance(item, Pointer | Count | _Stride):
                places.append(self._places[item])
            elif any(isinstance(leaf, Pointer | Count | _Stride) for leaf in _leaves(item)):
                places.append(self._compile(item))
            else:
                self._constants.insert(0, item)
                places.append(-len(self._constants))
        self._getters.append(operator.itemgetter(*places) if len(places) > 1 else lambda values: (values[places[0]],))
        return len(self._places) + len(self._getters) - 1

    def _read(self, tensors: Sequence[Tensor], counts: Sequence[int]) -> tuple[list[Tensor], list[int]]:
        read, integers = [], list(counts)
        for index, view in self._views:
            if view is None:
                read.append(tensors[index])
            else:
                tensor, *strides = view(tensors[index])
                read.append(tensor)
                integers += strides
        return read, integers

    def _bound(self, tree: Any, values: Sequence[Any]) -> Any:
        if isinstance(tree, Pointer | Count | _Stride):
            value, dtype = values[self._places[tree]], getattr(tree, "dtype", None)
            return value if dtype is None else value.view(dtype)
        if not isinstance(tree, tuple):
            return tree
        items = [self._bound(item, values) for item in tree]
        return tuple(items) if type(tree) is tuple else type(tree)(*items)

    def _through_triton(self, grid: tuple[int, int], read: list[Tensor], integers: list[int]) -> Any:
        return self.kernel[grid](*self._bound(self._arguments, [*read, *integers]), **self.options)

    def __call__(self, grid: tuple[int, int], tensors: Sequence[Tensor], *counts: int) -> None:
        """Runs on the current device and stream."""
        read, integers = self._read(tensors, counts)
        values: list[Any] = [tensor.data_ptr() for tensor in read]
        # Triton builds a kernel for aligned addresses, and for integers that are 1, aligned or wider than 32 bits.
        build = (
            *[address % ALIGNMENT for address in values],
            *[-1 if each == 1 else (each % ALIGNMENT == 0) + (each >> 31 > 0) * 2 for each in integers],
        )
        if (launch := self._binaries.get(build)) is None:
            binary = self._through_triton(grid, read, integers)
            if (launch := _compat.direct_launch(binary)) is not None:
                self._binaries[build] = launch
            return
        place = len(values) + len(integers)
        values += (*integers, *self._getters, *self._constants)
        for getter in self._getters:
            values[place] = arguments = getter(values)
            place += 1
        launch(grid, arguments)
