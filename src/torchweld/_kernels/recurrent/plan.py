"""Binds a Gated DeltaNet op to its launches."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from torchweld._ir.gpus import Gpu
from torchweld._ir.operands import Operand
from torchweld._ir.recurrent import TILE_TOKENS, GatedDeltaOp, SpanCounts
from torchweld._kernels.common.launcher import Count, Launcher, Pointer, identity, launch_options
from torchweld._kernels.common.operands import aligned, as_rows, constants, next_power_of_2, pointer
from torchweld._kernels.recurrent import prefill
from torchweld._kernels.recurrent.decode import decode_kernel

_NARROWEST = 16  # of a product's operands


class Tiling(NamedTuple):
    """The defaults won a sweep on the H200, in bf16 at Qwen3.5-9B's sizes."""

    decode_warps: int = 4
    convolve_warps: int = 8
    solve_warps: int = 4
    scan_block: int = 64  # columns of the state; sm_90's tensor cores take no fewer rows
    scan_warps: int = 4
    scan_stages: int = 3
    norm_warps: int = 8


def choose(dtype: torch.dtype, gpu: Gpu) -> Tiling:
    """Other tilings than the default come from the compiler's count of registers and shared memory."""
    tiling = Tiling()
    if dtype == torch.float32:
        return tiling._replace(scan_block=_NARROWEST, scan_warps=8, scan_stages=1)
    return tiling if gpu.large_shared_memory else tiling._replace(scan_block=32, scan_warps=8, scan_stages=1)


class _Layer(NamedTuple):
    conv_states: Any
    states: Any
    logs: Any
    qkv: Any
    gate: Any
    b: Any
    a: Any
    conv_weight: Any
    conv_bias: Any
    a_log: Any
    dt_bias: Any
    norm_weight: Any
    spans: Any


class _Workspace(NamedTuple):
    """Each has a row for every token of the batch."""

    mixed: Any  # the convolution's output, with queries and keys of unit length
    inverses: Any  # [value heads, tile]: the token's row of its tile's matrix
    scores: Any
    decays: Any  # [value heads, 2]: since the tile's start, and until its end
    output: Any


class _Shape(NamedTuple):
    key_heads: tl.constexpr
    value_heads: tl.constexpr
    key_size: tl.constexpr
    value_size: tl.constexpr
    channels: tl.constexpr
    taps: tl.constexpr
    log_row: tl.constexpr
    key_block: tl.constexpr  # powers of 2 that cover those
    value_block: tl.constexpr
    tap_block: tl.constexpr
    scale: tl.constexpr
    eps: tl.constexpr
    dtype: tl.constexpr
    weighted_dtype: tl.constexpr  # of the norm's product with its weight
    inverse_dtype: tl.constexpr
    precision: tl.constexpr
    scan_block: tl.constexpr
    scan_stages: tl.constexpr


def _shape(op: GatedDeltaOp[Operand], tiling: Tiling, gpu: Gpu) -> _Shape:
    (_, heads, key_size, value_size), (_, taps, channels), dtype = op.states.shape, op.conv_states.shape, op.qkv.dtype
    key_block, value_block = (max(next_power_of_2(each), _NARROWEST) for each in (key_size, value_size))
    is_wide = dtype == torch.float32
    return _Shape(
        **constants(key_heads=(channels - heads * value_size) // (2 * key_size), value_heads=heads),
        **constants(key_size=key_size, value_size=value_size, channels=channels, taps=taps, log_row=op.logs.shape[3]),
        **constants(key_block=key_block, value_block=value_block, tap_block=next_power_of_2(taps)),
        **constants(scale=key_size**-0.5, eps=op.eps, dtype=dtype),
        **constants(weighted_dtype=torch.promote_types(dtype, op.norm_weight.dtype)),
        **constants(inverse_dtype=dtype if is_wide else torch.float16),
        **constants(precision="tf32x3" if is_wide and not gpu.is_amd else "ieee"),
        **constants(scan_block=min(tiling.scan_block, value_block), scan_stages=tiling.scan_stages),
    )


class GatedDeltaKernels:
    def __init__(self, op: GatedDeltaOp[Operand], gpu: Gpu) -> None:
        tiling = choose(op.qkv.dtype, gpu)
        shape = _shape(op, tiling, gpu)
        operands = (
            *map(pointer, (op.conv_states, op.states, op.logs)),
            *map(as_rows, (op.qkv, op.gate, op.b, op.a)),
            *map(aligned, (op.conv_weight, op.conv_bias, op.a_log, op.dt_bias, op.norm_weight)),
            pointer(op.spans),
        )
        work = _Workspace(*map(Pointer, range(-len(_Workspace._fields), 0)))

        def launcher(name: str, kernel: Any, *arguments: Any, **options: Any) -> Launcher:
            bound = _Layer._make(operands), *arguments, shape, *identity(f"gated_delta_{name}", gpu)
            return Launcher(kernel, bound, launch_options(gpu, op.dependent_launch, **options))

        self._heads, self._channels = shape.value_heads.value, shape.channels.value
        self._all_heads = 2 * shape.key_heads.value + self._heads
        self._scans = self._heads * shape.value_block.value // shape.scan_block.value
        self._decode = launcher("decode", decode_kernel, work.output, num_warps=tiling.decode_warps)
        self._convolve = launcher("convolve", prefill.convolve_kernel, work, Count(0), num_warps=tiling.convolve_warps)
        self._solve = launcher("solve", prefill.solve_kernel, work, Count(0), num_warps=tiling.solve_warps)
        self._scan = launcher("scan", prefill.scan_kernel, work, Count(0), num_warps=tiling.scan_warps)
        self._norm = launcher("norm", prefill.norm_kernel, work, Count(0), num_warps=tiling.norm_warps)

    def __call__(self, tensors: Sequence[Tensor], output: Tensor, counts: SpanCounts) -> None:
        heads, tokens = self._heads, len(output)
        if counts.decodes:  # first, since it writes zeros to rows that tiles cover
            self._decode((counts.decodes * heads, 1), (*tensors, output))
        if counts.tiles:
            squares = (output.new_empty((tokens, heads, TILE_TOKENS)) for _ in range(2))
            decays = output.new_empty((tokens, heads, 2), dtype=torch.float32)
            tensors = (*tensors, output.new_empty((tokens, self._channels)), *squares, decays, output)
            self._convolve((counts.tiles * self._all_heads, 1), tensors, counts.decodes)
            self._solve((counts.tiles * heads, 1), tensors, counts.decodes)
            self._scan((counts.chunks * self._scans, 1), tensors, counts.decodes)
            self._norm((counts.tiles * heads, 1), tensors, counts.decodes)
