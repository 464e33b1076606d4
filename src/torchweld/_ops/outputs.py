"""The outputs of an op that ends in rows: the value, the sum and what an epilogue stores."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchweld import _compat
from torchweld._ir.operands import Operand
from torchweld._ir.specs import ACTIVATION_DTYPES, Epilogue, Pad, Quantize
from torchweld._ops.checks import check_operand


def _like_rows(dtype: torch.dtype, like: Tensor, shape: Sequence[int]) -> Tensor:
    return like.new_empty(shape, dtype=dtype)


def _scales(quant: Quantize[Any], like: Tensor, shape: Sequence[int]) -> Tensor:
    if quant.granularity == "tensor":
        return like.new_empty((1,), dtype=quant.scale_dtype)
    tokens, size, step = math.prod(shape[:-1]), quant.group_size, quant.column_alignment
    sizes = (tokens, (shape[-1] + size - 1) // size if size else 1)
    if step:
        return like.new_empty_strided(sizes, (1, (tokens + step - 1) // step * step), dtype=quant.scale_dtype)
    return like.new_empty(sizes, dtype=quant.scale_dtype)


def _padded(pad: Pad, like: Tensor, shape: Sequence[int]) -> Tensor:
    return like.new_empty((*shape[:-1], shape[-1] + pad.count), dtype=pad.padded_dtype)


# An epilogue's outputs that are not shaped like the rows.
_OTHER_SHAPES: dict[str, Callable[[Any, Tensor, Sequence[int]], Tensor]] = {"scales": _scales, "padded": _padded}


def _dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    if len(shape) == 3:
        return shape[1] * shape[2], shape[2], 1
    return tuple([math.prod(shape[axis + 1 :]) for axis in range(len(shape))])


def check_epilogue(epilogue: Epilogue | None, like: Tensor) -> None:
    if isinstance(epilogue, Quantize) and epilogue.operand is not None:
        name = "scale" if epilogue.granularity == "static" else "scale_ub"
        check_operand(name, epilogue.operand, (*ACTIVATION_DTYPES, torch.float64), like)
        if epilogue.operand.numel() != 1:
            raise ValueError(f"{name} must have shape [1], but has {list(epilogue.operand.shape)}")


def names(epilogue: Epilogue | None, store_value: bool, has_sum: bool = False) -> list[str]:
    of_epilogue = [] if epilogue is None else list(epilogue.outputs())
    return ["value"] * (store_value or epilogue is None) + ["residual"] * has_sum + of_epilogue


class Outputs:
    """Allocates them. `dtypes` are those of the value, of any `residual`, and of outputs that come after the rest."""

    def __init__(self, epilogue: Epilogue | None, store_value: bool, **dtypes: torch.dtype) -> None:
        order = names(epilogue, store_value, "residual" in dtypes)
        order += [name for name in dtypes if name not in ("value", "residual")]
        dtypes |= {} if epilogue is None else epilogue.outputs()
        # A kernel finds them at the end of its tensors.
        self.operands = {name: Operand(index, dtypes[name]) for index, name in enumerate(order, -len(order))}
        self._has_token_scales = (
            isinstance(epilogue, Quantize) and epilogue.granularity == "token" and not epilogue.column_alignment
        )
        self._makers = [
            functools.partial(_OTHER_SHAPES[name], epilogue)
            if name in _OTHER_SHAPES
            else functools.partial(_like_rows, dtypes[name])
            for name in order
        ]

    def __call__(self, like: Tensor, shape: Sequence[int]) -> list[Tensor]:
        """On the device of `like`, for rows of `shape`."""
        return [make(like, shape) for make in self._makers]

    def on(self, device: torch.device) -> Callable[[Tensor, tuple[int, ...], int], list[Tensor]]:
        """The same for a plan, in less time. It also takes the number of rows, which is not 0."""
        empty, has_token_scales = _compat.allocator(device), self._has_token_scales
        steps = [
            (name if name in _OTHER_SHAPES else None, operand.dtype, make)
            for (name, operand), make in zip(self.operands.items(), self._makers, strict=True)
        ]

        def allocate(like: Tensor, shape: tuple[int, ...], rows: int) -> list[Tensor]:
            strides, results = (shape[1], 1) if len(shape) == 2 else _dense_strides(shape), []
            for name, dtype, make in steps:
                if name is None:
                    results.append(empty(shape, strides, dtype))
                elif has_token_scales and name == "scales":
                    results.append(empty((rows, 1), (1, 1), dtype))
                else:
                    results.append(make(like, shape))
            return results

        return allocate
