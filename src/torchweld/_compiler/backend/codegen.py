"""Has Inductor's generated code hold a planner for each of our ops, so that a call passes tensors and nothing else."""

import contextlib
import hashlib
from collections.abc import Mapping
from typing import Any

from torchweld._compat.compiler import inductor_config, writing_calls
from torchweld._ops import registry


def _call(op_name: str, spec: str, tensors: list[str]) -> tuple[list[str], str]:
    name = f"{op_name}_{hashlib.sha256(spec.encode()).hexdigest()[:12]}"
    preamble = [f"from {registry.__name__} import planner_of", f"{name} = planner_of({spec!r})"]
    return preamble, f"{name}({', '.join(each for each in tensors if each != 'None')})"


def calling_plans(options: Mapping[str, Any]) -> contextlib.AbstractContextManager[None]:
    """Only for graphs whose cache key covers our source, since the code that is stored imports from it."""
    writes_python = not options.get("fx_wrapper", inductor_config.fx_wrapper)
    return writing_calls(registry.targets() if writes_python else [], _call)
