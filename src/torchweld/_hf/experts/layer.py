"""A quantized experts layer."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from torchweld._checkpoint import rounding
from torchweld._checkpoint.schemes import AnyScheme
from torchweld._compat import hf, modules
from torchweld._hf.experts import stacked
from torchweld._hf.experts.stack import Stack, multiply
from torchweld._hf.loading import linears
from torchweld._ops import experts_sort
from torchweld._ops.experts import Routing

Expert = Mapping[str, tuple[str, Callable[[], rounding.Quantized]]]  # by projection: a name for errors, and its maker


class QuantExperts(Module):
    """Has all attributes of the layer that it replaces, biases included, but a `Stack` for each projection.

    So that layer's activation runs on it.
    """

    down_proj: Stack

    def __init__(self, source: Any, stacks: Mapping[str, Stack]) -> None:
        super().__init__()
        weights = stacked.projections(source)
        modules.take_over(self, source, without=weights)
        self.weight_shapes = {name: getattr(source, name).shape for name in weights}
        self._source_class, self._has_plain_gate = type(source), hf.has_plain_gate(source)
        for name, stack in stacks.items():
            self.add_module(name, stack.train(source.training))

    def forward(self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        order = experts_sort.sort(top_k_index, self.down_proj.count)
        stacks = [self.gate_proj, self.up_proj] if self.has_gate else [self.up_proj]
        biases, down_bias = stacked.biases(self)
        products = multiply(hidden_states, stacks, biases, Routing(top_k_index, order))
        activated = stacked.activated(self, self._source_class, self._has_plain_gate, products)
        (total,) = multiply(activated, [self.down_proj], [down_bias], Routing(top_k_index, order, top_k_weights, True))
        return total.to(hidden_states.dtype)

    def stacks(self) -> dict[str, Stack]:
        return {name: each for name, each in self.named_children() if isinstance(each, Stack)}

    def stacks_of(self, weight: str) -> list[Stack]:
        """Those that stand for a stacked `weight` of the replaced layer."""
        return [getattr(self, name) for name in stacked.projections(self)[weight]]

    def requantize_(self, weight: str, values: Tensor) -> None:
        """Rounds new `values` of a stacked `weight` to the stacks' own format, in their memory."""
        for index, matrix in enumerate(values):
            for name, rows in stacked.split(self, weight, matrix).items():
                rounding.requantize_(getattr(self, name).expert(index), rows)


def has_quantized_experts(model: Module) -> bool:
    return any(isinstance(layer, QuantExperts) for layer in model.modules())


def stacks_from(experts: Iterable[Expert], count: int) -> dict[str, Stack]:
    """Makes one linear layer at a time, so that no second copy builds up."""
    stacks: dict[str, Stack] = {}
    for index, expert in enumerate(experts):
        for projection, (name, make) in expert.items():
            layer = make()
            try:
                if not index:
                    stacks[projection] = Stack(layer, count)
                stacks[projection].put(index, layer)
            except ValueError as error:
                raise ValueError(f"{name} cannot be used: {error}") from None
    return stacks


def quantized(
    source: Module, weight: str, matrices: Iterable[Tensor], scheme: AnyScheme, device: torch.device
) -> dict[str, Stack]:
    """`matrices` are the experts of the stacked `weight` of `source`."""

    def expert(matrix: Tensor) -> Expert:
        return {
            name: (weight, lambda rows=rows: linears.from_values([(0, rows)], rows.shape, None, scheme, device))
            for name, rows in stacked.split(source, weight, matrix).items()
        }

    return stacks_from(map(expert, matrices), len(source.get_parameter(weight)))
