"""Private names of PyTorch's modules and tensor subclasses."""

import contextlib
import copy
from collections.abc import Container, Iterator
from typing import Any, TypeVar

import torch
from torch.nn import Module
from torch.utils._pytree import tree_leaves

_Tensor = TypeVar("_Tensor", bound=torch.Tensor)
_Module = TypeVar("_Module", bound=Module)

without_torch_function = torch._C.DisableTorchFunctionSubclass


def wrapper_tensor(kind: type[_Tensor], like: torch.Tensor, device: torch.device) -> _Tensor:
    """A tensor with no memory of its own."""
    return torch.Tensor._make_wrapper_subclass(
        kind, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=device
    )


def written_arguments(op: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    parameters = op._schema.arguments
    given = dict(zip((each.name for each in parameters), args, strict=False)) | kwargs
    return tree_leaves([given.get(each.name) for each in parameters if each.is_write])


def share_call_hooks(source: Module, target: Module) -> None:
    """The tables themselves are shared, so that a hook's handle still removes it."""
    names = [name for name in vars(Module()) if name.startswith(("_forward_", "_backward_"))]
    vars(target).update({name: vars(source)[name] for name in (*names, "_is_full_backward_hook")})


def has_state_dict_hooks(module: Module) -> bool:
    return any(hooks for name, hooks in vars(module).items() if name.startswith(("_state_dict_", "_load_state_dict_")))


def buffers_of(module: Module) -> dict[str, Any]:
    """The module's own table, which no property hides."""
    return module._buffers


def with_buffers(module: _Module, buffers: dict[str, Any]) -> _Module:
    """A shallow copy of `module` that has these."""
    vars(other := copy.copy(module))["_buffers"] = buffers
    return other


def take_over(target: Module, source: Module, without: Container[str]) -> None:
    """Gives `target` the attributes, children, buffers, hooks and mode of `source`, and its other parameters."""
    own = {name: copy.copy(vars(source)[name]) for name in ("_modules", "_buffers", "_non_persistent_buffers_set")}
    own["_parameters"] = {name: each for name, each in source._parameters.items() if name not in without}
    skipped = {*vars(target), "forward"}
    vars(target).update({name: each for name, each in vars(source).items() if name not in skipped} | own)
    share_call_hooks(source, target)
    target.training = source.training


@contextlib.contextmanager
def restored_on_error(root: Module) -> Iterator[None]:
    """If the block raises, each module gets back its class, attributes, children and hooks."""
    kinds = {module: type(module) for module in root.modules()}
    tables: list[Any] = [
        each for module in kinds for each in (vars(module), module._modules, module._load_state_dict_pre_hooks)
    ]
    copies = [dict(table) for table in tables]
    try:
        yield
    except BaseException:
        for table, entries in zip(tables, copies, strict=True):
            table.clear()
            table.update(entries)
        for module, kind in kinds.items():
            module.__class__ = kind
        raise
