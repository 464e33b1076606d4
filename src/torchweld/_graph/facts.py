"""Facts about a node's value. Each is True only if it holds for every size, and none adds a shape guard."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true


def value(node: Node) -> Any:
    """The fake value that tracing gave `node`."""
    return node.meta.get("val")


def is_tensor(argument: object) -> bool:
    return isinstance(argument, Node) and isinstance(value(argument), Tensor)


def dtype(node: Node) -> torch.dtype:
    return value(node).dtype


def shape(node: Node) -> Sequence[int]:
    return value(node).shape


def size(argument: Any) -> Any:
    """A size argument as an integer, plain or symbolic."""
    return value(argument) if isinstance(argument, Node) else argument


def equal(a: int, b: int) -> bool:
    return statically_known_true(a == b)


def same_sizes(a: Sequence[int], b: Sequence[int]) -> bool:
    return len(a) == len(b) and all(map(equal, a, b))


def same_shape(a: Node, b: Node) -> bool:
    return same_sizes(shape(a), shape(b))


def same_rows(a: Node, b: Node) -> bool:
    """Both hold as many rows of the same width, however their leading axes are split."""
    one, other = shape(a), shape(b)
    return bool(one and other) and equal(one[-1], other[-1]) and equal(math.prod(one), math.prod(other))


def has_strides(node: Node, strides: Sequence[int]) -> bool:
    axes = zip(shape(node), value(node).stride(), strides, strict=True)
    return all(equal(length, 1) or equal(have, want) for length, have, want in axes)


def is_dense(node: Node) -> bool:
    sizes = shape(node)
    return has_strides(node, [math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))])
