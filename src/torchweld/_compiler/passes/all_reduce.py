"""Puts an all-reduce in front of a norm's fused op, where that keeps the order of the graph's collectives.

Inductor keeps its own collectives in order, but does not know our op to be one. So the op must be tied to the
collectives before and after it by the tensors that they read. Nothing here looks at the rank.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from torch.fx import Graph, Node

from torchweld._compiler.graph import calls, facts, walk
from torchweld._compiler.passes import wording
from torchweld._compiler.passes.attention import AttentionFusion
from torchweld._compiler.passes.placement import Fusion, late_operands
from torchweld._compiler.recognize import collective, residual
from torchweld._compiler.recognize.notes import Notes
from torchweld._compiler.recognize.records import Consumed, Declined, Produced, Reduced, check_enabled
from torchweld._ir.gpus import Needs
from torchweld._ir.specs import Norm, RMSNorm, RowOp
from torchweld._ops.all_reduce import ALL_REDUCE
from torchweld._ops.rows import ROWS

NAME = "all_reduce_norm"


@dataclass(frozen=True)
class AllReduceFusion:
    rows: Fusion  # its x holds the sum
    reduced: Reduced
    after: Node | None  # the wait for the collective before, if no operand comes from that
    superseded: Fusion | None  # the same op without the all-reduce


def decide(
    reductions: Sequence[Reduced],
    fusions: Sequence[Fusion],
    attentions: Sequence[AttentionFusion],
    norms: Iterable[Produced],
    disabled: frozenset[str],
    notes: Notes,
) -> list[AllReduceFusion]:
    """`norms` are the last stages of all producers. Gives the fusions in order."""
    position = notes.position
    by_holder = {holder: each for each in reductions for holder in each.holders}
    readers: dict[Reduced, list[Fusion]] = {each: [] for each in reductions}
    for reader in (*fusions, *_fused_already(position), *_without_epilogue(norms, fusions)):
        terms = [reader.op.producer.x, *([reader.op.add.residual] if reader.op.add else [])]
        if isinstance(reader.op.producer, Norm) and (found := [by_holder[term] for term in terms if term in by_holder]):
            readers[max(found, key=lambda each: position[each.root])].append(reader)

    # Other fused ops may compute an operand early, and so read the sum sooner than the graph does.
    early_readers: dict[Reduced, list[Node]] = {each: [] for each in reductions}
    places = [(each.before, each.recomputed) for each in fusions]
    for place, recomputed in places + [(each.producer.root, each.recomputed) for each in attentions]:
        for holder in by_holder.keys() & {operand for node in recomputed for operand in node.all_input_nodes}:
            early_readers[by_holder[holder]].append(place)

    order = [None, *filter(collective.may_communicate, position), None]
    neighbours = {node: (order[at], order[at + 2]) for at, node in enumerate(order[1:-1])}
    chosen: dict[Node, AllReduceFusion] = {}
    taken = set[Node]()
    for reduced in reversed(reductions):  # one can fuse if the next does
        previous, following = neighbours[reduced.root]
        with notes.attempt(NAME, reduced.root):
            check_enabled(NAME, disabled)
            fusion = next((each for each in readers[reduced] if taken.isdisjoint(_claims(each))), None)
            if fusion is None:
                raise Declined("no norm reads the sum, or the sum with only a residual added")
            if not (following is None or following in chosen or _follows(following, reduced.root, position)):
                raise Declined("the next collective does not read this one's result, so Inductor could swap the two")
            placed = _placed(fusion, reduced, [*early_readers[reduced], *filter(None, [following])], position)
            after = _tie(placed, reduced, previous, position)
            description = "all-reduce + " + wording.describe(placed.op, 1)
            notes.fuse(NAME, fusion.producer.root, description, Needs.of(placed.op.epilogue))
            chosen[reduced.root] = AllReduceFusion(placed, reduced, after, fusion if fusion.consumers else None)
            taken.update(_claims(fusion))
    return list(reversed(chosen.values()))


def _claims(fusion: Fusion) -> list[Node]:
    return [fusion.producer.root, *fusion.producer.residuals]


def _fused_already(nodes: Iterable[Node]) -> Iterator[Fusion]:
    """Calls of torchweld's own norms with a quantization."""
    for node in nodes:
        match calls.read(node, ROWS):
            case (op, outputs) if op.epilogue is not None and not op.store_value:
                norm = Produced(op.producer, node, node, frozenset({node}), op.add, tuple(outputs.pop("residual", ())))
                epilogue = Consumed(op.epilogue, node, node, outputs, norm.members, frozenset())
                yield Fusion(op, norm, [epilogue], node, [])


def _without_epilogue(norms: Iterable[Produced], fusions: Sequence[Fusion]) -> Iterator[Fusion]:
    """Such a norm is left to Inductor, unless an all-reduce comes before it."""
    taken = set(itertools.chain.from_iterable(map(_claims, fusions)))
    for norm in norms:
        if isinstance(norm.spec, Norm) and norm.root not in taken:
            extended = residual.with_add(norm)
            norm = extended if extended and taken.isdisjoint(extended.residuals) else norm
            yield Fusion(RowOp(norm.spec, None, norm.add), norm, [], norm.root, [])


def _follows(node: Node, earlier: Node, position: dict[Node, int]) -> bool:
    return collective.needs(node.all_input_nodes, earlier, position)


def _placed(fusion: Fusion, reduced: Reduced, limits: list[Node], position: dict[Node, int]) -> Fusion:
    """The op goes before the first reader of the sum, and before all `limits`."""
    op = _with_sum_as_x(fusion.op, reduced)
    x = op.producer.x
    if op.producer.modulations or (op.add and op.add.gate):
        raise Declined("a modulated norm, or one after a gated add, does not fuse with an all-reduce")
    if not isinstance(op.producer, RMSNorm):
        raise Declined(f"only an RMSNorm fuses with an all-reduce, not a {type(op.producer).__name__}")
    if not facts.is_positive(facts.width(x)):
        raise Declined("the rows may be empty")
    if op.epilogue is None and not facts.is_dense(fusion.producer.output):
        raise Declined("the norm's output is not laid out row by row")
    if op.add is None and not facts.same_rows(x, reduced.input) and facts.fixed(facts.width(x)) is None:
        raise Declined("a view regroups the sum into rows of a symbolic width")

    readers = [user for holder in reduced.holders for user in holder.users if user not in reduced.holders]
    before = min([*readers, *limits], key=position.__getitem__)
    stages = [each for each in (op.add, replace(op.producer, x=reduced.input), op.epilogue) if each]
    try:
        recomputed = late_operands(stages, position[before], position, None)
    except Declined:
        raise Declined(
            "an operand of the norm comes after the sum is first read, or after the next collective"
        ) from None
    operands = [each for stage in stages for each in vars(stage).values() if isinstance(each, Node)]
    if collective.needs(operands, reduced.root, position) or any(
        reduced.holders.intersection(node.all_input_nodes) for node in recomputed
    ):
        raise Declined("the residual, the weight or the scale is computed from the sum")
    return replace(fusion, op=op, before=before, recomputed=recomputed)


def _with_sum_as_x(op: RowOp[Node], reduced: Reduced) -> RowOp[Node]:
    add, x = op.add, op.producer.x
    if add is not None and add.branch_scale != 1:
        if x not in reduced.holders or facts.dtype(x) != facts.dtype(reduced.input):
            raise Declined("the sum is added to a scaled term, or is scaled in another dtype")
    elif add is not None and x not in reduced.holders:
        return replace(op, producer=replace(op.producer, x=add.residual), add=replace(add, residual=x))
    return op


def _tie(fusion: Fusion, reduced: Reduced, previous: Node | None, position: dict[Node, int]) -> Node | None:
    """What the op must read as well, in order to run after the `previous` collective."""
    if previous is None or _follows(reduced.root, previous, position):
        return None
    picks = [previous, *(user for user in previous.users if walk.is_view(user))]
    waits = (user for pick in picks for user in pick.users if collective.is_wait(user) and facts.is_tensor(user))
    wait = min(waits, key=position.__getitem__, default=None)
    if wait is None or position[wait] >= position[fusion.before]:
        raise Declined("an earlier collective may still be running, and Inductor could swap the two")
    return wait


def force_path(path: str | None, graph: Graph) -> None:
    """A pass that has the graph's fused all-reduces take `path`, if one is given."""
    for node in graph.nodes if path else ():
        if calls.family_of(node) is ALL_REDUCE:
            calls.respecify(node, "all_reduce", path=path)
