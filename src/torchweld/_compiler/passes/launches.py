"""What the passes for matmuls share: which products go into one launch, and its place in the graph."""

from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from torch.fx import Graph, Node

from torchweld._compiler.graph import calls, edit, walk
from torchweld._compiler.passes.placement import late_operands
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


def grouped(
    keyed: Iterable[tuple[object, Product]],
    joined: Callable[[list[Any]], Any],
    most_weights: int,
    disabled: Container[str],
    notes: Notes,
) -> list[Launch]:
    """Each product joins the last launch of its key, if its own operands are to be had by then."""
    position, launches = notes.position, dict[object, list[Launch]]()

    def together(members: list[Product]) -> Launch:
        op, before = joined([each.spec for each in members]), members[0].output
        recomputed = late_operands([op], position[before], position, None)
        return Launch(op, members, before, [[each.output] for each in members], recomputed)

    for key, each in sorted(keyed, key=lambda pair: position[pair[1].output]):
        if (own := launches.setdefault(key, [])) and len(own[-1].members) < most_weights:
            with notes.attempt("matmul_group", each.root):
                check_enabled("matmul_group", disabled)
                own[-1] = together([*own[-1].members, each])
                continue
        own.append(together([each]))
    return [launch for own in launches.values() for launch in own]


def insert_launches(
    graph: Graph,
    launches: list[Launch],
    notes: Notes,
    watcher: edit.Watcher | None,
    prepared: Callable[[Launch], Any] = lambda launch: launch.op.producer,
) -> None:
    replacements: dict[Node, Node] = {}
    for launch in launches:
        before, first = launch.before, launch.members[0]
        if (count := len(launch.members)) > 1:
            notes.fuse("matmul_group", first.root, f"one launch for {count} weights", first.needs)
        copies = edit.insert_copies(before, launch.recomputed)
        op = operands.mapped(launch.op, lambda node: copies.get(node, node))  # noqa: B023
        op = replace(op, producer=prepared(replace(launch, op=op)))
        _, results = calls.insert(before, op, {}, like=first.root)
        # The source of the input may have the leading axes of the old results.
        relative = walk.lineage(operands.tensors_of(launch.op)[0][2])[0]
        for old_nodes, new in zip(launch.outputs, results, strict=True):
            for old in old_nodes:
                place = old.next if notes.position[old] >= notes.position[before] else before
                replacements[old] = edit.insert_view(place, new, old, relative=relative)
    edit.replace_all(graph, replacements, watcher)
