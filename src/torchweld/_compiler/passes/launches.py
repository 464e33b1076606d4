"""What the passes for matmuls share: which products go into one launch, and its place in the graph."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from torch.fx import Graph, Node

from torchweld._compiler.graph import calls, edit, walk
from torchweld._compiler.passes import wording
from torchweld._compiler.passes.placement import late_operands
from torchweld._compiler.passes.reporting import ReportingPass
from torchweld._compiler.recognize.notes import Notes
from torchweld._compiler.recognize.records import Product, check_enabled
from torchweld._ir import operands


@dataclass
class Launch:
    op: Any
    members: list[Product]
    before: Node
    outputs: list[list[Node]]  # the old nodes for each result
    recomputed: list[Node] = field(default_factory=list)
    halves: list[Any] = field(default_factory=list)  # of its one weight, if an activation reads those as x and up


class LaunchPass(ReportingPass):
    """Finds products with one weight each, and puts one call of `_op` in place of those that can share a launch."""

    _op: Callable[..., Any]
    _per_weight: tuple[str, ...]  # the fields of its spec that list something for each weight
    _most_weights: int  # of one launch
    _find: Callable[[Node, Notes], Product | None]
    _input_of: Callable[[Any], object]  # equal for products that one launch can do

    def _rewrite(self, graph: Graph, notes: Notes) -> None:
        found: dict[Node, Product] = {}
        for node in graph.nodes:
            with notes.attempt("matmul", node):
                if each := self._find(node, notes):
                    check_enabled("matmul", self._disabled)
                    notes.fuse("matmul", node, wording.describe_matmul(each.spec), each.needs)
                    found[walk.lineage(each.output)[0]] = each
        replacements: dict[Node, Node] = {}
        for launch in self._launches(graph, found, notes) if found else ():
            replacements |= self._insert(launch, notes)
        edit.replace_all(graph, replacements, self._watcher)

    def _launches(self, graph: Graph, found: dict[Node, Product], notes: Notes) -> list[Launch]:
        """Each product joins the last launch of its input, if its own operands are to be had by then."""
        position, launches = notes.position, dict[object, list[Launch]]()

        def together(members: list[Product]) -> Launch:
            op, before = self._op(self._joined(members)), members[0].output
            recomputed = late_operands([op], position[before], position, None)
            return Launch(op, members, before, [[each.output] for each in members], recomputed)

        for each in sorted(found.values(), key=lambda each: position[each.output]):
            own = launches.setdefault(self._input_of(each.spec), [])
            if own and len(own[-1].members) < self._most_weights:
                with notes.attempt("matmul_group", each.root):
                    check_enabled("matmul_group", self._disabled)
                    own[-1] = together([*own[-1].members, each])
                    continue
            own.append(together([each]))
        return [launch for own in launches.values() for launch in own]

    def _joined(self, members: list[Product]) -> Any:
        lists = {name: [item for each in members for item in getattr(each.spec, name)] for name in self._per_weight}
        return replace(members[0].spec, **lists)

    def _prepared(self, launch: Launch) -> Any:
        """Its spec, once the views that it reads are in the graph."""
        return launch.op.producer

    def _insert(self, launch: Launch, notes: Notes) -> dict[Node, Node]:
        before, first, replacements = launch.before, launch.members[0], {}
        if (count := len(launch.members)) > 1:
            notes.fuse("matmul_group", first.root, f"one launch for {count} weights", first.needs)
        copies = edit.insert_copies(before, launch.recomputed)
        op = operands.mapped(launch.op, lambda node: copies.get(node, node))
        op = replace(op, producer=self._prepared(replace(launch, op=op)))
        _, results = calls.insert(before, op, {}, like=first.root)
        # The source of the input may have the leading axes of the old results.
        relative = walk.lineage(operands.tensors_of(launch.op)[0][2])[0]
        for old_nodes, new in zip(launch.outputs, results, strict=True):
            for old in old_nodes:
                place = old.next if notes.position[old] >= notes.position[before] else before
                replacements[old] = edit.insert_view(place, new, old, relative=relative)
        return replacements
