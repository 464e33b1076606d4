"""The paths under which earlier releases pickled their objects. A name that has been stored is never taken out."""

import functools
import importlib
import sys
import types
from typing import Any

# For each old module: where its names are now, as module:name or as module alone.
_MOVED = {
    "_models.attention.survey": {"Verdict": "_hf.attention.probe:AttentionSupport"},
    "_models.checkpoint.quantized": {"_refuse_to_save": "_hf.pickles"},
    "_models.kv_rounding": dict.fromkeys(["KVRounding", "_wrap_cache", "_check_updated"], "_hf.attention.kv_rounding"),
    "_models.llm": dict.fromkeys(["Completion", "RequestOutput"], "_engine.outputs"),
    "_models.sampling": {"SamplingParams": "_engine.sampling"},
    "_report": dict.fromkeys(["Remark", "Report"], "_compiler.report"),
    "_verify.results": dict.fromkeys(["Check", "Language", "Scores", "Verification"], "_tools.verify.results"),
}


def _resolve(old_module: str, name: str) -> Any:
    if name not in _MOVED.get(old_module, ()):
        raise AttributeError(f"module 'torchweld.{old_module}' has no attribute {name!r}")
    module, _, new_name = _MOVED[old_module][name].partition(":")
    return getattr(importlib.import_module(f"torchweld.{module}"), new_name or name)


def register() -> None:
    """Adds an empty module for each old path and its parents. It imports a name's new home when that is asked for."""
    for path in _MOVED:
        while path:
            module = sys.modules.setdefault(f"torchweld.{path}", types.ModuleType(f"torchweld.{path}"))
            vars(module).update(__getattr__=functools.partial(_resolve, path), __path__=[])
            path = path.rpartition(".")[0]
