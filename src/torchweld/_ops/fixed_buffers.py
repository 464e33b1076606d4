"""A base for modules whose buffers are codes and scales."""

from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from torchweld import _compat
from torchweld._compat import saving
from torchweld._ops import state_dicts
from torchweld._ops.state_dicts import State

# Where each one-element buffer went, for as long as another module still holds the original.
_moved = WeakIdKeyDictionary()


class FixedBuffers(torch.nn.Module):
    """`model.half()` and its kin leave the buffers' dtypes alone, and `model.to(device)` keeps shared scales shared.

    A state dict is checked before any of it is written. Once such a module exists, `save_pretrained` knows of them.
    """

    _shares_scales = False  # with a sibling

    def __init__(self) -> None:
        super().__init__()
        _join_transformers()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        _join_transformers()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def convert(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            if not any(tensor is buffer for buffer in self._buffers.values()):
                return result
            if result.dtype != tensor.dtype:
                result = tensor.to(result.device)
            return _once(tensor, result) if result is not tensor and tensor.numel() == 1 else result

        return super()._apply(convert, recurse)

    def _state_problems(self, state: State, prefix: str) -> Iterator[str]:
        """Why `state` cannot serve this layer, beyond what holds for all."""
        return iter(())

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
        call = _compat.running_state_dict_load() or _compat.StateDictLoad(self, {}, strict=False, assign=False)
        problems = state_dicts.key_problems(self.state_dict(prefix=prefix), state_dict, prefix, call.strict)
        state_dicts.refuse(call.root, [*_problems({prefix: self}, state_dict, call.assign), *problems])
        if next(_layers(call.root), None) == (prefix, self):  # the first layer checks for all, before it is written
            state_dicts.refuse(call.root, _problems(dict(_layers(call.root)), call.state, call.assign))
            _untie_scales(call.root, call.state, self._shares_scales and self is call.root)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


@_compat.constant_while_tracing
def _join_transformers() -> None:
    saving.intercept(FixedBuffers)


def share(name: str, first: FixedBuffers, sibling: FixedBuffers) -> None:
    """Has `sibling` hold the scale `name` of `first` in place of its own."""
    setattr(sibling, name, getattr(first, name))
    for layer in (first, sibling):
        vars(layer)["_shares_scales"] = True


def check_first(model: torch.nn.Module) -> None:
    """From now on, a `load_state_dict` that raises leaves all of `model` as it was."""
    model.register_load_state_dict_pre_hook(_check_model)


def _check_model(model: torch.nn.Module, state: State, prefix: str, *_: Any) -> None:
    if (call := _compat.running_state_dict_load()) is None:
        return
    own = {key: each for key, each in model.state_dict(prefix=prefix).items() if isinstance(each, Tensor)}
    problems = [
        *state_dicts.tensor_problems(own, state, call.assign),
        *_problems(dict(_layers(model, prefix)), state, call.assign),
    ]
    if not any(_compat.has_own_loading(each, FixedBuffers) for each in model.modules() if each is not model):
        problems += state_dicts.key_problems(model.state_dict(prefix=prefix), state, prefix, call.strict)
    state_dicts.refuse(model, problems)


def _layers(root: torch.nn.Module, prefix: str = "") -> Iterator[tuple[str, FixedBuffers]]:
    """Each with the prefix of its keys."""
    for name, module in root.named_modules(remove_duplicate=False):
        if isinstance(module, FixedBuffers):
            yield prefix + (name and f"{name}."), module


def _problems(layers: dict[str, FixedBuffers], state: State, assigns: bool) -> Iterator[str]:
    tensors = {prefix: layer.state_dict(prefix=prefix) for prefix, layer in layers.items()}
    yield from state_dicts.tensor_problems({key: own[key] for own in tensors.values() for key in own}, state, assigns)
    for prefix, own in tensors.items():
        yield from state_dicts.scale_problems(own, state, prefix)
        yield from layers[prefix]._state_problems(state, prefix)  # noqa: SLF001


def _untie_scales(root: torch.nn.Module, state: State, is_shared_outside: bool) -> None:
    """Layers go on sharing a scale only if `state` leaves them equal ones. The first keeps the tensor."""
    holders: dict[tuple[int, float], Tensor] = {}
    taken: set[int] = set()
    for prefix, layer in _layers(root):
        for name, scale in list(layer.named_buffers(recurse=False, remove_duplicate=False)):
            wanted = state.get(prefix + name, scale)
            if scale.numel() != 1 or scale.is_meta or wanted.is_meta:
                continue
            is_taken = id(scale) in taken or (is_shared_outside and float(wanted) != float(scale))
            setattr(layer, name, holders.setdefault((id(scale), float(wanted)), scale.clone() if is_taken else scale))
            taken.add(id(scale))


def _once(original: Tensor, result: Tensor) -> Tensor:
    earlier = _moved.get(original)
    if earlier is not None and earlier.device == result.device and (result.is_meta or torch.equal(earlier, result)):
        return earlier
    _moved[original] = result
    return result
