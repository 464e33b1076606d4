"""The memory that a group's ranks share, and the path that runs the all-reduce kernel over it."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torchweld._compat.distributed import symmetric_memory
from torchweld._ir.specs import ACTIVATION_DTYPES, AllReduceOp, Producer, Quantize, RowOp
from torchweld._kernels.common.target import target_of
from torchweld._ops import rows
from torchweld._ops.shapes import empty_outputs


def allocate(device: torch.device) -> Callable[[Any], list[Tensor]]:
    """This rank's buffer. The result takes a group's name, waits for its ranks, and gives the buffers of all."""
    from torchweld._kernels.all_reduce.kernel import BUFFER_BYTES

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
    def __init__(self, buffers: Sequence[Tensor], rank: int, timeout_seconds: float) -> None:
        from torchweld._kernels.all_reduce import kernel as all_reduce  # a CPU needs no Triton

        self._peers = {dtype: all_reduce.peer_buffers(buffers, rank, dtype) for dtype in ACTIVATION_DTYPES}
        self._rank, self._timeout_seconds = rank, timeout_seconds
        self._stream: torch.cuda.Stream | None = None

    def run(self, name: str, op: AllReduceOp[Tensor]) -> dict[str, Tensor]:
        from torchweld._kernels.all_reduce import kernel as all_reduce
        from torchweld._kernels.common import launcher as launching

        row_op, x = op.rows, op.rows.producer.x
        if isinstance(quant := row_op.epilogue, Quantize) and quant.granularity == "tensor":  # it takes two passes
            outputs = self.run(name, replace(op, rows=replace(row_op, epilogue=None)))
            return outputs | rows.run(RowOp(Producer(outputs["value"]), quant))
        outputs = empty_outputs(row_op) | ({"reduced": x.new_empty(x.shape)} if op.all_reduce.store_reduced else {})
        if x.numel():
            self._follow_last_launch(x.device)
            meets = self._peers[x.dtype], self._rank, self._timeout_seconds
            launching.run([all_reduce.plan(name, row_op, outputs, *meets, target_of(x.device))])
        return outputs

    def _follow_last_launch(self, device: torch.device) -> None:
        """Launches take turns, whatever their streams. For a CUDA graph's, the kernel can only check that."""
        if device.type == "cuda" and not torch.cuda.is_current_stream_capturing():
            stream = torch.cuda.current_stream(device)
            if self._stream is not None and self._stream != stream:
                stream.wait_stream(self._stream)
            self._stream = stream
