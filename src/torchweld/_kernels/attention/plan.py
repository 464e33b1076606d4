"""Binds an attention op to its kernels."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from torchweld import _compat
from torchweld._ir.gpus import Gpu
from torchweld._ir.operands import Operand
from torchweld._ir.paging import PAGE_SIZE
from torchweld._ir.specs import FP8, Attention, AttentionOp
from torchweld._kernels.attention import masks, tiling
from torchweld._kernels.attention.merge import merge_kernel
from torchweld._kernels.attention.sweep import attention_kernel
from torchweld._kernels.common import epilogues
from torchweld._kernels.common.heads import Heads, as_heads, in_place, plain_rows
from torchweld._kernels.common.launcher import Count, Launcher, Pointer, identity, launch_options
from torchweld._kernels.common.operands import aligned, cdiv, constants, next_power_of_2, pointer


class _Operands(NamedTuple):
    q: Heads
    k: Heads
    v: Heads  # Triton's tuples keep the name `values` for themselves
    spans: Heads | None  # of a boolean mask
    words: Heads | None
    bias: Heads | None
    lengths: Pointer | None
    key_scale: Pointer | None
    value_scale: Pointer | None
    scale: float
    softcap: float | None
    window: int | None
    sinks: Pointer | None  # of the softmax; a kernel's `sink` is where its epilogue stores


class Partials(NamedTuple):
    sums: Pointer | None  # [tokens, splits, heads, head size]
    largest: Pointer | None  # [tokens, splits, heads]
    totals: Pointer | None
    arrivals: Pointer | None  # [tokens]; the first kernel zeroes it for the second


class _SweepShape(NamedTuple):
    heads: tl.constexpr
    group: tl.constexpr  # heads that share their keys
    head_size: tl.constexpr
    block: tl.constexpr
    rotary_size: tl.constexpr  # 0, unless the values are latents
    rotary_block: tl.constexpr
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
    page_size: tl.constexpr  # 0 for a dense cache
    in_order: tl.constexpr  # one loop, whose steps start at multiples of their length


class _MergeShape(NamedTuple):
    width: tl.constexpr
    whole_row: tl.constexpr
    head_size: tl.constexpr
    splits: tl.constexpr
    block: tl.constexpr
    vector: tl.constexpr
    dtype: tl.constexpr
    needs_amax: tl.constexpr


class Workspace(NamedTuple):
    """The tensors that one call makes for itself. They come just before its outputs."""

    mask: Any = None
    spans: Any = None
    words: Any = None
    sums: Any = None
    largest: Any = None
    totals: Any = None
    arrivals: Any = None
    value: Any = None
    prefix_sums: Any = None
    prefix_largest: Any = None
    prefix_totals: Any = None


_NO_WORKSPACE, _SPAN_FIELDS = (*Workspace(),), masks.SPAN_FIELDS.value
Digests = dict[object, tuple[Tensor, Tensor]]
_Launchers = tuple[Launcher | None, Launcher, Launcher | None, int]


def _distinct_rows(mask: Tensor, slots: int) -> Tensor:
    """A mask with four axes, dense along the last, and of one element along those that repeat."""
    if mask.dim() == 4 and mask.shape[3] == slots and mask.is_contiguous():
        return mask
    mask = mask[(None,) * (4 - mask.dim())]
    mask = mask[tuple(slice(None) if stride else slice(1) for stride in mask.stride()[:3])].expand(-1, -1, -1, slots)
    return mask if mask.stride(3) == 1 else mask.contiguous()


def _in_pairs(codes: Tensor) -> tuple[Tensor, int, int, int]:
    """A view of FP8 codes, with strides for reading them two at a time."""
    codes, batch_stride, head_stride, stride = plain_rows(codes)
    return codes, batch_stride // 2, head_stride // 2, stride // 2


def _is_masked(spec: Attention[Operand]) -> bool:
    return spec.mask is not None and spec.mask.dtype == torch.bool


def _dot_dtype(spec: Attention[Operand]) -> torch.dtype:
    return torch.float16 if spec.keys.dtype == FP8 and spec.queries.dtype.itemsize == 2 else spec.queries.dtype


def _block(spec: Attention[Operand]) -> int:
    return max(next_power_of_2(spec.sized_like_output.shape[3]), 32)


def problem_of(spec: Attention[Operand], batch: int, queries: int, slots: int) -> tiling.Problem:
    heads, key_heads, is_fp8 = spec.queries.shape[1], spec.keys.shape[1], spec.keys.dtype == FP8
    is_plain = spec.mask is None and spec.softcap is None and spec.window is None and not is_fp8
    sizes = (batch * key_heads, queries * heads // key_heads, slots, _block(spec), _dot_dtype(spec).itemsize)
    return tiling.Problem(*sizes, is_fp8, _is_masked(spec), is_plain, spec.is_latent)


def tiling_of(spec: Attention[Operand], gpu: Gpu, batch: int, queries: int, slots: int) -> tiling.Tiling:
    return tiling.choose(problem_of(spec, batch, queries, slots), gpu)


class Kernels:
    """What dense and paged attention share. An epilogue must fit in a head, unless the slots are split."""

    def __init__(self, op: AttentionOp[Operand], outputs: dict[str, Operand], gpu: Gpu) -> None:
        self._op, self._gpu, spec = op, gpu, op.producer
        self._heads, self._key_heads = spec.queries.shape[1], spec.keys.shape[1]
        self._head_size = spec.sized_like_output.shape[3]
        self._width = self._heads * self._head_size
        self._name = "attention" if op.epilogue is None else "attention_quant"
        (self._epilogue,) = epilogues.BINDERS[type(op.epilogue)](op.epilogue, outputs, gpu)
        self._value = pointer(outputs.get("value"))
        self._places = Workspace(*range(-len(outputs) - len(Workspace._fields), -len(outputs)))

    def _options(self, **options: Any) -> dict[str, Any]:
        return launch_options(self._gpu, self._op.dependent_launch, **options)

    def _operands(self, shape: _SweepShape) -> _Operands:
        spec = self._op.producer
        pairs = (_in_pairs, torch.int16) if shape.paired.value else ()
        return _Operands(
            q=as_heads(spec.queries.index),
            k=as_heads(spec.keys.index),
            v=as_heads(spec.values.index, *pairs),
            spans=None,
            words=None,
            bias=None,
            lengths=aligned(spec.lengths),
            key_scale=pointer(spec.key_scale),
            value_scale=pointer(spec.value_scale),
            scale=spec.queries.shape[3] ** -0.5 if spec.scale is None else spec.scale,
            softcap=spec.softcap,
            window=spec.window,
            sinks=aligned(spec.sinks),
        )

    def _counts_arrivals(self, merged_block: int) -> bool:
        return self._epilogue.needs_amax and merged_block < self._width

    def _merge_workspace(self, like: Tensor, tokens: int, splits: int, merged_block: int) -> dict[str, Any]:
        made: dict[str, Any] = {}
        empty = _compat.allocator(like.device)
        for name, size in (("sums", self._width), ("largest", self._heads), ("totals", self._heads)):
            made[name] = empty((tokens, splits, size), (splits * size, size, 1), torch.float32)
        if self._counts_arrivals(merged_block):
            made["arrivals"] = empty((tokens,), (1,), torch.int32)
            made["value"] = None if self._value else empty((tokens, self._width), (self._width, 1), like.dtype)
        return made

    def _merge(self, splits: int) -> tuple[Partials, Launcher, int]:
        epilogue, places, width = self._epilogue, self._places, self._width
        tiles = tiling.choose_merge(splits, width, epilogue.needs_amax, self._gpu)
        arrivals, value = None, self._value
        if self._counts_arrivals(tiles.block):
            arrivals, value = Pointer(places.arrivals), value or Pointer(places.value)
        partials = Partials(Pointer(places.sums), Pointer(places.largest), Pointer(places.totals), arrivals)
        shape = _MergeShape(
            **constants(width=width, whole_row=next_power_of_2(width), head_size=self._head_size),
            **constants(splits=tiles.splits, block=tiles.block, vector=tiles.vector),
            **constants(dtype=self._op.producer.queries.dtype, needs_amax=epilogue.needs_amax),
        )
        arguments = (partials, epilogue.sink, value, Count(0), Count(1), epilogue.finish, shape)
        named = (*arguments, *identity(f"{self._name}_merge", self._gpu))
        return partials, Launcher(merge_kernel, named, self._options(num_warps=tiles.warps)), tiles.block


class AttentionKernels(Kernels):
    """For a dense cache, and operands that are not empty."""

    def __init__(self, op: AttentionOp[Operand], outputs: dict[str, Operand], gpu: Gpu) -> None:
        super().__init__(op, outputs, gpu)
        self._launchers = functools.cache(self._launchers)  # type: ignore[method-assign]
        self._choose = functools.lru_cache(maxsize=1024)(self._choose)  # type: ignore[method-assign]

    def __call__(
        self, tensors: Sequence[Tensor], outputs: Sequence[Tensor], tiles: tiling.Tiling, digests: Digests | None = None
    ) -> None:
        """Calls that are given the same `digests` must have the same mask."""
        spec = self._op.producer
        q, slots = tensors[spec.queries.index], tensors[spec.keys.index].shape[2]
        batch, _, queries, _ = q.shape
        digest, sweep, merge, merged_block = self._choose(tiles, queries > 1)
        tokens, every = batch * queries, [*tensors, *_NO_WORKSPACE, *outputs]
        if merge is not None:
            made = self._merge_workspace(q, tokens, tiles.splits, merged_block)
            every = [*tensors, *Workspace(**made), *outputs]
        if digest is not None:
            # Another stream may not have waited for a digest.
            key = (slots, tiles.step, q.is_cuda and _compat.current_stream(q.get_device()))
            digests = {} if digests is None else digests
            if key not in digests:
                digests[key] = self._digest(digest, every, slots, tiles.step)
            every[self._places.spans], every[self._places.words] = digests[key]
        elif spec.mask is not None:
            every[self._places.mask] = _distinct_rows(tensors[spec.mask.index], slots)
        programs = batch * self._key_heads * cdiv(queries * self._heads // self._key_heads, tiles.rows)
        sweep((programs, tiles.splits), every, queries, slots, tokens, tiles.wanted_splits)
        if merge is not None:
            merge((tokens, cdiv(self._width, merged_block)), every, tiles.splits, tokens)

    def _digest(self, launcher: Launcher, every: list[Any], slots: int, step: int) -> tuple[Tensor, Tensor]:
        """The spans and the words of the mask among a call's tensors."""
        operand, places = self._op.producer.mask, self._places
        assert operand is not None
        every[places.mask] = mask = _distinct_rows(every[operand.index], slots)
        (batch, heads, rows, _), empty = mask.shape, _compat.allocator(mask.device)
        word = torch.int64 if step > 32 else torch.int32
        for place, size, dtype in (places.spans, _SPAN_FIELDS, torch.int32), (places.words, cdiv(slots, step), word):
            every[place] = empty((batch, heads, rows, size), (heads * rows * size, rows * size, size, 1), dtype)
        launcher((batch * heads * rows, 1), every, heads, rows, slots)
        return every[places.spans], every[places.words]

    def _choose(self, tiles: tiling.Tiling, several_queries: bool) -> _Launchers:
        return self._launchers(*tiles[:5], next_power_of_2(tiles.splits), several_queries)

    def _launchers(self, *sizes: Any) -> _Launchers:
        """For a tiling's fields and whether there are several queries: the three kernels, and the merge's block."""
        spec, places, tiles = self._op.producer, self._places, tiling.Tiling(*sizes[:-1])
        shape = sweep_shape(spec, tiles, sizes[-1], self._gpu)
        digest = spans = words = None
        mask = as_heads(places.mask, in_place)
        if _is_masked(spec):
            spans, words = as_heads(places.spans, in_place), as_heads(places.words, in_place)
            stored = (Pointer(places.spans), Pointer(places.words))
            warps = 4 if tiles.rows == tiling.FEW_ROWS else 1  # many rows fill the GPU, and may be short
            steps = warps * masks.SLOTS_OF_A_WARP // tiles.step
            arguments = (mask, *stored, *map(Count, range(3)), tiles.step, steps, self._gpu.dependent_launch)
            digest = Launcher(
                masks.torchweld_digest_mask, arguments, self._options(num_warps=warps), gives_indices=True
            )
        operands = self._operands(shape)._replace(spans=spans, words=words, bias=mask if shape.biased.value else None)
        epilogue, value, name, partials, merge, block = self._epilogue, self._value, self._name, None, None, 0
        if tiles.splits > 1:
            partials, merge, block = self._merge(tiles.splits)
            epilogue, value, name = epilogues.BoundEpilogue(), None, "attention_split"
        arguments = (operands, epilogue.sink, value, partials, *map(Count, range(4)), epilogue.finish, shape)
        options = self._options(num_warps=tiles.warps, num_stages=tiles.stages, maxnreg=tiles.registers)
        return digest, Launcher(attention_kernel, (*arguments, *identity(name, self._gpu)), options), merge, block


def sweep_shape(
    spec: Attention[Operand], tiles: tiling.Tiling, several_queries: bool, gpu: Gpu, in_order: bool = False
) -> _SweepShape:
    heads, head_size = spec.queries.shape[1], spec.sized_like_output.shape[3]
    rotary_size = spec.keys.shape[3] if spec.is_latent else 0
    dot_dtype, few_rows = _dot_dtype(spec), tiles.rows == tiling.FEW_ROWS
    widens_fp8 = spec.keys.dtype == FP8 and dot_dtype == torch.float16 and not spec.is_latent
    return _SweepShape(
        **constants(heads=heads, group=heads // spec.keys.shape[1], head_size=head_size, block=_block(spec)),
        **constants(rotary_size=rotary_size, rotary_block=max(next_power_of_2(rotary_size), 32)),
        **constants(rows=tiles.rows, few_rows=few_rows, step=tiles.step, in_order=in_order),
        **constants(is_split=tiles.splits > 1, longest_share=tiling.LONGEST_SHARE),
        **constants(dtype=spec.queries.dtype, dot_dtype=dot_dtype),
        **constants(precision="tf32x3" if dot_dtype == torch.float32 and not gpu.is_amd else "ieee"),
        **constants(causal=spec.causal and several_queries, page_size=PAGE_SIZE if spec.paging else 0),
        **constants(masked=_is_masked(spec), biased=spec.mask is not None and not _is_masked(spec)),
        **constants(paired=widens_fp8 and few_rows and head_size % 32 == 0 and gpu.dependent_launch),
        **constants(
            keeps_order=spec.softcap is None and spec.key_scale is None and (spec.scale is None or spec.scale > 0)
        ),
    )
