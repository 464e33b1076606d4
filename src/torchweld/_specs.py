"""What a row op computes, as frozen values: an optional residual add, a producer of rows, and an epilogue.

`T` is a tensor when an op runs and a graph node when a recogniser describes code. An op's schema is
generated from these fields, so a compiled graph holds the whole spec. Fields named `*_steps` are
programs of `torchweld._steps`. Arithmetic is in fp32, and each dtype field is a rounding.
"""

from dataclasses import dataclass
from typing import Generic, TypeVar

import torch

T = TypeVar("T")

ACTIVATION_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
FP8 = torch.float8_e4m3fn
FP8_FNUZ = torch.float8_e4m3fnuz
CODE_RANGES = {FP8: (-448.0, 448.0), FP8_FNUZ: (-240.0, 240.0), torch.int8: (-128.0, 127.0)}
GROUP_SIZES = (32, 64, 128)


@dataclass(frozen=True)
class Add(Generic[T]):
    """Turns the producer's x into x * branch_scale + residual, and stores that as `sum_dtype`."""

    residual: T
    sum_dtype: torch.dtype
    round_sum: bool  # the producer reads the stored sum, not the fp32 one
    branch_scale: float = 1.0  # the product is rounded to x's dtype


@dataclass(frozen=True)
class Producer(Generic[T]):
    """Rows along the last axis of `x`. On its own, it yields them unchanged."""

    x: T


@dataclass(frozen=True)
class Norm(Producer[T]):
    """dtype(weighted_dtype(normed_dtype(v * root) * weight_steps(weight)) + bias).

    The root is `root_steps`, with `eps` as their operand, of the mean or sum of square_dtype(v * v).
    """

    weight: T | None = None
    bias: T | None = None
    eps: float = 0.0
    square_dtype: torch.dtype = torch.float32
    averages: bool = True
    root_steps: str = "add $; rsqrt"
    divides: bool = False  # v / root
    weight_steps: str = ""
    weight_first: bool = False  # normed_dtype(v * weight) * root
    normed_dtype: torch.dtype = torch.float32
    weighted_dtype: torch.dtype = torch.float32
    dtype: torch.dtype = torch.float32


@dataclass(frozen=True)
class RMSNorm(Norm[T]):
    """v = x."""


@dataclass(frozen=True)
class LayerNorm(Norm[T]):
    """v = x - mean(x)."""


@dataclass(frozen=True)
class Activation(Producer[T]):
    """dtype(activated_dtype(function(x)) * up). Each op within the function rounds to `inner_dtype`."""

    function: str
    up: T | None = None
    inner_dtype: torch.dtype = torch.float32
    activated_dtype: torch.dtype = torch.float32
    dtype: torch.dtype = torch.float32


@dataclass(frozen=True)
class Quantize(Generic[T]):
    """codes = code_steps(value), whose operand is the factor.

    If `granularity` is "static", the factor is `factor_steps` of `given`. If it is "tensor", "token" or
    "group", the factor and the stored scale are their steps of the largest magnitude there, and `given`
    is the operand of both.
    """

    code_dtype: torch.dtype
    granularity: str
    code_steps: str
    given: T | None = None  # one element
    factor_steps: str = ""
    scale_steps: str = ""
    scale_dtype: torch.dtype = torch.float32
    group_size: int = 0
    column_alignment: int = 0  # if not 0, scales are column-major, and columns start at multiples of it


@dataclass(frozen=True)
class Pad:
    """`count` zeros after each row."""

    count: int
    padded_dtype: torch.dtype


@dataclass(frozen=True)
class RowOp(Generic[T]):
    producer: Producer[T]
    epilogue: Quantize[T] | Pad | None = None
    add: Add[T] | None = None
    store_value: bool = False  # the producer's own result is wanted beside the epilogue's


def output_names(op: RowOp[T]) -> list[str]:
    """The tensors that `op` returns, in order."""
    names = ["value"] if op.store_value or op.epilogue is None else []
    if op.add is not None:
        names.append("residual")
    if isinstance(op.epilogue, Quantize):
        names += ["codes"] if op.epilogue.granularity == "static" else ["codes", "scales"]
    if isinstance(op.epilogue, Pad):
        names.append("padded")
    return names
