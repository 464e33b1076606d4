"""Compiles a repeated decoder layer once, without losing the add + norm that spans two layers.

A layer ends in `residual + branch`, and the next begins with a norm of that sum. So the compiled
function takes the two terms, adds them itself, and returns the terms of its own last add. With several
ranks, the branch's all-reduce moves to the next layer too.
"""

import contextlib
import functools
import operator
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.nn import Module
from transformers import Cache
from transformers.cache_utils import LinearAttentionLayer

from torchweld._compat import tree_leaves
from torchweld._compat.compiler import maybe_mark_dynamic
from torchweld._compiler import report as _report
from torchweld._compiler.backend import isolation
from torchweld._hf.decoder import Decoder, LayerOutput, rerouted
from torchweld._hf.slots import OneLayer, without_index
from torchweld._hf.tensor_parallel import sums
from torchweld.distributed import all_reduce

Backend = Callable[[GraphModule, list[Any]], Callable[..., Any]]
Axes = Callable[[Tensor], list[int]]

_GRAPHS_PER_LAYER = 8  # room for models whose layers all differ


class _NoCache:
    """For a layer that is handed another's keys and values."""


def _added(terms: tuple[Tensor, ...], group: Any) -> Tensor:
    """With a `group`, the last term is this rank's part of a sum."""
    if len(terms) == 1:
        return terms[0]
    return terms[0] + (terms[1] if group is None else all_reduce(terms[1], group))


def _run_layer(layer: Module, terms: tuple[Tensor, ...], group: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    return type(layer).forward(layer, _added(terms, group), *args, **kwargs)


class CompiledLayers:
    def __init__(self, decoder: Decoder, backend: Backend, group: Any = None) -> None:
        """`group` is the process group of a model that is split."""
        self._decoder, self._group = decoder, group
        self._passes_partial = group is not None and decoder.chained  # until a layer shows otherwise
        self._ran: list[_report.Report] = []
        self._reports: list[dict[int, _report.Report]] = [{} for _ in decoder.layers]
        # No reference to `self` goes in: Dynamo holds on to a backend for good.
        layer_backend = functools.partial(_compile, backend, decoder.chained, group and group.group_name, self._ran)
        self._compiled = torch.compile(isolation.fresh_copy(_run_layer), backend=layer_backend, fullgraph=True)

    @contextlib.contextmanager
    def in_use(self, cache: Cache | None, varying: Axes | None = None) -> Iterator[None]:
        """Inside the block the model runs compiled layers. The `varying` axes of their inputs compile as dynamic."""
        layers = self._decoder.layers
        with (
            rerouted(layers, functools.partial(self._forward, cache, varying)),
            isolation.allowing_graphs(_GRAPHS_PER_LAYER * len(layers)),
        ):
            yield

    def _forward(
        self,
        cache: Cache | None,
        varying: Axes | None,
        index: int,
        /,
        hidden_states: Tensor | LayerOutput,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if isinstance(hidden_states, LayerOutput):
            terms, is_partial = hidden_states.terms, hidden_states.is_partial
        elif self._decoder.chained:
            # x + -0.0 is x to the bit, and lets the first layer share the others' graph.
            terms, is_partial = (hidden_states, torch.full_like(hidden_states, -0.0)), self._passes_partial
        else:
            terms, is_partial = (hidden_states,), False
        own = None if cache is None else cache.layers[index] if index < len(cache.layers) else _NoCache()
        given = OneLayer(own) if isinstance(own, LinearAttentionLayer) else own
        layer_args = [given if argument is cache else argument for argument in args]
        layer_kwargs = {name: given if argument is cache else argument for name, argument in kwargs.items()}
        if varying is not None:
            _mark_dynamic([terms, layer_args, layer_kwargs, own and vars(own)], varying)

        group = self._group if is_partial else None
        layer = self._decoder.layers[index]
        with contextlib.nullcontext() if given is own else without_index(layer):
            output = self._compiled(layer, terms, group, layer_args, layer_kwargs)
        report = self._ran.pop()
        if index == 0 and is_partial and not getattr(output, "is_partial", False):
            self._passes_partial = False  # so this graph will not run again
        else:
            self._reports[index][id(report)] = report
        if index == len(self._decoder.layers) - 1 and isinstance(output, LayerOutput):
            return _added(output.terms, self._group if output.is_partial else None)
        return output

    def report(self) -> _report.Report:
        """Covers each layer once, though prefill and decode are separate graphs of it."""
        merged = _report.Report()
        for name, reports in zip(self._decoder.names, self._reports, strict=True):
            merged.fused += _in_layer(name, [report.fused for report in reports.values()])
            merged.missed += _in_layer(name, [report.missed for report in reports.values()])
            merged.expected += _in_layer(name, [report.expected for report in reports.values()])
        return merged


def _in_layer(name: str, graphs: list[list[_report.Remark]]) -> list[_report.Remark]:
    union: Counter[_report.Remark] = functools.reduce(operator.or_, map(Counter, graphs), Counter())
    return _report.inside(name, union.elements())


def _mark_dynamic(arguments: object, varying: Axes) -> None:
    for tensor in tree_leaves(arguments):
        if isinstance(tensor, Tensor):
            for axis in varying(tensor):
                maybe_mark_dynamic(tensor, axis)


def _compile(
    backend: Backend,
    chained: bool,
    group_name: str | None,
    ran: list[_report.Report],
    module: GraphModule,
    inputs: list[Any],
) -> Callable[..., Any]:
    if group_name is not None:
        sums.postpone(module, group_name)
    returns_terms = chained and _return_terms_of_last_add(module)
    is_partial = returns_terms and _return_partial_term(module, group_name)
    with _report.collecting() as report:
        compiled = backend(module, inputs)

    def run(*graph_inputs: Any) -> Any:
        outputs = compiled(*graph_inputs)
        ran.append(report)
        return (LayerOutput(*outputs, is_partial=is_partial),) if returns_terms else outputs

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


def _return_partial_term(module: GraphModule, group_name: str | None) -> bool:
    """If the graph ends in the all-reduce of one of its two terms, it returns that term last, and before the sum."""
    output = module.graph.output_node()
    term = wait = output.prev
    if term.target is F.dropout and term.args[2:3] == (False,) and term.args[0] is term.prev:  # it is not training
        wait = term.prev
    summing, others = wait.prev, [each for each in output.all_input_nodes if each is not term]
    if not sums.term_of(wait, group_name) or wait.args != (summing,) or len(others) != 1 or not term.users:
        return False
    output.args = ((others[0], summing.args[0]),)
    for node in dict.fromkeys((term, wait, summing)):
        module.graph.erase_node(node)
    module.recompile()
    return True
