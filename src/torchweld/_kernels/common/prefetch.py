"""Asks the L2 cache for a program's operands before the program can load them, so that memory does not idle."""

import triton
import triton.language as tl

_FROM_ONE_THREAD = tl.constexpr("""{
    .reg .pred first;
    mov.u32 $0, %tid.x;
    setp.eq.u32 first, $0, 0;
    @first cp.async.bulk.prefetch.L2.global [$1], $2;
}""")
# Threads past the number of addresses hold copies of them.
_FROM_EACH_THREAD = tl.constexpr("""{
    .reg .pred own;
    mov.u32 $0, %tid.x;
    setp.lt.u32 own, $0, $3;
    @own cp.async.bulk.prefetch.L2.global [$1], $2;
}""")


@triton.jit
def prefetch(operands: tl.tuple, row: tl.tensor, start: tl.tensor, shape: tl.tuple, wanted: tl.tensor) -> None:
    """Only a hint, so it is safe before the dependency wait: a later write updates the cached line.

    Needs sm_90, and ranges that begin and end on 16 bytes. `shape.widths` are those of the operands.
    """
    if wanted:
        for index in tl.static_range(len(operands)):
            count = tl.minimum(shape.chunks * shape.block, shape.widths[index] - start)
            prefetch_range(operands[index].pointer + row * operands[index].stride + start, count)


@triton.jit
def prefetch_range(address: tl.tensor, count: tl.tensor) -> None:
    size = count * (address.dtype.element_ty.primitive_bitwidth // 8)
    tl.inline_asm_elementwise(_FROM_ONE_THREAD, "=r,l,r", [address, size], tl.int32, is_pure=False, pack=1)


@triton.jit
def prefetch_runs(starts: tl.tensor, SIZE: tl.constexpr) -> None:
    """`SIZE` bytes from each of `starts`."""
    arguments = [starts, tl.full(starts.shape, SIZE, tl.int32), tl.full(starts.shape, starts.shape[0], tl.int32)]
    tl.inline_asm_elementwise(_FROM_EACH_THREAD, "=r,l,r,r", arguments, tl.int32, is_pure=False, pack=1)
