"""The row kernel: one program a row, with the producer and the epilogue as compile-time parts."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def _magnitude_bits(value: tl.tensor) -> tl.tensor:
    """Integers that order like |value|. NaN is the largest, so a maximum cannot drop it."""
    return value.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def _wide_row_amax(
    source: tl.tuple,
    summary: "tl.tensor | None",
    row: tl.tensor,
    PRODUCE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    largest = tl.zeros([BLOCK], tl.int32)
    for start in range(0, WIDTH, BLOCK):
        value = PRODUCE(source, summary, row, start + tl.arange(0, BLOCK), WIDTH, False)
        largest = tl.maximum(largest, _magnitude_bits(value))
    return tl.max(largest).to(tl.float32, bitcast=True)


@triton.jit(repr=lambda kernel: kernel.constants["NAME"])
def row_kernel(
    source: tl.tuple,
    sink: tl.tuple,
    value_ptr: "tl.tensor | None",
    NAME: tl.constexpr,
    PRODUCE: tl.constexpr,
    SUMMARIZE: tl.constexpr,
    FINISH: tl.constexpr,
    NEEDS_AMAX: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    if DEPENDENT_LAUNCH:
        # Every load comes after the wait: the kernel before may have written any operand, weights too.
        gdc_wait()
        gdc_launch_dependents()

    given = None
    if FINISH is not None:  # noqa: SIM102 (Triton resolves each test at compile time)
        if sink.given is not None:
            given = tl.load(sink.given)  # early, so that its latency hides behind the row's

    amax = None
    if WIDTH <= BLOCK:
        columns = tl.arange(0, BLOCK)
        value = PRODUCE(source, None, row, columns, WIDTH, True)
        if value_ptr is not None:
            tl.store(value_ptr + row * WIDTH + columns, value, columns < WIDTH)
        if NEEDS_AMAX:
            amax = tl.max(_magnitude_bits(value)).to(tl.float32, bitcast=True)
        if FINISH is not None:
            FINISH(sink, given, value, amax, row, columns, WIDTH)
    else:
        # Too wide for registers: each statistic takes its own sweep, and later sweeps hit the L2 cache.
        summary = None
        if SUMMARIZE is not None:
            summary = SUMMARIZE(source, row, WIDTH, BLOCK)
        if NEEDS_AMAX:
            amax = _wide_row_amax(source, summary, row, PRODUCE, WIDTH, BLOCK)
        for start in range(0, WIDTH, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            value = PRODUCE(source, summary, row, columns, WIDTH, True)
            if value_ptr is not None:
                tl.store(value_ptr + row * WIDTH + columns, value, columns < WIDTH)
            if FINISH is not None:
                FINISH(sink, given, value, amax, row, columns, WIDTH)
