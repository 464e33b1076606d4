"""Binds a row op and the ranks' shared memory to the all-reduce kernel."""

import zlib
from collections.abc import Sequence

import torch
import triton.language as tl
from torch import Tensor

from torchweld._ir.gpus import Gpu
from torchweld._ir.operands import Operand
from torchweld._ir.specs import MOST_RANKS, RowOp
from torchweld._kernels.all_reduce.kernel import PeerBuffers, all_reduce_kernel, torchweld_signal_peers
from torchweld._kernels.common.launcher import Count, Launcher, identity
from torchweld._kernels.common.operands import cdiv, pointer
from torchweld._kernels.rows.plan import bind

_MOST_PROGRAMS = 128
_SLOT_BYTES = 1 << 16
_PARTS = (2 * _MOST_PROGRAMS * _SLOT_BYTES, 2 * _MOST_PROGRAMS * MOST_RANKS * 8, _MOST_PROGRAMS * 8)
BUFFER_BYTES = sum(_PARTS)  # slots, flags and counts; it starts as zeros


def _peer_buffers(buffers: Sequence[Tensor], rank: int, dtype: torch.dtype) -> PeerBuffers:
    """`buffers` are the bytes of each rank, as this one sees them."""
    parts = zip(*(buffer.split(_PARTS) for buffer in buffers), strict=True)
    kinds = (dtype, torch.int64, torch.int64)
    slots, flags, counts = (tuple(each.view(kind) for each in part) for part, kind in zip(parts, kinds, strict=True))
    return PeerBuffers(
        slots, flags, slots[rank], flags[rank], counts[rank], tl.constexpr(_SLOT_BYTES // dtype.itemsize)
    )


def signal_peers(buffers: Sequence[Tensor], rank: int) -> Tensor:
    """Raises a flag on every rank, as the kernel does. Gives a view of the flags that the ranks raise on this one."""
    peers = _peer_buffers(buffers, rank, torch.float32)
    Launcher(torchweld_signal_peers, (peers, rank), {})((1, 1), ())
    return peers.own_flags[: len(buffers)]


def widest_row(dtype: torch.dtype) -> int:
    return _SLOT_BYTES // dtype.itemsize


class AllReduceKernel:
    """For an op that the row kernel does in one launch. Each wait gives up after `seconds`."""

    def __init__(
        self,
        name: str,
        op: RowOp[Operand],
        outputs: dict[str, Operand],
        gpu: Gpu,
        buffers: Sequence[Tensor],
        rank: int,
        seconds: float,
    ) -> None:
        ((rows, options),) = bind(op, outputs, gpu)
        x = op.producer.x
        self._layout = zlib.crc32(repr((x.shape[-1], x.dtype)).encode())
        self._rows = rows.shape.rows.value
        # All programs must fit on the GPU at once, or two ranks could each wait for one that the other has not started.
        self._most_programs = min(_MOST_PROGRAMS, gpu.multiprocessors)
        peers = (_peer_buffers(buffers, rank, x.dtype), rank, Count(1), int(seconds * 1e9))
        own = (pointer(outputs.get("reduced")), rows.reader, rows.source, rows.sink, rows.value_out, rows.row_count)
        options |= {"debug": True, "sanitize_overflow": False}  # for the assertions
        self._launcher = Launcher(
            all_reduce_kernel, (*peers, *own, rows.parts, rows.shape, *identity(name, gpu)), options
        )

    def __call__(self, tensors: Sequence[Tensor], row_count: int) -> None:
        layout = zlib.crc32(row_count.to_bytes(8), self._layout) >> 1
        self._launcher((min(cdiv(row_count, self._rows), self._most_programs), 1), tensors, row_count, layout)
