"""The memory that a group's ranks share, and the path that runs the all-reduce kernel over it."""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torchweld._compat.distributed import symmetric_memory
from torchweld._ir.gpus import Gpu
from torchweld._ir.operands import Operand, tensors_of
from torchweld._ir.specs import AllReduceOp, Quantize
from torchweld._ops import rows
from torchweld._ops.family import Plan


def allocate(device: torch.device) -> Callable[[Any], list[Tensor]]:
    """This rank's buffer. The result takes a group's name, waits for its ranks, and gives the buffers of all."""
    from torchweld._kernels.all_reduce.plan import BUFFER_BYTES

    # Not from the caching allocator, which may be filling the pool of a CUDA graph.
    own = symmetric_memory().empty_strided_p2p([BUFFER_BYTES], [1], torch.uint8, device).zero_()
    torch.cuda.synchronize(device)

    def share(group_name: Any) -> list[Tensor]:
        # It keeps tables from the caching allocator, and only another thread is sure to be outside such a pool.
        with ThreadPoolExecutor(1, initializer=torch.cuda.set_device, initargs=(own.device,)) as thread:
            shared = thread.submit(symmetric_memory().rendezvous, own, group_name).result()
        ranks = range(shared.world_size)
        # The peers' buffers stay mapped for as long as `own` lives.
        return [own if rank == shared.rank else shared.get_buffer(rank, [BUFFER_BYTES], torch.uint8) for rank in ranks]

    return share


class Workspace:
    def __init__(self, buffers: Sequence[Tensor], rank: int, gpu: Gpu, timeout_seconds: float) -> None:
        self._buffers, self._rank, self.gpu, self._timeout_seconds = buffers, rank, gpu, timeout_seconds
        self._stream: torch.cuda.Stream | None = None
        self._plans: dict[AllReduceOp[Operand], Callable[..., list[Tensor]]] = {}

    def signal_peers(self) -> Tensor:
        """Returns once this rank's flags have gone out. The result shows which ranks' flags have come in."""
        from torchweld._kernels.all_reduce.plan import signal_peers

        flags = signal_peers(self._buffers, self._rank)
        if flags.is_cuda:
            torch.cuda.synchronize(flags.device)
        return flags

    def plan(self, op: AllReduceOp[Operand]) -> Plan:
        """The plans do not refer to the workspace, so its memory goes with its group."""
        return functools.partial(self._plans.get(op) or self._plans.setdefault(op, self._prepare(op)), self)

    def _prepare(self, op: AllReduceOp[Operand]) -> Callable[..., list[Tensor]]:
        from torchweld._kernels.all_reduce.plan import AllReduceKernel  # a CPU needs no Triton

        row_op, x = op.rows, op.rows.producer.x
        if isinstance(quant := row_op.epilogue, Quantize) and quant.granularity == "tensor":  # it takes two passes
            return self._in_two_passes(op)
        allocate = rows.outputs_of(row_op, **({"reduced": x.dtype} if op.all_reduce.store_reduced else {}))
        name, shared = f"all_reduce_{rows.ROWS.name_of(row_op)}", (self._buffers, self._rank, self._timeout_seconds)
        kernel = AllReduceKernel(name, row_op, allocate.operands, self.gpu, *shared)

        def run(workspace: Workspace, *tensors: Tensor) -> list[Tensor]:
            results = allocate(part := tensors[x.index], part.shape)
            if part.numel():
                workspace.follow_last_launch(part.device)
                kernel((*tensors, *results), part.numel() // part.shape[-1])
            return results

        return run

    def _in_two_passes(self, op: AllReduceOp[Operand]) -> Callable[..., list[Tensor]]:
        row_op: Any = op.rows
        first = self._prepare(replace(op, rows=replace(row_op, epilogue=None)))
        width, device = row_op.producer.x.shape[-1], self._buffers[self._rank].device
        quantize = rows.plan_epilogue(replace(row_op, store_value=False), row_op.producer.dtype, width, device)
        count = len(tensors_of(row_op))  # the row op's tensors come first

        def run(workspace: Workspace, *tensors: Tensor) -> list[Tensor]:
            value, *others = first(workspace, *tensors)
            residual, reduced = others[: bool(row_op.add)], others[bool(row_op.add) :]
            return [value] * row_op.store_value + residual + quantize(*tensors[:count], value) + reduced

        return run

    def follow_last_launch(self, device: torch.device) -> None:
        """Orders launches across streams. For a CUDA graph's, the kernel can only check that none overlap."""
        if device.type == "cuda" and not torch.cuda.is_current_stream_capturing():
            stream = torch.cuda.current_stream(device)
            if self._stream is not None and self._stream != stream:
                stream.wait_stream(self._stream)
            self._stream = stream
