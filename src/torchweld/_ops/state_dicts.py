"""Checks of a state dict that run before anything is written.

PyTorch casts whatever it is given, codes included, and reports what does not fit only after it has copied the rest.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from torchweld._ir.specs import CODE_RANGES

State = Mapping[str, Any]

_SHOWN = 8


def refuse(module: Module, problems: Iterable[str]) -> None:
    """Raises if there are any problems, with the kind of error that `load_state_dict` has."""
    if found := list(dict.fromkeys(problems)):
        more = [f"and {len(found) - _SHOWN} more"] if len(found) > _SHOWN else []
        raise RuntimeError(
            "\n\t".join([f"the state dict does not fit {type(module).__name__}:", *found[:_SHOWN], *more])
        )


def tensor_problems(own: Mapping[str, Tensor], state: State, assigns: bool) -> Iterator[str]:
    """Why the entries of `state` cannot be written to the tensors of the same names."""
    written: dict[tuple[Any, ...], str] = {}
    for key, tensor in own.items():
        if key not in state:
            continue
        given = state[key]
        if not isinstance(given, Tensor):
            yield f"{key} is a {type(given).__name__}, not a tensor"
        elif given.shape != tensor.shape and (given.shape, tensor.shape) != ((1,), ()):
            yield f"size mismatch for {key}: it has shape {list(given.shape)}, but needs {list(tensor.shape)}"
        elif given.dtype != tensor.dtype and (_is_code(given) or _is_code(tensor)):
            yield f"{key} is {given.dtype}, but needs {tensor.dtype}, and a cast would not keep what codes mean"
        elif assigns or tensor.is_meta:
            continue
        elif given.is_meta:
            yield f"{key} is on the meta device, so it has no values"
        elif type(tensor) in (Tensor, torch.nn.Parameter) and tensor.numel() > 1:  # a shared scale is untied instead
            first = written.setdefault((tensor.data_ptr(), tensor.shape, tensor.stride()), key)
            if first != key and not are_equal(state[first], given):
                yield f"{first} and {key} differ, but they are tied in the model"


def scale_problems(own: Mapping[str, Tensor], state: State, prefix: str) -> Iterator[str]:
    """Why the scales in `state` cannot serve one layer, whose tensors are `own`."""
    for key in filter(_is_scale, own):
        given = state.get(key)
        if isinstance(given, Tensor) and not given.is_meta:
            values = given.float()
            is_valid = values.isfinite() & (values > 0 if values.numel() == 1 else values >= 0)  # a row may be zero
            if not (given.is_floating_point() and is_valid.all()):
                yield f"{key} must hold positive, finite floats"
    for codes in (key for key, tensor in own.items() if _is_code(tensor) and key in state):
        yield from (f"{codes} comes without {key}" for key in own if _is_scale(key) and key not in state)
        if (static := f"{prefix}input_scale") in state and static not in own:
            yield f"{static} is unused: the layer computes its input's scales"


def key_problems(own: Mapping[str, Any], state: State, prefix: str, is_strict: bool) -> Iterator[str]:
    """The keys under `prefix` that only one side has. A scale is never dropped, since its codes would be misread."""
    unexpected = [key for key in state if key.startswith(prefix) and key not in own]
    yield from (f'Unexpected key "{key}"' for key in unexpected if is_strict or _is_scale(key))
    yield from (f'Missing key "{key}"' for key in own if is_strict and key not in state)


def are_equal(one: Tensor, other: Tensor) -> bool:
    return torch.equal(one.flatten().float(), other.flatten().to(one.device).float())


def _is_code(tensor: Tensor) -> bool:
    return tensor.dtype in CODE_RANGES or (tensor.is_floating_point() and tensor.itemsize == 1)


def _is_scale(key: str) -> bool:
    return "_scale" in key.rpartition(".")[2]
