"""`optimize` and `restore`: put a fast `forward` and `generate` on a model, and take them off."""

import functools
import types
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from torchweld._engine.live.fast_paths import FastPaths
from torchweld._engine.live.runner import source_of
from torchweld._hf.live import twin
from torchweld._hf.quantize import quantize_

_Model = TypeVar("_Model", bound=torch.nn.Module)
_METHODS = ("forward", "generate")


def optimize(model: _Model, *, quant: str | None = None) -> _Model:
    """Makes the `forward` and `generate` of a transformers model fast, in place, and returns it.

    With `quant`, it calls `quantize_` first. The first call of each method compiles. A call that the fast path cannot
    honour, such as one with beams or gradients, takes transformers' own path, and the log says so once.
    """
    source = source_of(model, "optimize")
    methods = [name for name in _METHODS if hasattr(type(source), name)]
    for name in (name for name in methods if twin.STATE not in vars(source) and twin.has_own_method(source, name)):
        raise ValueError(
            f"this {type(source).__name__} has had its {name} replaced, as by a device_map or accelerate's prepare; "
            "call optimize before that"
        )
    if quant is not None:
        quantize_(model, quant)
    if vars(source).get(twin.STATE) is None:
        vars(source)[twin.STATE] = FastPaths(source)
    for name in (name for name in methods if not twin.has_own_method(source, name)):
        vars(source)[name] = types.MethodType(_fast(type(source), name), source)
    return model


def restore(model: _Model) -> _Model:
    """Undoes `optimize`, but not its quantization, frees the memory that it took, and returns the model."""
    source = source_of(model, "restore")
    if twin.STATE in vars(source):
        if (paths := vars(source)[twin.STATE]) is not None:
            paths.release()
        del vars(source)[twin.STATE]
        for name in (name for name in _METHODS if not twin.has_own_method(source, name)):
            vars(source).pop(name, None)  # inside a later wrapper, ours stays, and passes calls on
    return model


def _fast(kind: type, name: str) -> Callable[..., Any]:
    """A plain function with the method's signature, so a deep copy stays optimized and a pickle names none of ours."""

    @functools.wraps(getattr(kind, name), updated=())
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or twin.STATE not in vars(self):
            return getattr(type(self), name)(self, *args, **kwargs)
        if (paths := vars(self)[twin.STATE]) is None:
            paths = vars(self)[twin.STATE] = FastPaths(self)
        return getattr(paths, name)(*args, **kwargs)

    setattr(method, twin.STATE, method)  # a wrapper copies this, but is not the same function
    return method
