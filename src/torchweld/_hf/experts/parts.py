"""The part of an experts layer that one rank holds: some columns of every expert, or some whole experts."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchweld._checkpoint.shards import Cut
from torchweld._hf.experts import stacked
from torchweld._hf.experts.stacked import DOWN

_ATTRIBUTE = "_torchweld_part"


@dataclass(frozen=True)
class Part:
    experts: range
    columns: range  # of the activation between the two matmuls
    count: int  # of all experts
    width: int  # of the whole activation

    def cut(self, projection: str) -> Cut:
        """Of that projection's matrix [out features, in features]."""
        return Cut(int(projection == DOWN), self.columns.start, len(self.columns), self.width)

    def own_columns(self, layer: Any, name: str, values: Tensor) -> Tensor:
        """`values` are those of the stacked parameter `name`, for one expert or for several."""
        start, length = self.columns.start, len(self.columns)
        if length == self.width:
            return values
        if name == f"{DOWN}_bias":  # it counts once
            return torch.zeros_like(values) if start else values
        axis = -1 if name.endswith("_bias") or (name == DOWN) != layer.is_transposed else -2
        if name == DOWN or not layer.has_gate:
            return values.narrow(axis, start, length)
        if layer.is_concatenated:
            return torch.cat([half.narrow(axis, start, length) for half in values.chunk(2, axis)], axis)
        return values.narrow(axis, 2 * start, 2 * length)

    def take(self, layer: Any, name: str, whole: Tensor) -> Tensor:
        """Of the whole stacked parameter `name`."""
        return self.own_columns(layer, name, whole[self.experts.start : self.experts.stop])


def of(layer: Any) -> Part:
    """All of a layer that is not split."""
    if is_split(layer):
        return vars(layer)[_ATTRIBUTE]
    count, width = layer.down_proj.shape[0], layer.down_proj.shape[1 if layer.is_transposed else 2]
    return Part(range(count), range(width), count, width)


def is_split(layer: Any) -> bool:
    return _ATTRIBUTE in vars(layer)


def keep(layer: Any, part: Part, stand_ins: set[str]) -> None:
    """Narrows the parameters of `layer`. Those in `stand_ins` have no values yet, and take no memory."""
    for name, parameter in layer.named_parameters(recurse=False):
        if name in stand_ins:
            parameter.data = parameter.data[tuple(map(slice, part.take(layer, name, parameter.to("meta")).shape))]
        else:
            parameter.data = part.take(layer, name, parameter.data).clone(memory_format=torch.contiguous_format)
    layer.num_experts = len(part.experts)
    vars(layer)[_ATTRIBUTE] = part


def takers(prefix: str, module: Any) -> dict[str, Callable[[Tensor], Tensor]]:
    """If `module` is a split experts layer: for each of its parameters, what takes this rank's part of a whole one."""
    if not is_split(module):
        return {}
    names = [name + ending for name in stacked.projections(module) for ending in ("", "_bias")]
    return {f"{prefix}.{name}": functools.partial(of(module).take, module, name) for name in names}
