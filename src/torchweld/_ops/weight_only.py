"""A linear layer whose weight is quantized and whose input is not."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from torchweld import _compat
from torchweld._ir.formats import BITS, LAYOUT, SMALLEST_GROUP, Unpacked, WeightFormat
from torchweld._ir.specs import FP8, Linear, LinearOp, Weight
from torchweld._ops import eager
from torchweld._ops.checks import check_operand, check_shape
from torchweld._ops.linear_family import LINEAR, check_scales
from torchweld._ops.quantized_layer import WeightAsValues
from torchweld._ops.state_dicts import State
from torchweld._reference import packing, weights

_PARTS = ("scales", "zeros", "global_scale")
_CODES_AT_ONCE = 1 << 24  # bounds the temporaries of packing
_FP8_NAN = 0x7F


class WeightOnlyLinear(WeightAsValues):
    """The name of the buffer that holds the codes gives their format and layout, as in `int4_g128_v1`.

    Groups that are out of order, or of a size that the kernel does not take, are sorted and padded to one size.
    `order` then holds the input for each column.
    """

    scales: Tensor
    zeros: Tensor | None
    global_scale: Tensor | None
    order: Tensor | None

    def __init__(self, weight: Unpacked, bias: Tensor | None = None) -> None:
        super().__init__()
        _check(weight)
        self.format, self._has_g_idx = weight.format, weight.g_idx is not None
        self.out_features, self.in_features = weight.codes.shape
        order, groups = _order(weight), weight.scales.shape[1]
        depth = self.in_features if order is None else len(order)
        self._group_size = 0 if groups == 1 else self.format.group_size if order is None else depth // groups
        self._codes_name = f"{self.format.codes}_g{self._group_size}_{LAYOUT}"
        words = packing.words_in_row(depth, BITS[self.format.codes])
        self.register_buffer(self._codes_name, weight.codes.new_empty((self.out_features, words), dtype=torch.int32))
        for name in _PARTS:
            part = getattr(weight, name)
            self.register_buffer(name, None if part is None else part.new_empty(part.shape))
        self.register_buffer("order", order)
        self.bias = None if bias is None else torch.nn.Parameter(bias.detach(), requires_grad=False)
        self._write(weight)

    @property
    def _codes(self) -> Tensor:
        return _compat.own_buffer(self, self._codes_name)

    def unpacked(self) -> Unpacked:
        """What it was made from."""
        parts, g_idx = (self.scales, self.zeros, self.global_scale), None
        depth = self.in_features if self.order is None else len(self.order)
        codes = packing.unpacked(self._codes, BITS[self.format.codes], depth)
        if self.order is not None:
            columns = packing.columns_of_inputs(self.order, self.in_features)
            codes = codes[:, columns]
            g_idx = (columns // (self._group_size or depth)).int() if self._has_g_idx else None
        codes = codes.contiguous()
        return Unpacked(self.format, codes.view(FP8) if self.format.codes == "fp8" else codes, *parts, g_idx)

    def store_(self, weight: Unpacked) -> None:
        """Writes a weight of the same format, shape and `g_idx` to the same memory."""
        _check(weight)
        own = _summary(self.format, (self.out_features, self.in_features), self)
        if (given := _summary(weight.format, tuple(weight.codes.shape), weight)) != own:
            raise ValueError(f"the layer holds {own}, but the weight is {given}")
        order = _order(weight)
        if (order is None) != (self.order is None) or (
            order is not None and self.order is not None and not torch.equal(order.to(self.order.device), self.order)
        ):
            raise ValueError("the weight's g_idx is not the layer's")
        self._write(weight)

    @torch.no_grad()
    def _write(self, weight: Unpacked) -> None:
        for name in _PARTS:
            if (part := getattr(self, name)) is not None:
                part.copy_(getattr(weight, name))
        step = max(_CODES_AT_ONCE // self.in_features, 1)
        for top in range(0, self.out_features, step):
            codes = weight.codes[top : top + step].view(torch.uint8).to(self._codes.device)
            if self.format.codes == "fp8" and self.scales.itemsize > 1:
                # The kernel reads this code as a number, so the scales of its row pass the NaN on.
                has_nan = (codes & _FP8_NAN == _FP8_NAN).any(1, keepdim=True)
                self.scales[top : top + step].masked_fill_(has_nan, torch.nan)
            codes = codes if self.order is None else packing.gathered(codes, self.order)
            self._codes[top : top + step].copy_(packing.packed(codes, BITS[self.format.codes]))

    def forward(self, x: Tensor) -> Tensor:
        if x.dim() == 0 or x.shape[-1] != self.in_features:
            raise ValueError(f"the layer takes {self.in_features} features, but the input has shape {list(x.shape)}")
        if torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        rows, bias = x.reshape(-1, self.in_features), None if self.bias is None else self.bias.to(x.dtype)
        rows = rows if self.order is None else packing.gathered(rows, self.order)
        parts = (self._codes, self.scales, self.zeros, self.global_scale)
        return _linear(rows, parts, bias, self.format.codes, self._group_size).view(*x.shape[:-1], self.out_features)

    def _state_problems(self, state: State, prefix: str) -> Iterator[str]:
        """The parts of a weight have a meaning only together, and in their own dtypes."""
        own = dict(self.named_buffers(prefix[:-1], recurse=False, remove_duplicate=False))
        given = [key for key in state if key.startswith(prefix) and key != f"{prefix}bias"]
        if given and set(given) != set(own):
            yield f"it has {', '.join(given)}, but the layer's format and layout need {', '.join(own)}"
        for key in own.keys() & given:
            if isinstance(state[key], Tensor) and state[key].dtype != own[key].dtype:
                yield f"{key} is {state[key].dtype}, but needs {own[key].dtype}, and a cast may change the weight"
        scales = state.get(key := f"{prefix}scales")
        if isinstance(scales, Tensor) and scales.itemsize == 1 and not scales.is_meta and scales.float().isnan().any():
            yield f"{key} holds NaN, which the kernel would read as a number"

    def extra_repr(self) -> str:
        groups = f"groups of {self.format.group_size}" if self.format.group_size else "a scale for each channel"
        return f"{self.in_features}, {self.out_features}, bias={self.bias is not None}, {self.format.codes}, {groups}"


def _check(weight: Unpacked) -> None:
    codes = weight.codes
    if codes.dim() != 2 or not codes.numel():
        raise ValueError(f"codes must be a matrix that is not empty, but have shape {list(codes.shape)}")
    check_scales(Weight(*weight[1:5]), weight.format, codes.shape[1])
    check_operand("codes", codes, (FP8 if weight.format.codes == "fp8" else torch.uint8,), codes)
    if weight.g_idx is not None:
        check_operand("g_idx", weight.g_idx, (torch.int32, torch.int64), codes)
        check_shape("g_idx", weight.g_idx, codes.shape[1:])


def _summary(format: WeightFormat, shape: tuple[int, ...], holder: Any) -> str:
    parts = [f"{name} in {part.dtype}" for name in _PARTS if (part := getattr(holder, name)) is not None]
    return f"{format.codes} {list(shape)} with group size {format.group_size} and {', '.join(parts)}"


def _order(weight: Unpacked) -> Tensor | None:
    (_, depth), groups, g_idx = weight.codes.shape, weight.scales.shape[1], weight.g_idx
    if g_idx is None:
        if groups == 1 or weight.format.group_size % SMALLEST_GROUP == 0:
            return None
        g_idx = torch.arange(depth, device=weight.codes.device) // weight.format.group_size
    if len(bad := g_idx[(g_idx < 0) | (g_idx >= groups)]):
        raise ValueError(f"g_idx holds {int(bad[0])}, but the groups run from 0 to {groups - 1}")
    return packing.order_by_group(g_idx, groups)


def _linear_op(
    x: Any, codes: Any, scales: Any, zeros: Any, global_scale: Any, bias: Any, format: str, group_size: int
) -> LinearOp[Any]:
    return LinearOp(Linear(x, [Weight(codes, scales, zeros, global_scale, bias)], format, group_size))


def _linear(x: Tensor, parts: tuple[Any, ...], bias: Tensor | None, format: str, group_size: int) -> Tensor:
    if _compat.in_function_transform():
        spec = _linear_op(x, *parts, bias, format, group_size).producer  # type: ignore[call-arg]
        return weights.product(spec, spec.weights[0])
    if torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
        return _WithGradients.apply(x, bias, format, group_size, *parts)
    return eager.call(LINEAR, _linear_op, [x, *parts, bias], format, group_size)[0]


class _WithGradients(torch.autograd.Function):
    """For the input and the bias. It saves the codes and not their values, so training keeps the model small."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, format: str, group_size: int, *parts: Any) -> Tensor:
        ctx.save_for_backward(*parts)
        ctx.format, ctx.group_size, ctx.depth = format, group_size, x.shape[1]
        tensors = [x.detach(), *parts, None if bias is None else bias.detach()]
        return eager.call(LINEAR, _linear_op, tensors, format, group_size)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight = weights.unpacked(Weight(*ctx.saved_tensors), WeightFormat(ctx.format, ctx.group_size), ctx.depth)
        grad_x = grad @ weights.dequantized(weight).to(grad.dtype) if ctx.needs_input_grad[0] else None
        return grad_x, grad.sum(0) if ctx.needs_input_grad[1] else None, *[None] * 6
