"""One projection of all experts: quantized linear layers of one kind, with their buffers stacked."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from torchweld import _compat
from torchweld._checkpoint import skipped_inputs
from torchweld._checkpoint.rounding import Quantized
from torchweld._compat import modules
from torchweld._ops import experts
from torchweld._ops.fixed_buffers import FixedBuffers
from torchweld._ops.functional import quantize
from torchweld._ops.state_dicts import State
from torchweld._ops.weight_only import WeightOnlyLinear
from torchweld.nn import QuantLinear
from torchweld.ops import Quant


class Stack(FixedBuffers):
    """Each buffer has the name and layout that it has in the linear layer, under a first axis of experts."""

    like: Any  # that layer, with no buffers
    weight: Tensor  # these three where inputs are quantized too
    weight_scale: Tensor
    input_scale: Tensor

    def __init__(self, like: Quantized, count: int) -> None:
        """It holds no values until each expert is `put`."""
        super().__init__()
        _check_supported(like)
        self.count, self.kind, self._skipped_inputs = count, _kind(like), skipped_inputs.noted(like)
        for name, buffer in modules.buffers_of(like).items():
            self.register_buffer(name, None if buffer is None else buffer.new_empty((count, *buffer.shape)))
        vars(self)["like"] = modules.with_buffers(like, dict.fromkeys(modules.buffers_of(like)))

    def expert(self, index: int) -> Quantized:
        """A linear layer on this stack's memory."""
        buffers = modules.buffers_of(self).items()
        return modules.with_buffers(self.like, {name: None if each is None else each[index] for name, each in buffers})

    def put(self, index: int, layer: Quantized) -> None:
        _check_supported(layer)
        if _kind(layer) != self.kind:
            raise ValueError(f"the first expert is {self.kind}, but this one is {_kind(layer)}")
        for name, buffer in self.named_buffers():
            buffer[index] = _compat.own_buffer(layer, name)

    def _state_problems(self, state: State, prefix: str) -> Iterator[str]:
        yield from self.expert(0)._state_problems(state, prefix)  # noqa: SLF001
        scales = state.get(key := f"{prefix}input_scale")
        if isinstance(scales, Tensor) and not scales.is_meta and (scales == 0).any():
            yield f"{key} must hold positive, finite floats"

    def extra_repr(self) -> str:
        return f"{self.count} x ({self.expert(0).extra_repr()})"


def _check_supported(layer: Quantized) -> None:
    if lack := _lack(layer):
        raise ValueError(f"torchweld does not run experts {lack}")


def _lack(layer: Quantized) -> str | None:
    if isinstance(layer, WeightOnlyLinear):
        return None if layer.order is None else "in activation order, or in groups that are no multiple of 16"
    if hasattr(layer, "_scale_ub"):
        return "with an upper bound on the scales of their inputs"
    return "with one dynamic scale for a whole input" if layer._input_quant.per_tensor else None


def _kind(layer: Quantized) -> str:
    """Equal for layers that can share a stack or a launch."""
    parts = [f"{name} {list(each.shape)} in {each.dtype}" for name, each in layer.named_buffers()]
    quant = vars(layer._input_quant) if isinstance(layer, QuantLinear) else {}
    return f"({', '.join([layer.extra_repr(), *parts, *(name for name, each in quant.items() if each is True)])})"


def multiply(x: Tensor, chosen: Tensor, stacks: Sequence[Stack]) -> list[Tensor]:
    """For each stack, [rows * choices, channels]: each row of `x` by the experts in its row of `chosen`."""
    first = stacks[0]
    like, is_static = first.like, getattr(first, "input_scale", None) is not None
    if (torch.is_grad_enabled() and x.requires_grad) or _compat.in_function_transform():
        return [_by_layers(x, chosen, each) for each in stacks]
    if len(stacks) > 1 and (is_static or first.kind != stacks[1].kind):
        return [multiply(x, chosen, [each])[0] for each in stacks]
    if isinstance(like, WeightOnlyLinear):
        parts: Any = [(getattr(each, like._codes_name), each.scales, each.zeros, each.global_scale) for each in stacks]
        return experts.multiply(x, chosen, None, parts, x.dtype, like.format.codes, like._group_size, 1)
    block_rows, group_size = like.block_size or (like.out_features if first.weight_scale[0].numel() == 1 else 1, 0)
    shape = first.count, -(-like.out_features // block_rows), -1
    parts = [(each.weight, each.weight_scale.view(shape), None, None) for each in stacks]
    if is_static:  # each expert has its own scale, so each pair has its own codes
        scale = first.input_scale.view(-1)[chosen.clamp(0, first.count - 1)]
        rows, chosen, scale = (
            (x[:, None].float() / scale[..., None]).flatten(0, 1),
            chosen.reshape(-1, 1),
            scale.view(-1, 1),
        )
        codes, _ = quantize(rows, Quant(first.weight.dtype, scale=scale.new_ones(1)))
    else:
        codes, scale = quantize(x, like._input_quant)
    return experts.multiply(codes, chosen, scale, parts, x.dtype, None, group_size, block_rows)


def _by_layers(x: Tensor, chosen: Tensor, stack: Stack) -> Tensor:
    """The linear layers have derivatives, which the op has not."""
    ids = chosen.flatten()
    result = x.new_zeros((len(ids), stack.like.out_features))
    for index in sorted(set(ids.tolist()).intersection(range(stack.count))):
        (pairs,) = torch.where(ids == index)
        result = result.index_copy(0, pairs, stack.expert(index)(x[pairs // chosen.shape[1]]).to(x.dtype))
    return result
