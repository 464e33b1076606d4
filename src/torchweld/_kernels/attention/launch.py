"""Binds an attention op to its kernels and launches them."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchweld import _source
from torchweld._kernels import epilogues
from torchweld._kernels.attention import masks, tiling
from torchweld._kernels.attention.merge import merge_kernel
from torchweld._kernels.attention.sweep import attention_kernel
from torchweld._kernels.operands import ALIGNMENT, constexprs
from torchweld._kernels.target import Target, target_of
from torchweld._specs import FP8, Attention, AttentionOp, Quantize, fits_in_a_head

_WIDEST_STRIDE = 2**23  # offsets within a step have 32 bits
_MASK_STEP = 2048


class _Heads(NamedTuple):
    pointer: Tensor
    batch_stride: int
    head_stride: int
    stride: int


class _Given(NamedTuple):
    q: _Heads
    k: _Heads
    v: _Heads  # Triton's tuples keep the name `values` for themselves
    mask: _Heads | None
    spans: _Heads | None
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
    paired: tl.constexpr  # values are read as 16-bit pairs


class _MergeShape(NamedTuple):
    width: tl.constexpr
    whole_row: tl.constexpr
    head_size: tl.constexpr
    splits: tl.constexpr
    block: tl.constexpr
    vector: tl.constexpr
    dtype: tl.constexpr
    needs_amax: tl.constexpr


class Launch(NamedTuple):
    kernel: Any
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]
    options: dict[str, Any]


def _heads(tensor: Tensor) -> _Heads:
    """An axis of one element broadcasts."""
    batch, heads, rows, _ = tensor.shape
    batch_stride, head_stride, stride, _ = tensor.stride()
    return _Heads(tensor, batch_stride * (batch > 1), head_stride * (heads > 1), stride * (rows > 1))


def _with_plain_rows(tensor: Tensor) -> Tensor:
    *strides, step = tensor.stride()
    is_aligned = math.gcd(tensor.data_ptr(), *(stride * tensor.itemsize for stride in strides), ALIGNMENT) >= 2
    if step == 1 and is_aligned and (strides[2] < _WIDEST_STRIDE or tensor.shape[2] == 1):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _distinct_rows(mask: Tensor, slots: int) -> Tensor:
    mask = mask[(None,) * (4 - mask.dim())]
    mask = mask[tuple(slice(None) if stride else slice(1) for stride in mask.stride()[:3])].expand(-1, -1, -1, slots)
    return mask if mask.stride(3) == 1 else mask.contiguous()


def _dot_dtype(spec: Attention[Tensor]) -> torch.dtype:
    return torch.float16 if spec.keys.dtype == FP8 and spec.queries.itemsize == 2 else spec.queries.dtype


def _block(spec: Attention[Tensor]) -> int:
    return max(triton.next_power_of_2(spec.queries.shape[3]), 32)


def tiling_of(spec: Attention[Tensor], target: Target) -> tiling.Tiling:
    (batch, heads, queries, _), (_, key_heads, slots, _) = spec.queries.shape, spec.keys.shape
    is_fp8 = spec.keys.dtype == FP8
    is_plain = spec.mask is None and spec.softcap is None and spec.window is None and not is_fp8
    sizes = (batch * key_heads, queries * heads // key_heads, slots, _block(spec), _dot_dtype(spec).itemsize)
    return tiling.choose(tiling.Problem(*sizes, is_fp8, is_plain), target)


def takes(quant: Quantize[Tensor], spec: Attention[Tensor], target: Target) -> bool:
    """Whether the kernels can run this epilogue themselves."""
    is_merged = quant.granularity != "tensor" and tiling_of(spec, target).splits > 1
    return is_merged or fits_in_a_head(quant, spec.queries.shape[3])


def plan(op: AttentionOp[Tensor], outputs: dict[str, Tensor], target: Target) -> Iterator[Launch]:
    """The launches that fill `outputs`."""
    spec, tiles = op.producer, tiling_of(op.producer, target)
    (batch, heads, queries, head_size), (_, key_heads, slots, _) = spec.queries.shape, spec.keys.shape
    # A fused multiply-add would skip a rounding that the eager quantizer makes.
    options = {"enable_fp_fusion": False} | ({"launch_pdl": True} if target.dependent_launch else {})
    mask = spans = None
    if spec.mask is not None:
        rows = _distinct_rows(spec.mask, slots)
        mask, spans = (
            _heads(rows),
            _heads(rows.new_empty((*rows.shape[:3], masks.SPAN_FIELDS.value), dtype=torch.int32)),
        )
        scan = (mask, spans.pointer, *rows.shape[1:], _MASK_STEP, target.dependent_launch)
        yield Launch(masks.torchweld_mask_spans, (math.prod(rows.shape[:3]),), scan, options)

    shape = _sweep_shape(spec, tiles, target)
    q, k, v = map(_with_plain_rows, (spec.queries, spec.keys, spec.values))
    given = _Given(
        _heads(q),
        _heads(k),
        _heads(v.view(torch.int16) if shape.paired.value else v),
        mask,
        spans,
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
        (given, epilogue.sink, value, partials, *counts, epilogue.finish, shape, *_identity(name, target)),
        {"num_warps": tiles.warps, "num_stages": tiles.stages, **options}
        | ({"maxnreg": tiles.registers} if tiles.registers else {}),
    )
    if merge is not None:
        yield merge


def _sweep_shape(spec: Attention[Tensor], tiles: tiling.Tiling, target: Target) -> _SweepShape:
    _, heads, queries, head_size = spec.queries.shape
    dot_dtype, few_rows = _dot_dtype(spec), tiles.rows == tiling.FEW_ROWS
    precision = "tf32x3" if dot_dtype == torch.float32 and target.warp_size == 32 else "ieee"
    widens_fp8 = spec.keys.dtype == FP8 and dot_dtype == torch.float16
    paired = widens_fp8 and few_rows and head_size % 32 == 0 and target.dependent_launch
    sizes = (heads, heads // spec.keys.shape[1], head_size, _block(spec))
    tile = (tiles.rows, few_rows, tiles.step, tiles.splits > 1, tiling.LONGEST_SHARE)
    flags = (spec.causal and queries > 1, spec.mask is not None, paired)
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
        (*arguments, *_identity(f"{_name(op)}_merge", target)),
        {"num_warps": tiles.warps, **options},
    )


def _name(op: AttentionOp[Tensor]) -> str:
    return "torchweld_attention" if op.epilogue is None else "torchweld_attention_quant"


def _identity(name: str, target: Target) -> tuple[str, str, bool]:
    return name, _source.digest("_kernels"), target.dependent_launch


def launch(op: AttentionOp[Tensor], outputs: dict[str, Tensor]) -> None:
    """For operands on a GPU that are not empty, and an epilogue that the kernels take."""
    device = op.producer.queries.device
    with torch.cuda.device(device.index):  # Triton launches on the current device, not the tensors'
        for kernel, grid, arguments, options in plan(op, outputs, target_of(device)):
            kernel[grid](*arguments, **options)
