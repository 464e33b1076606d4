"""Triton's compiled kernels and their launchers."""

import contextlib
import functools
import inspect
import threading
import types
from collections.abc import Callable
from typing import Any

import torch
import triton

from torchweld import _compat

HAS_KNOWN_INTERNALS = triton.__version__.startswith("3.6.")
_KEPT_MAPS = 256  # of each descriptor of a build: a weight for each layer, or a few buffers for each token count
# Held while a kernel loads. Triton 3.6 gives all C launchers one name, so Python reloads them into one module, and a
# thread could take the launcher that another has just put there. Later releases need no lock, and could hang on one:
# their launches wait for the builds of another thread's dry run.
LOADING = threading.RLock() if HAS_KNOWN_INTERNALS else contextlib.nullcontext()

DirectLaunch = tuple[Callable[..., None], Callable[[int], int], int, tuple[Any, ...]]


def direct_launch(binary: Any, has_descriptors: bool = False) -> DirectLaunch | None:
    """The parts of `run(*grid, stream_of(device), *settings, *arguments)`, which runs a compiled Triton kernel.

    Among the arguments, a tensor descriptor is the address, rows and columns of a dense matrix.
    None where Triton must launch it: in its interpreter, and on AMD, which also specializes on a storage's size.
    """
    if binary is None or torch.version.hip:
        return None
    run, extras, without_hooks = binary.run, [], (binary.packed_metadata, None, None, None)
    # The C function's parameters differ by release. In the known one, its wrapper only allocates scratch memory.
    if HAS_KNOWN_INTERNALS and not (run.global_scratch_size or run.profile_scratch_size):
        extras = [run.launch_cooperative_grid, run.launch_pdl, None, None]
        run = _with_kept_maps(run.launch) if has_descriptors else run.launch
    elif has_descriptors:
        return None
    return run, _compat.current_stream, _compat.current_device(), (binary.function, *extras, *without_hooks)


def _with_kept_maps(wrapper: Callable[..., None]) -> Callable[..., None]:
    """Triton's `wrapper` encodes each descriptor's tensor map on every launch, at about 4 µs each."""
    from triton.backends.nvidia import driver

    def encode(layout: Any, address: int, rows: int, columns: int) -> list[Any]:
        bind_context()
        base = types.SimpleNamespace(data_ptr=lambda: address)
        matrix = types.SimpleNamespace(base=base, shape=(rows, columns), strides=(columns, 1), padding="zero")
        return driver.make_tensordesc_arg(matrix, layout)

    own = inspect.getclosurevars(wrapper).nonlocals
    places = sorted(driver._BASE_ARGS_FORMAT_LEN + index for index in own["tensordesc_indices"])
    maps = [functools.lru_cache(_KEPT_MAPS)(functools.partial(encode, each)) for each in own["tensordesc_meta"]]
    launch, last_first = own["launcher"], list(zip(places, maps, strict=True))[::-1]

    def run(*given: Any) -> None:
        arguments = list(given)
        for place, map_of in last_first:
            arguments[place : place + 1] = map_of(*given[place])
        launch(*arguments)

    return run


def bind_context() -> None:
    """A new thread has no CUDA context until its first call of the runtime, and Triton 3.6's descriptors need one."""
    torch.cuda.is_current_stream_capturing()


def load(binary: Any, device: torch.device) -> None:
    """Gives a compiled kernel its launcher and puts its code on `device`, as a first launch does."""
    with LOADING, torch.cuda.device(device):
        binary._init_handles()


def shared_memory_view(gluon_language: Any) -> Any:
    """Its function that gives a buffer another dtype, shape and layout."""
    return gluon_language.shared_memory_descriptor._reinterpret
