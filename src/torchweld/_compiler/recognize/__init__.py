"""Recognisers: pure functions from a rare node to records of what the code around it computes.

Each yields nothing for a node that is not its concern, and raises `Declined` for a near miss.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from torch.fx import Graph, Node

from torchweld._compiler.graph import walk
from torchweld._compiler.recognize import activation, attention, collective, norm, pad, quantize
from torchweld._compiler.recognize.notes import Notes
from torchweld._compiler.recognize.records import Attended, Consumed, Produced, Reduced

# With the fusion that a near miss of each is reported under.
_RECOGNISERS: tuple[tuple[Callable[[Node], Iterable[Produced | Attended | Consumed | Reduced]], str], ...] = (
    (norm.own_op, "norm_quant"),
    (norm.plain_pytorch, "norm_quant"),
    (attention.own_op, "attention_quant"),
    (attention.plain_pytorch, "attention"),
    (attention.by_hand, "attention"),
    (quantize.own_op, "quant"),
    (quantize.plain_pytorch, "quant"),
    (pad.plain_pytorch, "norm_pad"),
    (collective.plain_pytorch, "all_reduce_norm"),
)


class Findings(NamedTuple):
    producers: dict[Node, Produced]  # by the node that holds the result
    attentions: list[Attended]
    consumers: list[Consumed]
    reductions: list[Reduced]


def scan(graph: Graph, notes: Notes) -> Findings:
    findings = Findings({}, [], [], [])
    for node in graph.nodes:
        if node.op != "call_function" or "val" not in node.meta:
            continue
        for recognise, fusion in _RECOGNISERS:
            try:
                records = list(recognise(node))
            except Exception as error:
                notes.fail(fusion, node, error)
                continue
            for record in records:
                if isinstance(record, Consumed):
                    findings.consumers.append(record)
                elif isinstance(record, Attended):
                    findings.attentions.append(record)
                elif isinstance(record, Reduced):
                    findings.reductions.append(record)
                else:
                    findings.producers.setdefault(record.output, record)
    # A chain has no rare node, so it is read back from what takes its result.
    epilogues = {walk.lineage(each.input)[0]: each.spec for each in findings.consumers}
    taken = set(findings.producers).union(*(each.members | each.covered for each in findings.consumers))
    for node in graph.nodes:
        with notes.attempt("act_quant", node):
            if node not in taken and (chain := activation.find(node, epilogues.get(node), taken)):
                findings.producers[node] = chain
    return findings
