"""Compiles a repeated decoder layer once, without losing the add + norm that spans two layers.

A layer ends in `residual + branch`, and the next begins with a norm of that sum. So the compiled
function takes the two terms, adds them itself, and returns the terms of its own last add.
"""

import contextlib
import dataclasses
import functools
import operator
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.nn import Module
from torch.utils._pytree import tree_leaves

from torchweld import _report
from torchweld._backend import isolation
from torchweld._models.anatomy import Anatomy, Sealed, rerouted
from torchweld._models.cache import BatchCache

Backend = Callable[[GraphModule, list[Any]], Callable[..., Any]]

_GRAPHS_PER_LAYER = 8  # room for models whose layers all differ


def _run_layer(layer: Module, terms: tuple[Tensor, ...], args: list[Any], kwargs: dict[str, Any]) -> Any:
    hidden_states = terms[0] if len(terms) == 1 else terms[0] + terms[1]
    return type(layer).forward(layer, hidden_states, *args, **kwargs)


class CompiledLayers:
    def __init__(self, anatomy: Anatomy, backend: Backend) -> None:
        self._anatomy = anatomy
        self._ran: list[_report.Report] = []
        self._reports: list[dict[int, _report.Report]] = [{} for _ in anatomy.layers]
        # No reference to `self` goes in: Dynamo holds on to a backend for good.
        layer_backend = functools.partial(_compile, backend, anatomy.chained, self._ran)
        self._compiled = torch.compile(isolation.fresh_copy(_run_layer), backend=layer_backend, fullgraph=True)

    @contextlib.contextmanager
    def in_use(self, cache: BatchCache, varying_sizes: Sequence[int] = ()) -> Iterator[None]:
        """Inside the block the model runs compiled layers. Axes of `varying_sizes` compile as dynamic."""
        layers = self._anatomy.layers
        with (
            rerouted(layers, functools.partial(self._forward, cache, varying_sizes)),
            isolation.allowing_graphs(_GRAPHS_PER_LAYER * len(layers)),
        ):
            yield

    def _forward(
        self,
        cache: BatchCache,
        varying_sizes: Sequence[int],
        index: int,
        /,
        hidden_states: Tensor | Sealed,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if isinstance(hidden_states, Sealed):
            terms = hidden_states.terms
        elif self._anatomy.chained:
            # x + -0.0 is x to the bit, and lets the first layer share the others' graph.
            terms = (hidden_states, torch.full_like(hidden_states, -0.0))
        else:
            terms = (hidden_states,)
        own = cache.layers[index]
        layer_args = [own if argument is cache else argument for argument in args]
        layer_kwargs = {name: own if argument is cache else argument for name, argument in kwargs.items()}
        if varying_sizes:
            _mark_dynamic([terms, layer_args, layer_kwargs, vars(own)], varying_sizes)

        output = self._compiled(self._anatomy.layers[index], terms, layer_args, layer_kwargs)
        report = self._ran.pop()
        self._reports[index][id(report)] = report
        is_last = index == len(self._anatomy.layers) - 1
        return operator.add(*output.terms) if is_last and isinstance(output, Sealed) else output

    def report(self) -> _report.Report:
        """Covers each layer once, though prefill and decode are separate graphs of it."""
        merged = _report.Report()
        for name, reports in zip(self._anatomy.names, self._reports, strict=True):
            merged.fused += _in_layer(name, [report.fused for report in reports.values()])
            merged.missed += _in_layer(name, [report.missed for report in reports.values()])
        return merged


def _in_layer(name: str, graphs: list[list[_report.Remark]]) -> list[_report.Remark]:
    union: Counter[_report.Remark] = functools.reduce(operator.or_, map(Counter, graphs), Counter())
    return [dataclasses.replace(each, module=f"{name}.{each.module}".rstrip(".")) for each in union.elements()]


def _mark_dynamic(arguments: object, sizes: Sequence[int]) -> None:
    for tensor in tree_leaves(arguments):
        if isinstance(tensor, Tensor):
            for axis, size in enumerate(tensor.shape):
                if size in sizes:
                    torch._dynamo.maybe_mark_dynamic(tensor, axis)


def _compile(
    backend: Backend, chained: bool, ran: list[_report.Report], module: GraphModule, inputs: list[Any]
) -> Callable[..., Any]:
    returns_terms = chained and _return_terms_of_last_add(module)
    with _report.collecting() as report:
        compiled = backend(module, inputs)

    def run(*graph_inputs: Any) -> Any:
        outputs = compiled(*graph_inputs)
        ran.append(report)
        return (Sealed(*outputs),) if returns_terms else outputs

    return run


def _return_terms_of_last_add(module: GraphModule) -> bool:
    output = module.graph.output_node()
    match output.args[0]:
        case [Node(target=operator.add, args=(Node() as residual, Node() as branch)) as total]:
            examples = [node.meta["example_value"] for node in (residual, branch)]
            # Were a term written to after the add, its final value would not be the one that was added.
            if total.next is output and all(isinstance(example, Tensor) for example in examples):
                output.args = ((residual, branch),)
                module.graph.erase_node(total)
                module.recompile()
                return True
    return False
