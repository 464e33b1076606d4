"""A `torch.compile` backend with fused Triton kernels for quantized inference."""

import importlib
from typing import TYPE_CHECKING, Any

from torchweld import _legacy, distributed, nn, ops

if TYPE_CHECKING:
    from torchweld import passes, testing
    from torchweld._engine.live.optimize import optimize, restore
    from torchweld._engine.llm import LLM
    from torchweld._engine.sampling import SamplingParams
    from torchweld._hf.loading.loader import load
    from torchweld._hf.quantize import quantize_
    from torchweld._tools.explain import explain
    from torchweld._tools.verify.call import verify

__all__ = [
    "LLM",
    "SamplingParams",
    "distributed",
    "explain",
    "load",
    "nn",
    "ops",
    "optimize",
    "passes",
    "quantize_",
    "restore",
    "testing",
    "verify",
]

# Loaded on first use, because transformers and the compiler take seconds to import.
_LAZY_MODULES = ("passes", "testing")
_LAZY_NAMES = {
    "LLM": "_engine.llm",
    "SamplingParams": "_engine.sampling",
    "explain": "_tools.explain",
    "load": "_hf.loading.loader",
    "optimize": "_engine.live.optimize",
    "restore": "_engine.live.optimize",
    "quantize_": "_hf.quantize",
    "verify": "_tools.verify.call",
}

_legacy.register()


def __getattr__(name: str) -> Any:
    if name in _LAZY_MODULES:
        return importlib.import_module(f"{__name__}.{name}")
    if name in _LAZY_NAMES:
        return getattr(importlib.import_module(f"{__name__}.{_LAZY_NAMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
