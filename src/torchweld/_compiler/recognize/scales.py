"""Explains the factor that a hand-written quantizer scales by: static, or from the tensor's own maximum."""

from dataclasses import dataclass, field
from typing import Any

from torch.fx import Node

from torchweld._compiler.graph import facts, walk
from torchweld._compiler.graph.walk import aten
from torchweld._compiler.recognize import chains, idioms
from torchweld._compiler.recognize.records import Declined
from torchweld._ir.specs import GROUP_SIZES
from torchweld._ir.steps import Program


@dataclass
class Scale:
    input: Node  # the tensor that is quantized
    fields: dict[str, Any]  # of the spec
    members: list[Node] = field(default_factory=list)
    covered: list[Node] = field(default_factory=list)
    stored: list[Node] = field(default_factory=list)


def static(values: Node, factor: Node | None, product: Node) -> Scale:
    """For a factor of one element, or for none."""
    chain = walk.lineage(values, walk.keeps_order)
    rows = [node for node in chain if facts.shape(node)]
    if not rows:
        raise Declined("the quantized tensor has no axes")
    scale = Scale(walk.cheapest_to_read(rows), {"granularity": "static"}, chain)
    if factor is None:
        return scale
    if facts.device(factor) != facts.device(product):
        raise Declined(
            f"the scale is on {facts.device(factor)}, but the tensor is on {facts.device(product)}",
            "keep the scale on the tensor's device",
        )
    if not facts.dtype(factor).is_floating_point or facts.dtype(factor).itemsize == 1:
        raise Declined(f"the scale is {facts.dtype(factor)}", "keep the scale in fp32")
    steps = chains.trace(factor, stop=lambda node: getattr(chains.read_link(node), "operand", None))
    scale.fields |= {"operand": steps.start, "factor_steps": _factor_steps(steps, factor, product)}
    return scale


def one_element(factor: Node) -> Node | None:
    while walk.is_call(factor, aten.expand.default):
        factor = walk.operand(factor)
    return factor if facts.equal(facts.numel(factor), 1) else None


def find_maximum(factor: Node) -> tuple[idioms.Reduction, chains.Chain] | None:
    chain = chains.trace(factor, stop=idioms.largest_magnitude)
    maximum = idioms.largest_magnitude(chain.start)
    return (maximum, chain) if maximum else None


def dynamic(values: Node, factor: Node, product: Node, maximum: idioms.Reduction, chain: chains.Chain) -> Scale:
    """For a factor computed from the largest magnitudes of `values`."""
    if maximum.length is None or not idioms.repeats_in_runs(factor, product):
        raise Declined("the scale is over another axis than the last")
    lineage = walk.lineage(values, walk.keeps_order)
    source, fields = _granularity([node for node in lineage if facts.shape(node)], maximum.length, chain.start)
    stored, transposed, covered = _stored(
        chain, product, facts.width(source) // maximum.length if "group_size" in fields else None
    )
    scale_node = stored.values[-1]
    if not (transposed or facts.is_dense(scale_node)):
        raise Declined("the scales are not laid out row by row", "call .contiguous() before the producer")
    fields |= {
        "operand": next(iter(chain.operands), None),
        "factor_steps": _factor_steps(chain, factor, product),
        "scale_steps": Program(stored.steps),
        "scale_dtype": facts.dtype(scale_node),
        "column_alignment": int(bool(transposed)),
    }
    members = [*lineage, *walk.lineage(maximum.input, walk.keeps_order), *maximum.nodes, *chain.nodes, *stored.nodes]
    return Scale(source, fields, members + transposed, covered + transposed, transposed[-1:] or [scale_node])


def _granularity(lineage: list[Node], length: int, maximum: Node) -> tuple[Node, dict[str, Any]]:
    """The first view of the tensor in which runs of `length` values are a whole row, groups, or everything."""
    size = facts.fixed(length)
    candidates: list[tuple[Node, dict[str, Any]]] = []
    for node in lineage:
        if facts.equal(length, facts.width(node)):
            candidates.append((node, {"granularity": "token"}))
        elif size in GROUP_SIZES and facts.equal(facts.width(node) % length, 0):
            candidates.append((node, {"granularity": "group", "group_size": size}))
        elif facts.equal(facts.numel(maximum), 1):
            candidates.append((node, {"granularity": "tensor"}))
    if not candidates:
        raise Declined(
            f"a scale covers {length} values, which is neither a row nor a group of 32, 64 or 128",
            "use one of those sizes, and fix the width with torch._dynamo.mark_static",
        )
    one_pass = [candidate for candidate in candidates if candidate[1]["granularity"] != "tensor"]
    candidates = one_pass or candidates
    source = walk.cheapest_to_read([node for node, _ in candidates])
    return source, dict(candidates)[source]


def _factor_steps(chain: chains.Chain, factor: Node, product: Node) -> Program:
    # A 0-d factor does not widen the result. A GPU then rounds it first; a CPU only on the left of the op.
    narrowed = not facts.holds(facts.dtype(product), facts.dtype(factor))
    rounds = narrowed and (facts.device(product).type != "cpu" or walk.operand(product) is factor)
    return Program([*chain.steps, *(chains.rounding(facts.dtype(product)) if rounds else ())])


def _stored(chain: chains.Chain, product: Node, groups: int | None) -> tuple[chains.Chain, list[Node], list[Node]]:
    """The one value that the kernel stores as the scale; other code can compute the rest from it.

    Returns its chain, the nodes that make it column-major if any, and the nodes that it covers.
    """
    inside, values = {product, *chain.nodes}, chain.values
    readers = [[user for user in node.users if user not in inside] for node in values]
    # Past a repeat, or a guard that was moved here from the quotient, no node holds the scale.
    ends = (index for index, link in enumerate(chain.links) if link.repeats or link.node is link.input)
    last = next(ends, len(chain.links))
    first_read = min(next((index for index, users in enumerate(readers) if users), last), last)
    stored = chains.Chain(chain.start, chain.links[:first_read])
    if not stored.is_valid or any(link.condition for link in chain.links[first_read:]):
        return stored, [], values[first_read : first_read + 1]

    # With one reader, such as the reciprocal of a multiplier, store what that computes.
    users, transposed = readers[first_read] if sum(map(len, readers)) == 1 else [], []
    while len(users) == 1:
        end, link = stored.values[-1], chains.read_link(users[0])
        if link is None or link.input is not end or link.repeats or link.operand or link.condition:
            if groups is not None and facts.equal(facts.width(end), groups):
                transposed = _transposed_copy(users[0])
            break
        stored = chains.Chain(chain.start, [*stored.links, link])
        users = list(link.node.users)
    return stored, transposed, values[first_read:] + stored.nodes[first_read:]


def _transposed_copy(node: Node) -> list[Node]:
    """The nodes of scales.t().contiguous().t(), if `node` starts that."""
    nodes = [node]
    while len(nodes) < 3 and len(nodes[-1].users) == 1:
        nodes += nodes[-1].users
    if [step.target for step in nodes] != [aten.permute.default, aten.clone.default, aten.permute.default]:
        return []
    swaps = all(list(walk.operand(step, 1)) == [1, 0] for step in nodes[::2])
    return nodes if swaps and facts.is_dense(nodes[1]) else []
