"""Facts about a node's value. Each is True only if it holds for every size, and none adds a shape guard."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_symbols, statically_known_true

from torchweld._compat.compiler import unset_fake_temporarily


def value(node: Node) -> Any:
    """The fake value that tracing gave `node`."""
    return node.meta.get("val")


def is_tensor(argument: object) -> bool:
    return isinstance(argument, Node) and isinstance(value(argument), Tensor)


def dtype(node: Node) -> torch.dtype:
    return value(node).dtype


def shape(node: Node) -> Sequence[int]:
    return value(node).shape


def device(node: Node) -> torch.device:
    return value(node).device


def device_near(node: Node) -> torch.device:
    """Of a call's first tensor, since its own value may be several."""
    return device(next(filter(is_tensor, node.all_input_nodes), node))


def numel(node: Node) -> int:
    return product(shape(node))


def _split(sizes: Sequence[int]) -> tuple[int, list[Any]]:
    """The product of the plain sizes, and the symbolic ones, with which any arithmetic is slow."""
    plain = [size for size in sizes if isinstance(size, int)]
    return math.prod(plain), [size for size in sizes if not isinstance(size, int)]


def product(sizes: Sequence[int]) -> int:
    plain, symbolic = _split(sizes)
    return math.prod(symbolic[1:], start=symbolic[0]) if symbolic and plain == 1 else math.prod(symbolic, start=plain)


def width(node: Node) -> int:
    return shape(node)[-1] if shape(node) else 1


def size(argument: Any) -> Any:
    """A size argument as an integer, plain or symbolic."""
    return value(argument) if isinstance(argument, Node) else argument


def fixed(size: int) -> int | None:
    """`size`, if it is the same on every call."""
    return None if not isinstance(size, int) and free_symbols(size) else int(size)


def example(size: int) -> int | None:
    """What it was when the graph was traced. That proves nothing, so it may only guide a choice of speed."""
    return size.node.hint if isinstance(size, torch.SymInt) else size


def rounded(number: float, dtype: torch.dtype) -> float:
    return _rounded(float(number).hex(), dtype)  # as a key, -0.0 would be 0.0


@functools.lru_cache(maxsize=1024)
def _rounded(number: str, dtype: torch.dtype) -> float:
    with unset_fake_temporarily():
        return float(torch.tensor(float.fromhex(number), dtype=torch.float64, device="cpu").to(dtype))


def holds(wide: torch.dtype, narrow: torch.dtype) -> bool:
    """Whether a cast from `narrow` to `wide` is none at all, or one from 16 bits to fp32. Neither changes a value."""
    return wide == narrow or (wide == torch.float32 and narrow in (torch.float16, torch.bfloat16))


def expression(size: Any) -> object:
    return size.node.expr if isinstance(size, torch.SymInt | torch.SymFloat) else size


def equal(a: int, b: int) -> bool:
    if isinstance(a, int) and isinstance(b, int):
        return a == b
    if expression(a) == expression(b):
        return True
    examples = {size.node.hint if isinstance(size, torch.SymInt) else size for size in (a, b)}
    return (len(examples) == 1 or None in examples) and statically_known_true(a == b)  # which is slow


def is_positive(size: int) -> bool:
    return statically_known_true(size > 0)


def same_sizes(a: Sequence[int], b: Sequence[int]) -> bool:
    return len(a) == len(b) and all(map(equal, a, b))


def same_shape(a: Node, b: Node) -> bool:
    return same_sizes(shape(a), shape(b))


def same_count(a: Node, b: Node) -> bool:
    (plain, symbolic), (other_plain, other_symbolic) = _split(shape(a)), _split(shape(b))
    return plain == other_plain if same_sizes(symbolic, other_symbolic) else equal(numel(a), numel(b))


def same_rows(a: Node, b: Node) -> bool:
    """Both hold as many rows of the same width, however their leading axes are split."""
    one, other = shape(a), shape(b)
    return bool(one and other) and equal(one[-1], other[-1]) and same_count(a, b)


def has_strides(node: Node, strides: Sequence[int]) -> bool:
    axes = zip(shape(node), value(node).stride(), strides, strict=True)
    return all(equal(length, 1) or equal(have, want) for length, have, want in axes)


def is_dense(node: Node) -> bool:
    def strides(sizes: Sequence[int]) -> list[int]:
        return [product(sizes[axis + 1 :]) for axis in range(len(sizes))]

    # PyTorch counts a size that may be zero as at least one.
    return has_strides(node, strides(shape(node))) or has_strides(
        node, strides([torch.sym_max(size, 1) for size in shape(node)])
    )


def has_plain_rows(node: Node) -> bool:
    """Each row is dense, and all are the same distance apart."""
    sizes, strides = shape(node), value(node).stride()
    pitch = next((strides[axis] for axis in reversed(range(len(sizes) - 1)) if not equal(sizes[axis], 1)), 0)
    leading = [pitch * product(sizes[axis + 1 : -1]) for axis in range(len(sizes) - 1)]
    return bool(sizes) and has_strides(node, [*leading, 1])
