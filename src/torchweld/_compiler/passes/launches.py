"""What the passes for matmuls share: which products go into one launch, and its place in the graph."""

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch.fx import Graph, Node

from torchweld._compiler.graph import calls, edit, walk
from torchweld._compiler.recognize.notes import Notes
from torchweld._compiler.recognize.records import check_enabled


@dataclass
class Launch:
    op: Any
    members: list[Any]  # each has the `spec`, `root` and `output` of one product
    before: Node
    outputs: list[list[Node]]  # the old nodes for each result
    recomputed: list[Node] = field(default_factory=list)


def grouped(
    members: list[Any],
    together: Callable[[list[Any], dict[Node, int]], Launch],
    most_weights: int,
    disabled: Container[str],
    notes: Notes,
) -> list[Launch]:
    """Each joins the launch before it, if its own operands are to be had by then."""
    position, most, launches = notes.position, 1, list[Launch]()
    if len(members) > 1:
        with notes.attempt("matmul_group", members[0].root):
            check_enabled("matmul_group", disabled)
            most = most_weights
    for each in sorted(members, key=lambda member: position[member.output]):
        if launches and len((last := launches[-1]).members) < most:
            with notes.attempt("matmul_group", each.root):
                launches[-1] = together([*last.members, each], position)
                continue
        launches.append(together([each], position))
    return launches


def insert_launch(launch: Launch, copies: Mapping[Node, Node], x: Node, position: dict[Node, int]) -> dict[Node, Node]:
    """The new node for each old one. The source of the input `x` may have the leading axes of the old results."""
    before, relative = launch.before, walk.lineage(x)[0]
    _, results = calls.insert(before, launch.op, copies, like=launch.members[0].root)
    replacements = {}
    for old_nodes, new in zip(launch.outputs, results, strict=True):
        for old in old_nodes:
            place = old.next if position[old] >= position[before] else before
            replacements[old] = edit.insert_view(place, new, old, relative=relative)
    return replacements


def insert_launches(graph: Graph, launches: list[Launch], notes: Notes, watcher: edit.Watcher | None) -> None:
    """Of ops whose input is `x`."""
    replacements: dict[Node, Node] = {}
    for launch in launches:
        if (count := len(launch.members)) > 1:
            notes.fuse("matmul_group", launch.members[0].root, f"one launch for {count} weights")
        copies = edit.insert_copies(launch.before, launch.recomputed)
        replacements |= insert_launch(launch, copies, launch.op.producer.x, notes.position)
    edit.replace_all(graph, replacements, watcher)
