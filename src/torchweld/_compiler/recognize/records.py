"""What recognisers find."""

from collections.abc import Container
from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from torchweld._ir.gpus import Needs
from torchweld._ir.specs import Add, Attention, Epilogue, Producer


class Declined(Exception):
    """The code resembles a pattern, but is not proven to be it. Both texts are for the user."""

    def __init__(self, reason: str, suggestion: str = "") -> None:
        super().__init__(reason)
        self.reason, self.suggestion = reason, suggestion


class Expected(Declined):
    """Nothing is lost here, or no kernel could do better. A report lists it apart from the misses."""


def check_enabled(name: str, disabled: Container[str]) -> None:
    if name in disabled:
        raise Declined(f"{name} is disabled", f"take {name} out of the disabled fusions")


@dataclass(frozen=True)
class Produced:
    """`output` holds the rows of `spec`."""

    spec: Producer[Node]
    root: Node  # the rare node; records that share it are stages of one producer
    output: Node
    members: frozenset[Node]  # the nodes whose work the spec does
    add: Add[Node] | None = None
    residuals: tuple[Node, ...] = ()  # the nodes that equal the stored sum


@dataclass(frozen=True)
class Consumed:
    """`outputs` hold the results of `spec` on `input`, in row-major order."""

    spec: Epilogue
    root: Node
    input: Node
    outputs: dict[str, list[Node]]
    members: frozenset[Node]  # the nodes whose work the spec does
    covered: frozenset[Node]  # members that other code can read without keeping `input` alive


@dataclass(frozen=True)
class Attended:
    """`outputs` hold the result of `spec`: as rows, or from PyTorch's op as [batch, heads, queries, head size]."""

    spec: Attention[Node]
    root: Node
    outputs: list[Node]
    is_pytorchs: bool = False
    drops_repeat: bool = False  # the code copies keys and values for each query head, and the spec does not
    blind_queries_see_all: bool = False  # a query that the mask shows nothing does not give zeros


@dataclass(frozen=True, eq=False)
class Product:
    """`output` holds the result of `spec`, a matmul with one weight."""

    spec: Any
    root: Node
    output: Node
    needs: Needs = Needs.KERNELS


@dataclass(frozen=True)
class Reduced:
    """`holders` hold the sum of `input` over the ranks of `group`, in row-major order."""

    root: Node
    input: Node
    group: str
    holders: frozenset[Node]  # waits, views, copies and exact casts
