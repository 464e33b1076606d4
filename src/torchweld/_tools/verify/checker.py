"""A backend that runs each fused op beside the code that it replaces, on the same inputs.

A pass adds its ops before it erases anything. A copy of the graph at that moment computes both, and every new op
still reads the old values, so no difference is handed on to the next.
"""

import functools
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Interpreter, Node

from torchweld._compiler import report as _report
from torchweld._compiler.backend import entry, lowering
from torchweld._compiler.graph import calls, edit, facts, remarks, walk
from torchweld._ir import operands
from torchweld._ir.specs import ACTIVATION_DTYPES, CODE_RANGES, Quantize
from torchweld._ops import registry
from torchweld._tools.verify.results import Check
from torchweld._tools.verify.tally import Tally
from torchweld._tools.verify.writes import SecondRun, WriteTally

_BELOW_A_16_BIT_STEP = 2**-12


class _Site(NamedTuple):
    op: str
    module: str
    source: str


class _Result(NamedTuple):
    site: _Site
    number: int  # tells the op's results apart
    new_tally: Callable[[], Tally]
    code_dtype: torch.dtype | None
    scales_follow: bool  # these are codes, and the op's next result is their scales


class _SideBySide(Interpreter):
    """The old code may hold torchweld's ops too, and a kernel is no check on itself."""

    def run_node(self, node: Node) -> Any:
        if node.meta.get("is_old") and registry.family_of(node.target):
            args, kwargs = self.fetch_args_kwargs_from_env(node)
            return registry.run_oracle(node.target, *args, **kwargs)
        return super().run_node(node)


class Checker:
    def __init__(self) -> None:
        self.prefix = ""  # the path of the module that is running, if graphs are compiled for a part of the model
        self.is_on = True
        self.checks_writes = True  # through Inductor, in graphs where a fused op writes
        self._tallies: dict[_Site, dict[Hashable, Tally]] = {}
        self._writes: dict[_Site, WriteTally] = {}

    def __call__(self, module: GraphModule, inputs: Sequence[Any]) -> lowering.Compiled:
        if lowering.declines_for_gradients(module):
            return module.forward
        writers: list[_Result] = []
        running: list[Callable[[list[Tensor]], None]] = []  # is told the inputs that the call is about to write to
        rewritten = lowering.directly(module, inputs, [functools.partial(self._rewrite, writers, running)])
        if not (writers and self.checks_writes):
            return rewritten
        with _report.collecting():  # or a report would list each fusion twice
            # Uncached: a key ignores storage offsets, so a hit may be code for another layout.
            generated = lowering.through_inductor(module, inputs, entry.pipeline(()), None, {})

        def run(*arguments: Any) -> Any:
            second_runs: list[SecondRun] = []
            running[:] = [lambda written: second_runs.append(SecondRun(generated, arguments, written))]
            try:
                outputs = rewritten(*arguments)
            finally:
                running.clear()
            for each in second_runs:
                site = _Site("written inputs", self.prefix, writers[0].site.source)
                each.compare(self._writes.setdefault(site, WriteTally()), writers[0].code_dtype)
            return outputs

        return run

    @property
    def checks(self) -> list[Check]:
        return [_check(site, list(tallies.values())) for site, tallies in self._tallies.items()] + [
            Check(*site, tally.values, 1 - tally.unequal / max(tally.values, 1), None, tally.mismatch)
            for site, tally in self._writes.items()
        ]

    def _rewrite(self, writers: list[_Result], running: list[Callable[[list[Tensor]], None]], graph: Graph) -> None:
        copies: list[Graph] = []
        old_nodes: set[Node] = set()
        for graph_pass in entry.pipeline((), watcher=functools.partial(self._copy, copies, old_nodes)):
            old_nodes.update(graph.nodes)
            graph_pass(graph)
        owner, targets = graph.owning_module, {walk.operand(node) for node in filter(_writes_to_input, graph.nodes)}
        written = [at for at, node in enumerate(graph.find_nodes(op="placeholder")) if node in targets]
        if written:
            writers += [_describe(node, 0) for node in graph.nodes if (own := calls.family_of(node)) and own.written]

        def compare(*inputs: Any) -> None:
            for each in copies if self.is_on else ():
                _SideBySide(owner, graph=each).run(*inputs, enable_io_processing=False)
            for tell in running if self.is_on and written else ():
                tell([inputs[at] for at in written])

        edit.call_first(graph, compare)

    def _copy(self, copies: list[Graph], old_nodes: set[Node], graph: Graph, replacements: Mapping[Node, Node]) -> None:
        """Leaves out the writes to the inputs, which the rewritten graph makes."""
        position, copy, copied = walk.positions(graph), Graph(), dict[Node, Node]()
        due: dict[Node, list[tuple[_Result, list[Node | None]]]] = {}
        origins = {(new, old): _origin(new, old_nodes) for old, new in replacements.items()}
        pairs = {origin: pair for pair, origin in origins.items()}
        for pair, (call, index) in origins.items():
            result = _describe(call, index)
            scales = pairs.get((call, index + 1), ()) if result.scales_follow else ()
            recorded = [*pair, walk.written_operand(call, index), *scales]
            due.setdefault(max((*pair, *scales), key=position.__getitem__), []).append((result, recorded))
        for node in graph.nodes:
            if node.op == "output" or walk.writes_in_place(node):
                break
            copied[node] = copy.node_copy(node, copied.__getitem__)
            copied[node].meta["is_old"] = node in old_nodes
            for result, recorded in due.get(node, ()):
                record: Any = functools.partial(self._record, result)
                copy.call_function(operator.call, (record, *(each and copied[each] for each in recorded)))
        if replacements:
            copy.output(None)
            copies.append(copy)

    def _record(
        self, result: _Result, actual: Tensor, expected: Tensor, before: Tensor | None, *scales: Tensor
    ) -> None:
        key = result.number, actual.shape  # or a prompt's rows would hide a fault in the few of decode
        if before is not None:  # a cache, of which only the new slots count
            held = [each.view(torch.uint8) for each in (actual, expected, before)]
            is_new = ((held[0] != held[2]) | (held[1] != held[2])).any(-1)
            actual, expected = (each[is_new].view(result.code_dtype or actual.dtype) for each in held[:2])
        site = result.site._replace(module=f"{self.prefix}.{result.site.module}".strip("."))
        tallies = self._tallies.setdefault(site, {})
        if key not in tallies:
            tallies[key] = result.new_tally()
        tallies[key].add(actual, expected, _differ(*scales) if scales else None)


def _writes_to_input(node: Node) -> bool:
    return walk.writes_in_place(node) and bool(node.args) and getattr(node.args[0], "op", None) == "placeholder"


def _differ(actual: Tensor, expected: Tensor) -> Tensor:
    """Of scales. The last bits of an fp32 one move next to no code, so they excuse none."""
    return ~torch.isclose(actual.float(), expected.float(), rtol=_BELOW_A_16_BIT_STEP, atol=0, equal_nan=True)


def _origin(new: Node, old_nodes: set[Node]) -> tuple[Node, int]:
    """The fused op that `new` is a view or a copy of, and which of its results."""
    pending = [new]
    while not (walk.is_call(node := pending.pop(0), operator.getitem) and walk.is_own_op(walk.operand(node))):
        pending += [each for each in node.all_input_nodes if each not in old_nodes and facts.is_tensor(each)]
    return walk.operand(node), walk.operand(node, 1)


def _describe(call: Node, index: int) -> _Result:
    family, found = calls.family_of(call), calls.read(call)
    assert family is not None
    assert found is not None
    fields = [value for _, _, value in operands.walk(found.op)]
    dtypes = [
        facts.dtype(each) if isinstance(each, Node) else each for each in fields if isinstance(each, Node | torch.dtype)
    ]
    narrowest = max((each for each in dtypes if each in ACTIVATION_DTYPES), key=_step, default=torch.float32)
    quant = next((each for each in fields if isinstance(each, Quantize)), None)
    largest, scales_follow = None, False
    if quant is not None:
        clamps: list[Any] = [step.argument for step in quant.code_steps if step.name == "min"]
        largest = min(CODE_RANGES[quant.code_dtype][1], *clamps[-1:], torch.inf)
        scales_follow = quant.granularity != "static" and facts.value(call)[index].dtype in CODE_RANGES
    new_tally = functools.partial(Tally, narrowest, family.reorders_sums, family.terms_cancel, largest)
    site = _Site(family.name_of(found.op), remarks.module_of(call), remarks.source_of(call))
    return _Result(site, index, new_tally, quant.code_dtype if quant else None, scales_follow)


def _step(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps


def _check(site: _Site, tallies: list[Tally]) -> Check:
    values, unequal, codes, saturated = (
        sum(getattr(tally, name) for tally in tallies) for name in ("values", "unequal", "codes", "saturated")
    )
    mismatch = next(filter(None, (tally.mismatch for tally in tallies)), "")
    return Check(*site, values, 1 - unequal / max(values, 1), saturated / codes if codes else None, mismatch)
