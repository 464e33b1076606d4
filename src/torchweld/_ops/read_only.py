"""A tensor that stands for a quantized layer's weight."""

from collections.abc import Callable
from typing import Any, NoReturn, Self

import torch
from torch import Tensor

from torchweld import _compat
from torchweld._compat import modules

# These read a tensor's memory, past the dispatcher.
_READS_MEMORY = ("__array__", "__deepcopy__", "__reduce_ex__", "__repr__", "numpy", "tolist")


def refuse_write() -> NoReturn:
    raise RuntimeError(
        "the weight of a quantized layer is read-only, since the layer holds only its codes; "
        "change the weight before it is quantized, or work on weight.clone()"
    )


class ReadOnly(Tensor):
    """Has the metadata of `like`, and the values that `compute` gives when an op needs them, or else those of `like`.

    A write to it or to a view of it raises, since it would be lost.
    """

    _compute: Callable[[], Tensor]

    def __new__(cls, like: Tensor, compute: Callable[[], Tensor] | None = None, device: Any = None) -> Self:
        self = modules.wrapper_tensor(cls, like, device or like.device)
        self._compute = compute or (lambda: like)
        return self

    @property
    def plain(self) -> Tensor:
        return self._compute()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.__name__, kwargs or {}
        if name in ("__set__", "requires_grad_") and isinstance(args[0], cls):
            value = (*args, *kwargs.values())[-1]
            if value is not False and value is not None:  # `.data = x`, but not `.requires_grad = False`
                refuse_write()
        if name in _READS_MEMORY:
            result = func(args[0].plain, *args[1:], **kwargs)
            if name in ("__array__", "numpy"):
                result.flags.writeable = False
            return result
        with modules.without_torch_function():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:  # in inference mode, `to` arrives whole
            return result
        if any(isinstance(each, cls) for each in modules.written_arguments(func, args, kwargs)):
            refuse_write()
        plain_args, plain_kwargs = _compat.tree_map_only(cls, lambda each: each.plain, (args, kwargs))
        result = func(*plain_args, **plain_kwargs)
        if not func.is_view:
            return result
        with torch.inference_mode(args[0].is_inference()):  # a view is of its base's kind
            return _compat.tree_map_only(Tensor, cls, result)

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["plain"], None

    @staticmethod
    def __tensor_unflatten__(tensors: dict[str, Tensor], *_: Any) -> "ReadOnly":
        return ReadOnly(tensors["plain"])
