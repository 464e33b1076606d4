"""Splits experts layers among ranks. Every rank routes all tokens, and the ranks add up their results."""

import functools
import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from torchweld._checkpoint.schemes import AnyScheme, WeightOnly
from torchweld._compat import hf
from torchweld._hf.experts import parts, stacked
from torchweld._hf.experts.parts import Part

_ALIGNMENT = 16  # columns, so that rows of codes start where tensor cores can read them


def choose_part(name: str, layer: Any, scheme: AnyScheme | None, rank: int, size: int) -> Part:
    """`scheme` is that of the down projection. A split by width loads the ranks evenly, however tokens are routed."""
    whole, unit = parts.of(layer), math.lcm(_ALIGNMENT, *_under_one_scale(scheme))
    count, width, share = whole.count, whole.width, whole.width // size
    by_width = [Part(whole.experts, range(each * share, (each + 1) * share), count, width) for each in range(size)]
    if width % (size * unit) == 0 and _acts_on_each_column(layer, by_width):
        return by_width[rank]
    if count < size:
        raise ValueError(
            f"tensor_parallel_size={size} cannot split {name}: it has only {count} experts, "
            f"and their width of {width} does not split into {size} multiples of {unit}"
        )
    return Part(range(rank * count // size, (rank + 1) * count // size), whole.columns, count, width)


def _under_one_scale(scheme: AnyScheme | None) -> tuple[int, ...]:
    if isinstance(scheme, WeightOnly):
        return (scheme.format.group_size or 1,)
    return scheme.block if scheme and scheme.block else ()


def _acts_on_each_column(layer: Any, by_width: list[Part]) -> bool:
    """Whether the activation of the parts is that of the whole, which a norm's would not be."""
    activate = functools.partial(hf.apply_gate, type(layer), layer) if layer.has_gate else layer.act_fn
    bias = f"{next(iter(stacked.projections(layer)))}_bias"  # which is laid out as the products are
    products = torch.arange(by_width[0].width * (1.0 + layer.has_gate), device="cpu")[None].sqrt().sin()
    try:
        joined = torch.cat([activate(part.own_columns(layer, bias, products)) for part in by_width], 1)
        return torch.allclose(joined, activate(products), rtol=1e-4, atol=1e-6)
    except RuntimeError:  # it has a weight for each column
        return False


def route_to_own_experts(layer: Module) -> None:
    """Does nothing if the rank holds a part of every expert."""
    if len((part := parts.of(layer)).experts) < part.count:
        layer.register_forward_pre_hook(functools.partial(_own_choices, part.experts.start, len(part.experts)))


def _own_choices(first: int, count: int, layer: Module, inputs: tuple[Tensor, Tensor, Tensor]) -> tuple[Tensor, ...]:
    """A choice of another rank's expert becomes one of no expert, as transformers spells that."""
    hidden_states, chosen, weights = inputs
    is_foreign = (chosen < first) | (chosen >= first + count)
    return hidden_states, (chosen - first).masked_fill(is_foreign, count), weights.masked_fill(is_foreign, 0)
