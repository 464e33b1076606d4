"""Recognisers: pure functions from a rare node to records of what the code around it computes.

Each returns nothing for a node that is not its concern, and raises `Declined` for a near miss.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from torch.fx import Graph, Node

from torchweld._recognize import norm, quantize
from torchweld._recognize.records import Consumed, Declined, Produced

_RECOGNISERS: tuple[Callable[[Node], Iterable[Produced | Consumed]], ...] = (
    norm.own_op,
    norm.plain_pytorch,
    quantize.own_op,
    quantize.plain_pytorch,
)


class Findings(NamedTuple):
    producers: dict[Node, Produced]  # by the node that holds the result
    consumers: list[Consumed]
    near_misses: list[tuple[Node, str]]


def scan(graph: Graph) -> Findings:
    findings = Findings({}, [], [])
    for node in graph.nodes:
        if node.op != "call_function" or "val" not in node.meta:
            continue
        for recognise in _RECOGNISERS:
            try:
                records = list(recognise(node))
            except Declined as declined:
                findings.near_misses.append((node, str(declined)))
                continue
            findings.consumers.extend(record for record in records if isinstance(record, Consumed))
            findings.producers.update({record.output: record for record in records if isinstance(record, Produced)})
    return findings
