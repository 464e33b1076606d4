"""Launches a Triton kernel whose arguments were bound once, with stand-ins for what changes from call to call.

Triton's own path binds and hashes every argument on each call, which takes the host longer than most of our kernels
take the GPU. Here it runs only for the first call, and for one whose addresses or sizes need another build.
Other calls go through a function that is generated for each launcher, and has no loops.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchweld._compat import triton as compat
from torchweld._ir import source
from torchweld._ir.gpus import Gpu
from torchweld._kernels.common import builds

ALIGNMENT = 16  # what Triton specializes addresses and integers on

View = Callable[[Tensor], tuple[Any, ...]]  # gives a tensor that the kernel can read, and then any of its strides


@dataclasses.dataclass(frozen=True)
class Pointer:
    """Stands for the launch's tensor at `index`, as `view` gives it."""

    index: int
    view: View | None = None
    dtype: torch.dtype | None = None  # that the kernel reads its memory as, if not its own
    # For a view that leaves an aligned, contiguous tensor as it is and gives no other alignment: its strides then.
    if_dense: tuple[int, ...] | None = None
    has_layout: bool = False  # that such a view wants, as the plan knows, so only the address is left to check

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


@dataclasses.dataclass(frozen=True)
class Descriptor:
    """Stands for a dense matrix that TMA copies in blocks. It must be a whole argument, and no part of a tuple."""

    pointer: Pointer
    shape: tuple[int | Count, int]
    block: tuple[int, int]

    def of(self, base: Tensor, shape: tuple[int, int]) -> Any:
        from triton.experimental.gluon.language import NVMMASharedLayout  # only some releases of Triton get here
        from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

        if base.is_cuda:
            compat.bind_context()
        layout = NVMMASharedLayout(min(self.block[1] * base.itemsize, 128), 8 * base.itemsize)
        return TensorDescriptor(base, list(shape), [shape[1], 1], list(self.block), layout)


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
    tree = (tree.pointer, tree.shape) if isinstance(tree, Descriptor) else tree
    return [leaf for item in tree for leaf in _leaves(item)] if isinstance(tree, tuple) else [tree]


_StandIn = Pointer | Count | _Stride

_SOURCE = """
def launch(self, grid, tensors, counts):
    {reads}
    build = ({build})
    if (direct := binaries.get(build)) is None:
        return self._first(build, grid, [{tensors}], [{integers}])
    run, stream_of, device, settings = direct
    run(grid[0], grid[1], 1, stream_of(device), *settings, *{arguments})
"""


@functools.lru_cache(maxsize=1024)
def _compiled(text: str) -> Any:
    return compile(text, "<torchweld launcher>", "exec")


def _plain(tree: Any) -> Any:
    """C reads a tuple's items faster than a named tuple's."""
    return tuple(map(_plain, tree)) if isinstance(tree, tuple) else tree


class Launcher:
    def __init__(
        self, kernel: Any, arguments: tuple[Any, ...], options: dict[str, Any], gives_indices: bool = False
    ) -> None:
        """A dry run never skips a kernel that `gives_indices`, since later ones would read out of bounds."""
        self.kernel, self.options, self._arguments, self._gives_indices = kernel, options, arguments, gives_indices
        leaves = _leaves(arguments)
        strides = {leaf for leaf in leaves if isinstance(leaf, _Stride)}
        pointers = dict.fromkeys(leaf for leaf in leaves if isinstance(leaf, Pointer))
        counts = [Count(index) for index in range(1 + max((x.index for x in leaves if type(x) is Count), default=-1))]
        ordered = [each.stride(at) for each in pointers for at in range(sum(s.pointer == each for s in strides))]
        self._places = {leaf: place for place, leaf in enumerate([*pointers, *counts, *ordered])}
        self._binaries: dict[tuple[Any, ...], compat.DirectLaunch] = {}
        self._launch = self._generate()

    def _generate(self) -> Callable[..., None]:
        """In its source, `v3` is the address or integer at place 3, and `t3` the tensor that has that address."""
        scope: dict[str, Any] = {"binaries": self._binaries}
        reads, build, tensors, integers = [], [], [], []
        for leaf, place in self._places.items():
            if isinstance(leaf, Pointer):
                scope[f"view{place}"] = leaf.view
                reads += self._reads(leaf)
                tensors.append(f"t{place}")
                build += [f"v{place} & {ALIGNMENT - 1}"] * (leaf.if_dense is None)
            else:
                reads += [f"v{place} = counts[{leaf.index}]"] if isinstance(leaf, Count) else []
                integers.append(f"v{place}")
        # Triton builds a kernel for aligned addresses, and for integers that are 1, aligned or wider than 32 bits.
        build += [f"{each} & {ALIGNMENT - 1} and (1 if {each} == 1 else 2)" for each in integers]
        if integers:
            build.append(f"({' | '.join(integers)}) >> 31 and ({''.join(f'{each} >> 31 > 0, ' for each in integers)})")

        def expression(tree: Any) -> str:
            if isinstance(tree, _StandIn):
                return f"v{self._places[tree]}"
            if isinstance(tree, Descriptor):
                return expression((tree.pointer, *tree.shape))
            if any(isinstance(leaf, _StandIn) for leaf in _leaves(tree)):
                return f"({''.join(f'{expression(item)}, ' for item in tree)})"
            scope[name := f"constant{len(scope)}"] = _plain(tree)
            return name

        text = _SOURCE.format(
            reads="\n    ".join(reads),
            build="".join(f"{each}, " for each in build),
            tensors=", ".join(tensors),
            integers=", ".join(integers),
            arguments=expression(self._arguments),
        )
        exec(_compiled(text), scope)
        return scope.pop("launch")  # a cycle would keep the tensors among the constants alive

    def _reads(self, pointer: Pointer) -> list[str]:
        """The lines that find a tensor, its address and its strides."""
        at = self._places[pointer]
        strides = [f"v{place}" for leaf, place in self._places.items() if getattr(leaf, "pointer", None) == pointer]
        find, address = f"t{at} = tensors[{pointer.index}]", f"v{at} = t{at}.data_ptr()"
        view = f"t{at}, {', '.join(strides)} = view{at}(t{at})"
        if pointer.view is None:
            return [find, address]
        if pointer.if_dense is None:
            return [find, view, address]
        usual = [f"{name} = {stride}" for name, stride in zip(strides, pointer.if_dense, strict=True)]
        is_odd = f"v{at} & {ALIGNMENT - 1}" + f" or not t{at}.is_contiguous()" * (not pointer.has_layout)
        return [find, address, *usual, f"if {is_odd}: {view}; {address}"]

    def _bound(self, tree: Any, values: Sequence[Any]) -> Any:
        if isinstance(tree, _StandIn):
            value, dtype = values[self._places[tree]], getattr(tree, "dtype", None)
            return value if dtype is None else value.view(dtype)
        if isinstance(tree, Descriptor):
            return tree.of(*self._bound((tree.pointer, tree.shape), values))
        if not isinstance(tree, tuple):
            return tree
        items = [self._bound(item, values) for item in tree]
        return tuple(items) if type(tree) is tuple else type(tree)(*items)

    def _through_triton(self, grid: tuple[int, int], read: list[Tensor], integers: list[int]) -> Any:
        return self.kernel[grid](*self._bound(self._arguments, [*read, *integers]), **self.options)

    def _build(self, grid: tuple[int, int], read: list[Tensor], integers: list[int]) -> Any:
        return self.kernel.warmup(*self._bound(self._arguments, [*read, *integers]), grid=grid, **self.options)

    def _first(self, build: tuple[Any, ...], grid: tuple[int, int], read: list[Tensor], integers: list[int]) -> None:
        if not self._gives_indices and (dry_run := builds.current()):
            dry_run.note((self, build), functools.partial(self._build, grid, read, integers))
            return
        has_descriptors = any(isinstance(each, Descriptor) for each in self._arguments)
        with compat.LOADING:
            binary = self._through_triton(grid, read, integers)
        if (direct := compat.direct_launch(binary, has_descriptors)) is not None:
            self._binaries[build] = direct

    def __call__(self, grid: tuple[int, int], tensors: Sequence[Tensor], *counts: int) -> None:
        """Runs on the current device and stream."""
        self._launch(self, grid, tensors, counts)
