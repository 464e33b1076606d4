"""Keeps torchweld's own uses of Dynamo out of the way of the user's, and of each other."""

import contextlib
import itertools
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from torchweld._compat.compiler import (
    dynamo_config,
    forget_graphs_of,
    innermost_fn,
    original_module,
    register_bytecode_hook,
)

_MOST_GRAPHS_PER_FUNCTION = 1024

_serial = itertools.count()


def fresh_copy(function: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo keeps compiled graphs, shape history and its recompile count by code object and name."""
    code = function.__code__.replace(co_name=f"{function.__name__}_{next(_serial)}")
    return types.FunctionType(code, function.__globals__, closure=function.__closure__)


def allowing_graphs(count: int) -> contextlib.AbstractContextManager[Any]:
    """Past its limit, Dynamo would run a function uncompiled and the report would omit it."""
    return dynamo_config.patch(
        recompile_limit=max(count, dynamo_config.recompile_limit),
        accumulated_recompile_limit=max(count, dynamo_config.accumulated_recompile_limit),
    )


@contextlib.contextmanager
def _forgetting_graphs() -> Iterator[None]:
    """What is compiled inside the block will not count against the user's recompile limit."""
    compiled: list[types.CodeType] = []
    try:
        with register_bytecode_hook(lambda code, new_code: compiled.append(code)):
            yield
    finally:
        for code in compiled:
            forget_graphs_of(code)


def uncompiled(caller: str, model_or_fn: Any) -> Callable[..., Any]:
    if not callable(model_or_fn):
        raise TypeError(f"{caller} needs a module or a function, but got a {type(model_or_fn).__name__}")
    if isinstance(model_or_fn, torch.nn.Module):
        return original_module(model_or_fn)
    return innermost_fn(model_or_fn)


def run_once(model: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], backend: Any) -> Any:
    """Compiles one call, and leaves no graph behind."""

    def call() -> Any:
        return model(*args, **kwargs)

    with allowing_graphs(_MOST_GRAPHS_PER_FUNCTION), _forgetting_graphs():
        return torch.compile(fresh_copy(call), backend=backend, dynamic=False)()
