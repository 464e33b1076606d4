"""How rows are split among programs and threads. The numbers were measured on an H100.

The choice never looks at the number of rows. So one build serves every token count, and a row's sums
are added in the same order in every batch.
"""

from typing import NamedTuple

from torchweld._kernels.common.operands import cdiv, next_power_of_2

_FEWEST_THREADS = 128
_MOST_THREADS = 1024
_SLICE = 1024  # the least work for a program: any less, and starting programs is slower than memory
_WIDEST_IN_REGISTERS = 32768
_SWEEP_BLOCK = 8192
# A sum is cheapest within a thread; an activation has more arithmetic to spread out.
_COLUMNS_PER_THREAD_WITH_SUMS = 40
_COLUMNS_PER_THREAD = 16
# How far to prefetch, in bytes. Much further, and the L2 cache drops lines before they are read.
_EARLY_BYTES = 6_500_000
_AHEAD_BYTES = 6_000_000


class Tiling(NamedTuple):
    rows: int  # of a program
    block: int  # columns of a tile
    chunks: int  # tiles that a program holds at once; 0 if it sweeps its row, one tile at a time
    threads: int
    registers: int | None = None  # a cap for each thread
    early_programs: int = 0  # the first ones prefetch their own rows while the kernel before is finishing
    rows_ahead: int = 0  # each prefetches the row that is this much further on


def choose(width: int, vector: int, has_sums: bool, needs_amax: bool, is_costly: bool = False) -> Tiling:
    """`vector` is the number of input elements in a 16-byte load. A costly producer takes longer than its loads."""
    if width <= _SLICE // 2:
        block = next_power_of_2(width)
        return Tiling(_SLICE // max(block, vector), block, 1, _FEWEST_THREADS)
    bytes_per_column = 2 * 16 // vector  # of two operands
    if not (has_sums or needs_amax):
        return Tiling(1, _SLICE, 1, _FEWEST_THREADS, early_programs=_EARLY_BYTES // (_SLICE * bytes_per_column))
    if width > _WIDEST_IN_REGISTERS:
        return Tiling(1, _SWEEP_BLOCK, 0, 512)

    def whole_rows(threads: int) -> Tiling:
        early = _EARLY_BYTES // (width * bytes_per_column)
        return Tiling(1, threads * vector, cdiv(width, threads * vector), threads, early_programs=early)

    wanted = cdiv(width, _COLUMNS_PER_THREAD_WITH_SUMS if has_sums else _COLUMNS_PER_THREAD)
    tiling = whole_rows(min(max(next_power_of_2(wanted), _FEWEST_THREADS), _MOST_THREADS))
    if is_costly and _FEWEST_THREADS < tiling.threads < _MOST_THREADS:
        # Columns past the row's end cost as many instructions as the others. This rule was counted, not timed.
        return min(tiling, whole_rows(tiling.threads // 2), key=lambda each: each.block * each.chunks)
    if has_sums or tiling.threads < _MOST_THREADS:
        return tiling
    # Few such programs fit on a multiprocessor, and memory idles while they all compute.
    if wanted <= _MOST_THREADS:
        ahead = _AHEAD_BYTES // (width * bytes_per_column)
        return tiling._replace(early_programs=5 * ahead // 2, rows_ahead=ahead)
    if vector == 8 and width <= 28672:  # two fit, with their 16-bit values packed in pairs
        return whole_rows(512)._replace(registers=64, early_programs=2 * tiling.early_programs)
    return tiling
