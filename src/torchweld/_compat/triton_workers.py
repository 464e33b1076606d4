"""Builds Triton kernels in Inductor's worker processes, since a build holds Python's lock for much of its time.

A worker only fills Triton's cache on disk. Where it fails, or has other settings than its caller, the caller finds
nothing under its own key and builds the kernel itself.
"""

import contextlib
import hashlib
import importlib
import inspect
import io
import pickle
from collections.abc import Callable
from typing import Any

import triton
from torch._inductor.async_compile import AsyncCompile, get_compile_threads

from torchweld._compat.triton import HAS_KNOWN_INTERNALS

_LONGEST_WAIT_SECONDS = 120


class _Pickler(pickle.Pickler):
    """Sends a Triton function by its name. A generated one has a `made_by`: a function and its arguments."""

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, triton.runtime.jit.JITCallable):
            return NotImplemented
        return getattr(value, "made_by", value.__name__)


def offer(build: Callable[[], Any], has_same_sources: Callable[[], bool]) -> Callable[[], None]:
    """A function that has a worker do a `build` that `triton.AsyncCompileMode` has put off, and waits for that.

    It does nothing if the kernel is cached, or if there are no workers. A worker imports the kernels anew, so it
    asks `has_same_sources` before it builds.
    """
    if not HAS_KNOWN_INTERNALS or get_compile_threads() <= 1:
        return lambda: None
    own = inspect.getclosurevars(build).nonlocals
    source, target, options = own["src"], own["target"], own["options"]
    if target.backend != "cuda" or _is_cached(source, target, options, own["env_vars"]):
        return lambda: None
    pool, folder = AsyncCompile.process_pool(), triton.knobs.cache.dir
    ptxas = triton.knobs.nvidia.ptxas.path, _nvidia().get_ptxas_version(target.arch)

    def in_worker() -> None:
        with contextlib.suppress(Exception):  # the caller's own build raises what is wrong with the kernel
            _Pickler(job := io.BytesIO()).dump((source, source.hash(), target, vars(options)))
            pool.submit(_build, job.getvalue(), has_same_sources, ptxas, folder).result(_LONGEST_WAIT_SECONDS)

    return in_worker


def _is_cached(source: Any, target: Any, options: Any, variables: dict[str, str]) -> bool:
    key = triton.runtime.cache.get_cache_key(source, triton.compiler.make_backend(target), options, variables)
    entry = triton.runtime.cache.get_cache_manager(hashlib.sha256(key.encode()).hexdigest())
    return bool(entry.get_group(f"{source.name}.json"))


def _build(job: bytes, has_same_sources: Callable[[], bool], ptxas: tuple[str, str], folder: str) -> None:
    source, callers_hash, target, options = pickle.loads(job)
    if not has_same_sources():  # only now, since the line above imports them
        return
    source.hash = lambda: callers_hash  # Triton's own depends on which functions the process has hashed before
    # Inductor may switch either process to PyTorch's ptxas, and the key has whichever version Triton saw first.
    with triton.knobs.nvidia.scope(), triton.knobs.cache.scope():
        (triton.knobs.nvidia.ptxas, triton.knobs.nvidia.mock_ptx_version), triton.knobs.cache.dir = ptxas, folder
        _forget_ptxas()
        try:
            binary = triton.compile(source, target, options)
        finally:
            _forget_ptxas()
        with contextlib.suppress(AssertionError):  # how Triton says that there is no driver to link with
            _nvidia("driver").CudaLauncher(source, binary.metadata)  # or the caller would compile these one by one


def _forget_ptxas() -> None:
    _nvidia().get_ptxas_version.cache_clear()
    _nvidia().get_features.cache_clear()


def _nvidia(module: str = "compiler") -> Any:
    """A build of Triton for AMD may lack it."""
    return importlib.import_module(f"triton.backends.nvidia.{module}")
