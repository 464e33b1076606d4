"""Binds a paged attention op to its launches: shared prefixes, decode tokens, their merge, and prefill chunks."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchweld import _compat
from torchweld._ir.gpus import Gpu
from torchweld._ir.operands import Operand
from torchweld._ir.paging import TILE_TOKENS, WorkItem, WorkSizes
from torchweld._ir.specs import AttentionOp
from torchweld._kernels.attention import tiling
from torchweld._kernels.attention.paged import paged_kernel
from torchweld._kernels.attention.plan import Kernels, Partials, Workspace, problem_of, sweep_shape
from torchweld._kernels.common.epilogues import BoundEpilogue
from torchweld._kernels.common.heads import as_heads, plain_rows
from torchweld._kernels.common.launcher import Count, Launcher, Pointer, identity
from torchweld._kernels.common.operands import aligned, cdiv, next_power_of_2

_ABSENT = Partials(None, None, None, None)  # Triton cannot compare a tuple with None


def _by_token(queries: Tensor) -> tuple[Tensor, int, int, int]:
    """A view in which an item's next query is the next of the batch."""
    queries, token_stride, head_stride, _ = plain_rows(queries)
    return queries, token_stride, head_stride, token_stride


class _Sweeps(Kernels):
    _persistent: Launcher | None = None

    def is_persistent(self, tokens: int, sizes: WorkSizes) -> bool:
        """Whether a step's prompts take that kernel. It has no epilogue."""
        fills = sizes.prefills > 0 and tiling.fills_persistent(tokens - sizes.decodes, self._heads, self._gpu)
        return fills and self._persistent is not None

    def _sweep(
        self,
        name: str,
        tiles: tiling.Tiling,
        causal: bool = False,
        partials: Partials | None = None,
        prefix: Partials | None = None,
        counts_sinks: bool = True,
    ) -> Launcher:
        spec = self._op.producer
        assert spec.paging is not None
        shape = sweep_shape(spec, tiles, causal, self._gpu, in_order=self._op.batch_invariant)
        operands = self._operands(shape)._replace(q=as_heads(spec.queries.index, _by_token))
        if not counts_sinks:
            operands = operands._replace(sinks=None)
        epilogue, value = (BoundEpilogue(), None) if partials else (self._epilogue, self._value)
        tensors = (
            operands,
            Pointer(spec.paging.table.index),
            epilogue.sink,
            value,
            partials or _ABSENT,
            prefix or _ABSENT,
        )
        arguments = (*tensors, *map(Count, range(6)), epilogue.finish, shape, *identity(name, self._gpu))
        options = self._options(num_warps=tiles.warps, num_stages=tiles.stages, maxnreg=tiles.registers)
        return Launcher(paged_kernel, arguments, options)

    def _launch(
        self,
        tensors: Sequence[Any],
        sizes: WorkSizes,
        launcher: Launcher,
        tiles: tiling.Tiling,
        skipped: int,
        items: int,
        widest: int,
    ) -> None:
        """For the `items` after the `skipped` ones, of `widest` tokens at most."""
        tokens = tensors[self._op.producer.queries.index].shape[0]
        blocks = cdiv(widest * self._heads // self._key_heads, tiles.rows)
        counts = (sizes.start + skipped * len(WorkItem._fields), blocks, sizes.groups, sizes.group, tokens)
        launcher((items * blocks * self._key_heads, tiles.splits), tensors, *counts, tiles.wanted_splits)


class InvariantKernels(_Sweeps):
    """One build takes every query through all its slots in order, with no splits and no shared prefixes."""

    def __init__(self, op: AttentionOp[Operand], outputs: dict[str, Operand], gpu: Gpu) -> None:
        super().__init__(op, outputs, gpu)
        self._tiles = tiling.choose_invariant(problem_of(op.producer, 1, TILE_TOKENS, 0), gpu)
        self._launcher = self._sweep(f"{self._name}_invariant", self._tiles, causal=True)

    def decode_tiling(self, decodes: int, longest: int) -> tiling.Tiling:
        return self._tiles

    def __call__(self, tensors: Sequence[Tensor], outputs: Sequence[Tensor], sizes: WorkSizes) -> None:
        for skipped, items, widest in (0, sizes.decodes, 1), (sizes.decodes, sizes.prefills, sizes.widest):
            if items:
                self._launch((*tensors, *outputs), sizes, self._launcher, self._tiles, skipped, items, widest)


class PagedKernels(_Sweeps):
    def __init__(self, op: AttentionOp[Operand], outputs: dict[str, Operand], gpu: Gpu) -> None:
        super().__init__(op, outputs, gpu)
        places = self._places
        self._prefix = Partials(
            Pointer(places.prefix_sums), Pointer(places.prefix_largest), Pointer(places.prefix_totals), None
        )
        problem = problem_of(op.producer, 1, TILE_TOKENS, 0)
        self._tiles, self._prefix_tiles = tiling.choose_prefill(problem, gpu), tiling.choose_prefix(problem, gpu)
        # The decode items count the sinks.
        self._prefixes = self._sweep("attention_prefix", self._prefix_tiles, partials=self._prefix, counts_sinks=False)
        self._prefills = self._sweep(f"{self._name}_prefill", self._tiles, causal=True)
        self._persistent = self._persistent_launcher() if _suits_persistent_kernel(op, gpu) else None
        self._decode = functools.cache(self._decode)  # type: ignore[method-assign]
        self.decode_tiling = functools.lru_cache(maxsize=1024)(self.decode_tiling)  # type: ignore[method-assign]

    def decode_tiling(self, decodes: int, longest: int) -> tiling.Tiling:
        return tiling.choose_decode(problem_of(self._op.producer, max(decodes, 1), 1, longest), self._gpu)

    def __call__(self, tensors: Sequence[Tensor], outputs: Sequence[Tensor], sizes: WorkSizes) -> None:
        q, tiles = tensors[self._op.producer.queries.index], self.decode_tiling(sizes.decodes, sizes.longest)
        tokens, made = q.shape[0], dict[str, Any]()
        shares = sizes.prefixes > 0 and self._op.producer.window is None
        decode, merge, merged_block = self._decode(*tiles[:5], next_power_of_2(tiles.splits), shares)
        if merge is not None:
            made |= self._merge_workspace(q, sizes.decodes, tiles.splits, merged_block)
        if shares:
            for name, size in (("sums", self._width), ("largest", self._heads), ("totals", self._heads)):
                made[f"prefix_{name}"] = q.new_empty((sizes.decodes, size), dtype=torch.float32)
        tensors = (*tensors, *Workspace(**made), *outputs)
        launch = functools.partial(self._launch, tensors, sizes)
        if shares:
            widest = min(sizes.decodes, TILE_TOKENS)
            launch(self._prefixes, self._prefix_tiles, sizes.decodes + sizes.prefills, sizes.prefixes, widest)
        if sizes.decodes:
            launch(decode, tiles, 0, sizes.decodes, 1)
            if merge is not None:
                merge((sizes.decodes, cdiv(self._width, merged_block)), tensors, tiles.splits, tokens)
        if self._persistent and self.is_persistent(tokens, sizes):
            blocks = cdiv(sizes.widest * self._heads // self._key_heads, tiling.PERSISTENT.rows)
            count, start = (
                sizes.prefills * blocks * self._key_heads,
                sizes.start + sizes.decodes * len(WorkItem._fields),
            )
            grid = min(count, self._gpu.multiprocessors), 1
            self._persistent(grid, tensors, start, blocks, count, sizes.groups, sizes.group)
        elif sizes.prefills:
            launch(self._prefills, self._tiles, sizes.decodes, sizes.prefills, sizes.widest)

    def _decode(self, *sizes: Any) -> tuple[Launcher, Launcher | None, int]:
        """For a tiling's fields and whether prefix items have run: the sweep, the merge, and the merge's block."""
        tiles, prefix = tiling.Tiling(*sizes[:-1]), self._prefix if sizes[-1] else None
        partials, merge, block = (None, None, 0) if tiles.splits == 1 else self._merge(tiles.splits)
        if prefix is None and _suits_latent_kernel(self._op, self._gpu):
            return self._latent(tiles, partials), merge, block
        name = "attention_split" if partials else f"{self._name}_decode"
        return self._sweep(name, tiles, partials=partials, prefix=prefix), merge, block

    def _persistent_launcher(self) -> Launcher:
        from torchweld._kernels.attention.persistent import prefill_kernel  # other releases of Triton may not import it

        spec = self._op.producer
        assert spec.paging is not None
        shape = sweep_shape(spec, tiling.PERSISTENT, True, self._gpu)
        read = tuple(map(aligned, (spec.queries, spec.keys, spec.values))), self._operands(shape).scale
        arguments = (*read, Pointer(spec.paging.table.index), self._value, *map(Count, range(5)), shape)
        named = (*arguments, *identity("attention_prefill_persistent", self._gpu))
        return Launcher(prefill_kernel, named, self._options(num_warps=tiling.PERSISTENT.warps))

    def _latent(self, tiles: tiling.Tiling, partials: Partials | None) -> Launcher:
        from torchweld._kernels.attention.latent import latent_kernel  # other releases of Triton may not import it

        spec = self._op.producer
        assert spec.paging is not None
        shape = sweep_shape(spec, tiles, False, self._gpu)
        read = aligned(spec.queries), (aligned(spec.values), aligned(spec.keys)), self._operands(shape).scale
        written = (None, partials) if partials else (self._value, _ABSENT)
        arguments = (*read, Pointer(spec.paging.table.index), *written, *map(Count, range(6)), shape)
        return Launcher(
            latent_kernel, (*arguments, *identity("attention_latent", self._gpu)), self._options(num_warps=4)
        )


def _suits_gluon(op: AttentionOp[Operand], gpu: Gpu) -> bool:
    spec = op.producer
    is_plain = op.epilogue is None and spec.softcap is None and spec.window is None and spec.sinks is None
    return is_plain and spec.keys.dtype.itemsize == 2 and gpu.is_measured and _compat.has_known_gluon()


def _suits_persistent_kernel(op: AttentionOp[Operand], gpu: Gpu) -> bool:
    spec = op.producer
    fits = spec.keys.shape[3] == 128 and (spec.scale is None or spec.scale > 0)
    return not spec.is_latent and fits and _suits_gluon(op, gpu)


def _suits_latent_kernel(op: AttentionOp[Operand], gpu: Gpu) -> bool:
    spec = op.producer
    fits = spec.values.shape[1::2] in ((1, 256), (1, 512)) and spec.keys.shape[3] == 64 and spec.queries.shape[1] <= 32
    return spec.is_latent and fits and _suits_gluon(op, gpu)
