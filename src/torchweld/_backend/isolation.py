"""Keeps torchweld's own uses of Dynamo out of the way of the user's, and of each other."""

import contextlib
import itertools
import types
from collections.abc import Callable
from typing import Any

import torch

_serial = itertools.count()


def fresh_copy(function: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo keeps compiled graphs, shape history and its recompile count by code object and name."""
    code = function.__code__.replace(co_name=f"{function.__name__}_{next(_serial)}")
    return types.FunctionType(code, function.__globals__, closure=function.__closure__)


def allowing_graphs(count: int) -> contextlib.AbstractContextManager[Any]:
    """Past its limit, Dynamo would run a function uncompiled and the report would omit it."""
    config = torch._dynamo.config
    return config.patch(
        recompile_limit=max(count, config.recompile_limit),
        accumulated_recompile_limit=max(count, config.accumulated_recompile_limit),
    )
