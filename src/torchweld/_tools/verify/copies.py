"""Copies of arguments that lie in memory as the originals do: at the same offsets, and sharing the same storages."""

import copy
from typing import Any

from torch import Tensor
from torch.nn import Parameter
from torch.overrides import TorchFunctionMode

from torchweld import _compat


def of_tensor(tensor: Tensor, memo: dict[int, Any]) -> Tensor:
    """`deepcopy` alone forgets what a view is of, and refuses a tensor that autograd computed."""
    if id(tensor) not in memo:
        base = _compat.base_of(tensor)
        if (
            type(base) is Tensor is type(tensor)
            and base.dtype == tensor.dtype
            and not (tensor.is_conj() or tensor.is_neg())
        ):
            copied = of_tensor(base, memo).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        else:
            is_plain = tensor.is_leaf and not isinstance(tensor, Parameter)
            copied = copy.deepcopy(tensor if is_plain else tensor.detach(), memo)
        memo[id(tensor)] = copied
    return memo[id(tensor)]


def of(arguments: Any) -> Any:
    with _Copying():
        return copy.deepcopy(arguments)


class _Copying(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (of_tensor if function is Tensor.__deepcopy__ else function)(*args, **(kwargs or {}))
