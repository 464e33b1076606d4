"""How rows are split among programs and threads. The numbers were measured on an H100.

The choice never looks at the number of rows. So one build serves every token count, and a row's sums
are added in the same order in every batch.
"""

from typing import NamedTuple

import triton

_FEWEST_THREADS = 128
_MOST_THREADS = 1024
_SLICE = 1024  # the least work for a program: any less, and starting programs is slower than memory
_WIDEST_IN_REGISTERS = 32768
_SWEEP_BLOCK = 8192
# A sum is cheapest within a thread; an activation has more arithmetic to spread out.
_COLUMNS_PER_THREAD_WITH_SUMS = 40
_COLUMNS_PER_THREAD = 16


class Tiling(NamedTuple):
    rows: int  # of a program
    block: int  # columns of a tile
    chunks: int  # tiles that a program holds at once; 0 if it sweeps its row, one tile at a time
    threads: int


def choose(width: int, vector: int, has_sums: bool, needs_amax: bool) -> Tiling:
    """`vector` is the number of input elements in a 16-byte load."""
    if width <= _SLICE // 2:
        block = triton.next_power_of_2(width)
        return Tiling(_SLICE // max(block, vector), block, 1, _FEWEST_THREADS)
    if not (has_sums or needs_amax):
        return Tiling(1, _SLICE, 1, _FEWEST_THREADS)
    if width > _WIDEST_IN_REGISTERS:
        return Tiling(1, _SWEEP_BLOCK, 0, 512)
    wanted = triton.cdiv(width, _COLUMNS_PER_THREAD_WITH_SUMS if has_sums else _COLUMNS_PER_THREAD)
    threads = min(max(triton.next_power_of_2(wanted), _FEWEST_THREADS), _MOST_THREADS)
    return Tiling(1, threads * vector, triton.cdiv(width, threads * vector), threads)
