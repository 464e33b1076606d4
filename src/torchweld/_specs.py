"""What a row op computes, as frozen values: a producer of rows and an epilogue that consumes them.

`T` is a tensor when an op runs and a graph node when a recogniser describes code. An op's schema is
generated from these fields, so a compiled graph holds the whole spec.
"""

from dataclasses import dataclass
from typing import Generic, TypeVar

import torch

T = TypeVar("T")

ACTIVATION_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
FP8 = torch.float8_e4m3fn

LARGEST_CODE = {FP8: 448.0}
SCALE_FLOOR = {FP8: 1 / (512 * 448.0)}


@dataclass(frozen=True)
class Producer(Generic[T]):
    """Rows along the last axis of `x`. On its own, it yields them unchanged."""

    x: T


@dataclass(frozen=True)
class RMSNorm(Producer[T]):
    """dtype(normed_dtype(v * rsqrt(mean(v^2) + eps)) * (weight + weight_offset)), for v = x in fp32."""

    weight: T | None
    eps: float
    weight_offset: float
    normed_dtype: torch.dtype
    dtype: torch.dtype


@dataclass(frozen=True)
class AddRMSNorm(RMSNorm[T]):
    """The norm of v = x + residual in fp32. The sum is stored as `residual_dtype`."""

    residual: T
    residual_dtype: torch.dtype
    round_sum: bool  # the norm reads the stored sum, not the fp32 one


@dataclass(frozen=True)
class Quantize(Generic[T]):
    """Codes with value ~ code * scale. Without a static `scale`, each row gets its own."""

    code_dtype: torch.dtype
    scale: T | None
    scale_ub: T | None


@dataclass(frozen=True)
class RowOp(Generic[T]):
    """A producer joined with an epilogue, or alone."""

    producer: Producer[T]
    epilogue: Quantize[T] | None
    store_value: bool  # the producer's own result is wanted too


def output_names(op: RowOp[T]) -> list[str]:
    """The tensors that `op` returns, in order."""
    names = ["value"] if op.store_value else []
    if isinstance(op.producer, AddRMSNorm):
        names.append("residual")
    if op.epilogue is not None:
        names += ["codes", "scales"] if op.epilogue.scale is None else ["codes"]
    return names


def own_rms_norm(
    x: torch.Tensor, weight: torch.Tensor | None, eps: float, residual: torch.Tensor | None
) -> RMSNorm[torch.Tensor]:
    """The norm of torchweld's own layers: it reads the unrounded sum, and rounds before the weight."""
    if residual is None:
        return RMSNorm(x, weight, eps, 0.0, x.dtype, x.dtype)
    sum_dtype = torch.promote_types(x.dtype, residual.dtype)
    return AddRMSNorm(x, weight, eps, 0.0, x.dtype, x.dtype, residual, sum_dtype, round_sum=False)
