"""Finds RMSNorm and LayerNorm: torchweld's own op, or plain PyTorch around a mean of squares."""

from collections.abc import Container, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Graph, Node

from torchweld._compiler.graph import calls, facts, walk
from torchweld._compiler.graph.walk import aten
from torchweld._compiler.recognize import chains, idioms
from torchweld._compiler.recognize.notes import Notes
from torchweld._compiler.recognize.records import Declined, Produced
from torchweld._ir.specs import LayerNorm, Norm, RMSNorm
from torchweld._ir.steps import OPERAND, Program, Step
from torchweld._ops.rows import ROWS

_ROOTS = ("sqrt", "rsqrt")


def own_op(node: Node) -> Iterator[Produced]:
    match calls.read(node, ROWS):
        case (op, outputs) if isinstance(op.producer, Norm) and op.epilogue is None:
            for output in outputs["value"]:
                yield Produced(op.producer, node, output, frozenset({node}), op.add, tuple(outputs.get("residual", ())))


def plain_pytorch(node: Node) -> Iterator[Produced]:
    """From the node that scales by the root, a record for each stage: normalized, rounded, weighted, biased."""
    for numerator, factor, divides in idioms.scalings(node):
        chain = chains.trace(factor)
        statistic = idioms.reduction(chain.start)
        if statistic and set(_ROOTS) & set(chains.names(chain.steps)):
            if statistic.length is None or not idioms.repeats_in_runs(factor, node):
                raise Declined("the norm is over another axis than the last", "move that axis last")
            if facts.dtype(factor).itemsize > facts.dtype(node).itemsize:
                raise Declined("the root is a 0-d tensor of a wider dtype than the product", "reduce with keepdim=True")
            norm, members = _normalized(node, numerator, statistic)
            norm = replace(_with_root(norm, statistic, chain), divides=divides)
            first = Produced(norm, node, node, frozenset({node, *members, *statistic.nodes, *chain.nodes}))
            yield from _stages(first)
            return


def every(graph: Graph, widths: Container[int | None] = ()) -> dict[Node, Produced]:
    """By the node that holds each stage, and only of `widths` if any are given. FusionPass reports the near misses."""
    found, notes = dict[Node, Produced](), Notes(graph, None)
    for node in graph.nodes:
        if widths and facts.is_tensor(node) and facts.fixed(facts.width(node)) not in widths:
            continue
        with notes.attempt("norm", node):
            found |= {each.output: each for each in (*own_op(node), *plain_pytorch(node)) if each.output not in found}
    return found


def _stages(stage: Produced) -> Iterator[Produced]:
    """`stage` and all later ones, through casts, a weight and a bias. Any may be the value that gets quantized."""
    yield stage
    spec: Any = stage.spec
    for held in walk.descendants(stage.output):
        for user in held.users:
            if not idioms.is_float(user) or walk.keeps_rows(user) or not facts.same_rows(user, held):
                continue
            if later := spec if walk.is_cast(user) and spec.dtype == torch.float32 else _next_stage(spec, held, user):
                members, later = stage.members | {*walk.lineage(held), user}, replace(later, dtype=facts.dtype(user))
                yield from _stages(replace(stage, spec=later, output=user, members=members))


def _normalized(node: Node, numerator: Node, statistic: idioms.Reduction) -> tuple[Norm[Node], list[Node]]:
    """Proves that `numerator` is the tensor whose squares `statistic` reduces."""
    square_dtype, members = torch.float32, []
    if statistic.kind == "variance":
        source = statistic.input
    else:
        between = walk.lineage(statistic.input, walk.keeps_order)
        square = idioms.squared(between[0]) if statistic.kind in ("mean", "sum") else None
        if square is None or not idioms.is_float(square[0]):
            raise Declined("the root is not of a mean of squares")
        source, square_dtype, members = square[0], facts.dtype(between[0]), [*between, *square[1]]

    fields: dict[str, Any] = {
        "square_dtype": square_dtype,
        "normed_dtype": facts.dtype(node),
        "dtype": facts.dtype(node),
    }
    weighted = _weighted_first(numerator, source)
    if weighted:
        members += walk.lineage(numerator)
        fields |= {"normed_dtype": facts.dtype(walk.lineage(numerator)[0]), "weight_first": True, **weighted[1]}
        numerator = weighted[0]
    centered = _centered(walk.lineage(numerator)[0])
    if statistic.kind == "variance":
        proven = centered is not None and idioms.same_values(centered[0], source)
    elif centered and (again := _centered(walk.lineage(source)[0])):  # x - mean may be written twice
        proven, members = idioms.same_values(centered[0], again[0]), members + again[1]
        proven = proven and facts.same_rows(centered[0], again[0])
    else:
        proven = idioms.same_values(numerator, source)
    if not proven:
        raise Declined("the root does not scale the tensor whose squares it averages")
    if not facts.shape(node) or not statistic.is_over(facts.width(node)):
        raise Declined("the norm is over other axes than the last alone", "flatten those axes into one")
    if not facts.same_rows(numerator, node):
        raise Declined("the norm's rows are broadcast")

    members += [*walk.lineage(source, walk.keeps_order)[1:], *walk.lineage(numerator)[1:]]
    if centered:
        numerator, members = centered[0], members + centered[1] + walk.lineage(centered[0])[1:]
    x = walk.cheapest_to_read(walk.lineage(numerator))
    return (LayerNorm if centered else RMSNorm)(x, **fields), members


def _centered(node: Node) -> tuple[Node, list[Node]] | None:
    """(x, the nodes after it) if `node` is x - mean(x) in fp32."""
    if not walk.is_call(node, aten.sub.Tensor) or facts.dtype(node) != torch.float32:
        return None
    x, shift, alpha = walk.arguments(node).values()
    if alpha != 1 or not (idioms.is_float(x) and idioms.is_float(shift) and facts.same_shape(x, node)):
        return None
    chain = chains.trace(shift)
    mean = idioms.reduction(chain.start)
    if mean is None or mean.kind != "mean" or chain.steps:
        return None
    exact = facts.dtype(chain.start) == torch.float32 and idioms.same_values(mean.input, x)
    if exact and mean.is_over(facts.width(x)) and idioms.repeats_in_runs(shift, node):
        return x, [node, *chain.nodes, *mean.nodes, *walk.lineage(mean.input, walk.keeps_order)[1:]]
    return None


def _with_root(norm: Norm[Node], statistic: idioms.Reduction, chain: chains.Chain) -> Norm[Node]:
    if chain.operands:
        raise Declined("eps is a tensor, not a constant", "pass eps as a Python number")
    steps = [*chains.rounding(facts.dtype(chain.start)), *chain.steps]
    averages = statistic.kind != "sum"
    if not averages and steps[0] == Step("div", facts.fixed(facts.width(norm.x))):
        averages, steps = True, steps[1:]
    names = chains.names(steps)
    last_root = max(index for index, name in enumerate(names) if name in _ROOTS)
    if {"add", "max"} & set(names[last_root:]):
        raise Declined("eps is outside the root", "if the model allows it, add eps before the root")
    eps = 0.0
    if "add" in names:
        eps = float(steps[names.index("add")].argument or 0)
        steps[names.index("add")] = Step("add", OPERAND)
    return replace(norm, eps=eps, averages=averages, root_steps=Program(steps))


def per_column(node: Node, rows: Node) -> Node | None:
    """A tensor with one value for each column of `rows`, if `node` is that or a broadcast of it."""
    while walk.is_call(node, aten.expand.default):
        node = walk.operand(node)
    width = facts.width(rows)
    if not (facts.shape(node) and facts.equal(facts.numel(node), width) and facts.equal(facts.width(node), width)):
        return None
    # With a single token, any activation has that shape. It is no weight, whatever the token count.
    is_activation = facts.same_count(node, rows) and len(facts.shape(walk.lineage(node)[0])) > 1
    return node if idioms.is_float(node) and (idioms.is_input(node) or not is_activation) else None


def per_run(node: Node, rows: Node) -> Node | None:
    """A tensor with a row for each sample or token of `rows`, if `node` is that or a broadcast of it."""
    while walk.is_call(node, aten.expand.default):
        node = walk.operand(node)
    own, theirs = list(facts.shape(node)), facts.shape(rows)
    if not idioms.is_float(node) or len(own) != len(theirs) or not facts.equal(own.pop(), theirs[-1]):
        return None
    while own and facts.equal(own[-1], 1):
        own.pop()
    return node if facts.same_sizes(own, theirs[: len(own)]) else None


def _weight(node: Node | None, rows: Node) -> dict[str, Any] | None:
    """The spec's fields for a weight, with any arithmetic on it, such as 1 + w."""
    fitted = per_column if node and per_column(node, rows) else per_run
    if (weight := node and fitted(node, rows)) is None:
        return None

    def is_start(node: Node) -> bool:
        link = chains.read_link(node)
        return link is None or link.operand is not None or fitted(link.input, rows) is not link.input

    chain = chains.trace(weight, stop=is_start)
    if fitted is per_run and facts.same_shape(weight, rows) and "add" not in chains.names(chain.steps):
        return None  # a gate, which Inductor computes in the norm's kernel
    return {"weight": chain.start, "weight_steps": Program(chain.steps), "modulates_weight": fitted is per_run}


def _weighted_first(numerator: Node, source: Node) -> tuple[Node, dict[str, Any]] | None:
    """(x, the weight's fields) if `numerator` is x * weight, and not itself what `source` holds."""
    if idioms.same_values(numerator, source):
        return None
    for values, factor, divides in idioms.scalings(walk.lineage(numerator)[0]):
        if not divides and (weight := _weight(factor, values)):
            return values, weight
    return None


def _next_stage(norm: Norm[Node], held: Node, user: Node) -> Norm[Node] | None:
    """The norm that `user` computes, if it applies a weight or a bias to `held`."""
    if norm.bias is None and (term := idioms.other(idioms.addends(user), held)):
        shared = per_column(term, held)
        if bias := shared or (per_run(term, held) if norm.modulates_weight else None):
            dtypes = {"normed_dtype": norm.normed_dtype if norm.weight else norm.dtype, "weighted_dtype": norm.dtype}
            return replace(norm, bias=walk.before_widening(bias), modulates_bias=not shared, **dtypes)  # type: ignore[arg-type]
    if (
        norm.weight is None
        and norm.bias is None
        and (weight := _weight(idioms.other(idioms.factors(user), held), held))
    ):
        return replace(norm, normed_dtype=norm.dtype, **weight)
    return None


def why_unread(output: Node) -> str | None:
    """What stands between a norm's last stage and any quantization, if it makes the norm another kind."""
    for held in walk.descendants(output):
        for user in held.users:
            if walk.is_reshaping(user) and facts.shape(user) and len(facts.shape(user)) < len(facts.shape(held)):
                if not facts.same_rows(user, held):
                    return "this is a grouped norm: its rows are joined into wider ones"
            elif (gate := idioms.other(idioms.factors(user), held)) and facts.same_shape(gate, held):
                return "this is a gated norm: its output is multiplied by another tensor"
    return None
