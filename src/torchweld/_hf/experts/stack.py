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
from torchweld._ops.experts import Routing
from torchweld._ops.fixed_buffers import FixedBuffers
from torchweld._ops.functional import quantize
from torchweld._ops.state_dicts import State
from torchweld._ops.weight_only import WeightOnlyLinear
from torchweld._reference import experts as reference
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


def multiply(x: Tensor, stacks: Sequence[Stack], biases: Sequence[Tensor | None], routing: Routing) -> list[Tensor]:
    """For each stack, [pairs, channels]: each pair's row of `x` by its expert. With factors, the tokens' sums."""
    first, chosen = stacks[0], routing.chosen
    like, is_static = first.like, getattr(first, "input_scale", None) is not None
    if _have_derivatives(x, routing.factors, *biases):
        return [_differentiable(x, each, bias, routing) for each, bias in zip(stacks, biases, strict=True)]
    if len(stacks) > 1 and (is_static or first.kind != stacks[1].kind):
        return [multiply(x, [each], [bias], routing)[0] for each, bias in zip(stacks, biases, strict=True)]
    if isinstance(like, WeightOnlyLinear):
        parts: Any = [
            (getattr(each, like._codes_name), each.scales, each.zeros, each.global_scale, bias)
            for each, bias in zip(stacks, biases, strict=True)
        ]
        return experts.multiply(x, None, routing, parts, x.dtype, like.format.codes, like._group_size)
    block_rows, group_size = like.block_size or (like.out_features if first.weight_scale[0].numel() == 1 else 1, 0)
    shape = first.count, -(-like.out_features // block_rows), -1
    parts = [
        (each.weight, each.weight_scale.view(shape), None, None, bias)
        for each, bias in zip(stacks, biases, strict=True)
    ]
    if is_static:  # each expert has its own scale, so each pair has its own codes
        scale = first.input_scale.view(-1)[chosen.clamp(0, first.count - 1)]
        rows = (x.unflatten(0, chosen.shape) if routing.per_pair else x[:, None]).float() / scale[..., None]
        codes, _ = quantize(rows.flatten(0, 1), Quant(first.weight.dtype, scale=scale.new_ones(1)))
        scale, routing = scale.view(-1, 1), Routing(chosen, routing.order, routing.factors, per_pair=True)
    else:
        codes, scale = quantize(x, like._input_quant)
    return experts.multiply(codes, scale, routing, parts, x.dtype, None, group_size, block_rows)


def _have_derivatives(*tensors: Tensor | None) -> bool:
    needed = [each is not None and each.requires_grad for each in tensors]
    return (torch.is_grad_enabled() and any(needed)) or _compat.in_function_transform()


def _differentiable(x: Tensor, stack: Stack, bias: Tensor | None, routing: Routing) -> Tensor:
    """The op has no derivative, so it does only what needs none."""
    ids = routing.chosen.reshape(-1, 1)
    if _have_derivatives(x):
        result = _by_layers(x, ids.flatten(), 1 if routing.per_pair else routing.chosen.shape[1], stack)
    else:
        (result,) = multiply(x, [stack], [None], Routing(routing.chosen, routing.order, None, routing.per_pair))
    if bias is not None:
        rows = bias[ids.flatten().clamp(0, stack.count - 1)].to(result.dtype)
        result = result + rows.masked_fill((ids < 0) | (ids >= stack.count), 0)
    return result if routing.factors is None else reference.weighted_sum(result, routing.factors)


def _by_layers(x: Tensor, ids: Tensor, sharing: int, stack: Stack) -> Tensor:
    result = x.new_zeros((len(ids), stack.like.out_features))
    for index in sorted(set(ids.tolist()).intersection(range(stack.count))):
        (pairs,) = torch.where(ids == index)
        result = result.index_copy(0, pairs, stack.expert(index)(x[pairs // sharing]).to(x.dtype))
    return result
