"""Binds an attention op to its kernels and launches them."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchweld._ir.specs import FP8, Attention, AttentionOp, Quantize, fits_in_a_head
from torchweld._kernels.attention import masks, tiling
from torchweld._kernels.attention.merge import merge_kernel
from torchweld._kernels.attention.sweep import attention_kernel
from torchweld._kernels.common import epilogues
from torchweld._kernels.common.heads import Heads, as_heads, distinct_rows, with_plain_rows
from torchweld._kernels.common.launcher import Launch, identity, launch_options, run
from torchweld._kernels.common.operands import constexprs
from torchweld._kernels.common.target import Target, target_of


class _Operands(NamedTuple):
    q: Heads
    k: Heads
    v: Heads  # Triton's tuples keep the name `values` for themselves
    spans: Heads | None  # of a boolean mask
    words: Heads | None
    bias: Heads | None
    lengths: Tensor | None
    key_scale: Tensor | None
    value_scale: Tensor | None
    scale: float
    softcap: float | None
    window: int | None


class _Partials(NamedTuple):
    sums: Tensor  # [tokens, splits, heads, head size]
    largest: Tensor  # [tokens, splits, heads]
    totals: Tensor
    arrivals: Tensor | None  # [tokens]; the first kernel zeroes it for the second


class _SweepShape(NamedTuple):
    heads: tl.constexpr
    group: tl.constexpr  # heads that share their keys
    head_size: tl.constexpr
    block: tl.constexpr
    rows: tl.constexpr
    few_rows: tl.constexpr
    step: tl.constexpr
    is_split: tl.constexpr
    longest_share: tl.constexpr
    dtype: tl.constexpr
    dot_dtype: tl.constexpr
    precision: tl.constexpr
    causal: tl.constexpr
    masked: tl.constexpr
    biased: tl.constexpr
    paired: tl.constexpr  # values are read as 16-bit pairs
    keeps_order: tl.constexpr  # the largest product gives the largest score


class _MergeShape(NamedTuple):
    width: tl.constexpr
    whole_row: tl.constexpr
    head_size: tl.constexpr
    splits: tl.constexpr
    block: tl.constexpr
    vector: tl.constexpr
    dtype: tl.constexpr
    needs_amax: tl.constexpr


def _is_masked(spec: Attention[Tensor]) -> bool:
    return spec.mask is not None and spec.mask.dtype == torch.bool


def _dot_dtype(spec: Attention[Tensor]) -> torch.dtype:
    return torch.float16 if spec.keys.dtype == FP8 and spec.queries.itemsize == 2 else spec.queries.dtype


def _block(spec: Attention[Tensor]) -> int:
    return max(triton.next_power_of_2(spec.queries.shape[3]), 32)


def tiling_of(spec: Attention[Tensor], target: Target) -> tiling.Tiling:
    (batch, heads, queries, _), (_, key_heads, slots, _) = spec.queries.shape, spec.keys.shape
    is_fp8 = spec.keys.dtype == FP8
    is_plain = spec.mask is None and spec.softcap is None and spec.window is None and not is_fp8
    sizes = (batch * key_heads, queries * heads // key_heads, slots, _block(spec), _dot_dtype(spec).itemsize)
    return tiling.choose(tiling.Problem(*sizes, is_fp8, _is_masked(spec), is_plain), target)


def takes(quant: Quantize[Tensor], spec: Attention[Tensor], target: Target) -> bool:
    """Whether the kernels can run this epilogue themselves."""
    is_merged = quant.granularity != "tensor" and tiling_of(spec, target).splits > 1
    return is_merged or fits_in_a_head(quant, spec.queries.shape[3])


def plan(op: AttentionOp[Tensor], outputs: dict[str, Tensor], target: Target) -> Iterator[Launch]:
    """The launches that fill `outputs`."""
    spec, tiles = op.producer, tiling_of(op.producer, target)
    (batch, heads, queries, head_size), (_, key_heads, slots, _) = spec.queries.shape, spec.keys.shape
    options = launch_options(target)
    spans = words = bias = None
    if spec.mask is not None and _is_masked(spec):
        spans, words, digest = _plan_digest(distinct_rows(spec.mask, slots), tiles.step, options, target)
        yield digest
    elif spec.mask is not None:
        bias = as_heads(distinct_rows(spec.mask, slots))

    shape = _sweep_shape(spec, tiles, target)
    q, k, v = map(with_plain_rows, (spec.queries, spec.keys, spec.values))
    operands = _Operands(
        as_heads(q),
        as_heads(k),
        as_heads(v.view(torch.int16) if shape.paired.value else v),
        spans,
        words,
        bias,
        None if spec.lengths is None else spec.lengths.contiguous(),
        spec.key_scale,
        spec.value_scale,
        head_size**-0.5 if spec.scale is None else spec.scale,
        spec.softcap,
        spec.window,
    )
    (epilogue,) = epilogues.BINDERS[type(op.epilogue)](op.epilogue, outputs, target)
    value, partials, merge = outputs.get("value"), None, None
    if tiles.splits > 1:
        partials, merge = _plan_merge(op, tiles.splits, epilogue, value, options, target)
        epilogue, value = epilogues.BoundEpilogue(), None
    counts = (queries, slots, batch * queries, tiles.wanted_splits)
    name = _name(op) if merge is None else "torchweld_attention_split"
    yield Launch(
        attention_kernel,
        (batch * key_heads * triton.cdiv(queries * heads // key_heads, tiles.rows), tiles.splits),
        (operands, epilogue.sink, value, partials, *counts, epilogue.finish, shape, *identity(name, target)),
        {"num_warps": tiles.warps, "num_stages": tiles.stages, **options}
        | ({"maxnreg": tiles.registers} if tiles.registers else {}),
    )
    if merge is not None:
        yield merge


def _plan_digest(mask: Tensor, step: int, options: dict[str, Any], target: Target) -> tuple[Heads, Heads, Launch]:
    *rows, slots = mask.shape
    spans = mask.new_empty((*rows, masks.SPAN_FIELDS.value), dtype=torch.int32)
    words = mask.new_empty((*rows, triton.cdiv(slots, step)), dtype=torch.int64 if step > 32 else torch.int32)
    arguments = (as_heads(mask), spans, words, *mask.shape[1:], step, target.dependent_launch)
    return as_heads(spans), as_heads(words), Launch(masks.torchweld_digest_mask, (math.prod(rows),), arguments, options)


def _sweep_shape(spec: Attention[Tensor], tiles: tiling.Tiling, target: Target) -> _SweepShape:
    _, heads, queries, head_size = spec.queries.shape
    dot_dtype, few_rows = _dot_dtype(spec), tiles.rows == tiling.FEW_ROWS
    precision = "tf32x3" if dot_dtype == torch.float32 and target.warp_size == 32 else "ieee"
    widens_fp8 = spec.keys.dtype == FP8 and dot_dtype == torch.float16
    paired = widens_fp8 and few_rows and head_size % 32 == 0 and target.dependent_launch
    sizes = (heads, heads // spec.keys.shape[1], head_size, _block(spec))
    tile = (tiles.rows, few_rows, tiles.step, tiles.splits > 1, tiling.LONGEST_SHARE)
    keeps_order = spec.softcap is None and spec.key_scale is None and (spec.scale is None or spec.scale > 0)
    is_masked = _is_masked(spec)
    flags = (spec.causal and queries > 1, is_masked, spec.mask is not None and not is_masked, paired, keeps_order)
    return _SweepShape(*constexprs(*sizes, *tile, spec.queries.dtype, dot_dtype, precision, *flags))


def _plan_merge(
    op: AttentionOp[Tensor],
    splits: int,
    epilogue: epilogues.BoundEpilogue,
    value: Tensor | None,
    options: dict[str, Any],
    target: Target,
) -> tuple[_Partials, Launch]:
    q = op.producer.queries
    batch, heads, queries, head_size = q.shape
    tokens, width = batch * queries, heads * head_size
    tiles = tiling.choose_merge(splits, width, epilogue.needs_amax, target)
    arrivals = None
    if epilogue.needs_amax and tiles.block < width:
        arrivals = q.new_empty(tokens, dtype=torch.int32)
        value = q.new_empty(tokens, width) if value is None else value
    sums, largest, totals = (q.new_empty(tokens, splits, size, dtype=torch.float32) for size in (width, heads, heads))
    partials = _Partials(sums, largest, totals, arrivals)
    sizes = (width, triton.next_power_of_2(width), head_size, tiles.splits, tiles.block, tiles.vector)
    shape = _MergeShape(*constexprs(*sizes, q.dtype, epilogue.needs_amax))
    arguments = (partials, epilogue.sink, value, splits, tokens, epilogue.finish, shape)
    return partials, Launch(
        merge_kernel,
        (tokens, triton.cdiv(width, tiles.block)),
        (*arguments, *identity(f"{_name(op)}_merge", target)),
        {"num_warps": tiles.warps, **options},
    )


def _name(op: AttentionOp[Tensor]) -> str:
    return "torchweld_attention" if op.epilogue is None else "torchweld_attention_quant"


def launch(op: AttentionOp[Tensor], outputs: dict[str, Tensor]) -> None:
    """For operands on a GPU that are not empty, and an epilogue that the kernels take."""
    run(plan(op, outputs, target_of(op.producer.queries.device)))
