"""A base for modules whose buffers are codes and scales."""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

# Where each one-element buffer went, for as long as another module still holds the original.
_moved = WeakIdKeyDictionary()


class FixedBuffers(torch.nn.Module):
    """`model.half()` and its kin leave the buffers' dtypes alone, and `model.to(device)` keeps shared scales shared."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def convert(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            if not any(tensor is buffer for buffer in self._buffers.values()):
                return result
            if result.dtype != tensor.dtype:
                result = tensor.to(result.device)
            return _once(tensor, result) if result is not tensor and tensor.numel() == 1 else result

        return super()._apply(convert, recurse)


def _once(original: Tensor, result: Tensor) -> Tensor:
    earlier = _moved.get(original)
    if earlier is not None and earlier.device == result.device and (result.is_meta or torch.equal(earlier, result)):
        return earlier
    _moved[original] = result
    return result
