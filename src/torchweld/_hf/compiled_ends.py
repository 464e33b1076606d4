"""Compiles what a decoder does to its hidden states outside its layers, such as the final norm and the head."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.nn import Module, ModuleDict, ModuleList
from transformers import PreTrainedModel

from torchweld._compat.compiler import maybe_mark_dynamic
from torchweld._compiler import report as _report
from torchweld._compiler.backend import isolation
from torchweld._hf.compiled_layers import Backend
from torchweld._hf.decoder import rerouted


def _run_module(module: Module, rows: Tensor) -> Any:
    return type(module).forward(module, rows)


class CompiledEnds:
    """Each module gets one graph, which serves every token count."""

    def __init__(self, model: PreTrainedModel, layers: Sequence[Module], backend: Backend) -> None:
        self.missed: list[_report.Remark] = []
        named = dict(_beside(model, "", set(layers), model.get_output_embeddings()))
        self._modules = list(named.values())
        self._compiled = [
            torch.compile(
                isolation.fresh_copy(_run_module),
                backend=functools.partial(_compile, backend, name, self.missed),
                fullgraph=True,
            )
            for name in named
        ]

    def in_use(self) -> contextlib.AbstractContextManager[None]:
        return rerouted(self._modules, self._forward)

    def _forward(self, index: int, /, *args: Any, **kwargs: Any) -> Any:
        module = self._modules[index]
        match args:
            case [Tensor() as states] if states.dim() >= 3 and states.is_floating_point() and not kwargs:
                count = states.shape[0] * states.shape[1]
                rows = states.reshape(count, 1, *states.shape[2:])
                # Dynamo treats a size of 1 apart, and guards on strides.
                rows = torch.cat([rows, rows]) if count == 1 else rows.contiguous().view(-1).view(rows.shape)
                maybe_mark_dynamic(rows, 0)
                return self._compiled[index](module, rows)[:count, 0].unflatten(0, states.shape[:2])
        return type(module).forward(module, *args, **kwargs)


def _beside(parent: Module, prefix: str, layers: set[Module], head: Module) -> Iterator[tuple[str, Module]]:
    """The largest modules that hold no layer. The head stands alone, since a hook chooses its rows."""
    for name, child in parent.named_children():
        inside = set(child.modules())
        is_container = isinstance(child, ModuleList | ModuleDict) or inside & layers or head in inside
        if child is head or not is_container:
            yield prefix + name, child
        elif child not in layers:
            yield from _beside(child, f"{prefix}{name}.", layers, head)


def _compile(
    backend: Backend, name: str, missed: list[_report.Remark], module: GraphModule, inputs: list[Any]
) -> Callable[..., Any]:
    with _report.collecting() as report:
        compiled = backend(module, inputs)
    missed += _report.inside(name, report.missed)
    return compiled
