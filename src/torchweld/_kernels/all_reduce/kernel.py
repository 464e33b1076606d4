"""The row kernel behind an all-reduce: each rank reads the rows of all ranks, and finishes them in the same launch.

Program p of each rank meets only program p of the others. In each turn, it puts a tile of rows in a slot of its own
memory, raises a flag on every rank, waits for the flags of all, and reads their slots.

Slots and flags alternate between two sets. A rank that has seen all flags of turn t + 1 knows that all have finished
reading turn t, so it may fill that set again. Turns are counted on the GPU, so a CUDA graph can replay the launch.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait, globaltimer

from torchweld._ir.specs import MOST_RANKS
from torchweld._kernels.common.operands import store_rows
from torchweld._kernels.common.steps import round_to
from torchweld._kernels.rows.inputs import add_residual
from torchweld._kernels.rows.kernel import chunk, finish_rows

_LANES = tl.constexpr(MOST_RANKS)
_STAGGER_NS = tl.constexpr(2_000_000_000)


class PeerBuffers(NamedTuple):
    slots: tuple[Tensor, ...]  # of each rank
    flags: tuple[Tensor, ...]
    own_slots: Tensor
    own_flags: Tensor
    counts: Tensor  # for each program: twice its turns so far, plus one while it runs
    slot_size: tl.constexpr


@triton.jit
def _stagger(is_failing: tl.tensor, rank: tl.tensor, RANKS: tl.constexpr) -> None:
    """Before an assertion that will fail, waits until the GPU's clock comes round to this rank.

    Of processes that share a GPU and fail together, the driver tells only one, and the others hang.
    """
    if is_failing:
        now = globaltimer()
        tick = now // _STAGGER_NS + 1
        due = (tick + (rank + RANKS - tick % RANKS) % RANKS) * _STAGGER_NS
        while now < due:
            now = globaltimer()


@triton.jit
def _signal(peers: tl.tuple, index: tl.tensor, rank: tl.tensor, mark: tl.tensor) -> None:
    """Puts `mark` in this rank's flag on every rank."""
    lanes = tl.arange(0, _LANES)
    flags = peers.flags[0] + lanes * 0
    for other in tl.static_range(1, len(peers.flags)):
        flags = tl.where(lanes == other, peers.flags[other], flags)
    tl.atomic_xchg(flags + index * _LANES + rank, mark, lanes < len(peers.flags), sem="release", scope="sys")


@triton.jit(do_not_specialize=["rank"])
def torchweld_signal_peers(peers: tl.tuple, rank: tl.int64) -> None:
    """Sets the first flags to 1, and waits for nothing. That is a mark of turn 0, which no barrier takes."""
    _signal(peers, 0, rank, tl.full([], 1, tl.int64))


@triton.jit
def _barrier(peers: tl.tuple, index: tl.tensor, rank: tl.tensor, mark: tl.tensor, timeout_ns: tl.tensor) -> None:
    """Returns once every rank has filled its slot. A mark holds the turn in its upper half, and the rows' layout."""
    lanes = tl.arange(0, _LANES)
    is_rank = lanes < len(peers.flags)
    tl.debug_barrier()  # so that the release covers the stores of every thread
    _signal(peers, index, rank, mark)

    own = peers.own_flags + index * _LANES + lanes
    deadline = globaltimer() + timeout_ns
    marks = tl.zeros([_LANES], tl.int64) + ~mark
    while tl.max((marks >> 32 != mark >> 32).to(tl.int32)) != 0:
        # Threads read the clock at different times, so it cannot be part of the loop's condition.
        is_in_time = globaltimer() < deadline
        _stagger(~is_in_time, rank, len(peers.flags))
        tl.device_assert(is_in_time, "a rank has not reached the all-reduce within the group's timeout")
        marks = tl.where(is_rank, tl.atomic_add(own, 0, is_rank, sem="acquire", scope="sys"), mark)
    _stagger(tl.max((marks != mark).to(tl.int32)) != 0, rank, len(peers.flags))
    tl.device_assert(marks == mark, "the ranks have given the all-reduce different shapes or dtypes")
    tl.debug_barrier()


@triton.jit
def _summed(slots: tl.tuple, offsets: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """In rank order, so that every rank gets the same bits."""
    total = tl.load(slots[0] + offsets, inside, 0.0, volatile=True).to(tl.float32)
    for other in tl.static_range(1, len(slots)):
        total += tl.load(slots[other] + offsets, inside, 0.0, volatile=True).to(tl.float32)
    return round_to(total, slots[0].dtype.element_ty)


@triton.jit(
    repr=lambda kernel: kernel.constants["NAME"], do_not_specialize=["rank", "layout", "timeout_ns", "row_count"]
)
def all_reduce_kernel(
    peers: tl.tuple,
    rank: tl.int64,
    layout: tl.int64,
    timeout_ns: tl.int64,
    reduced_out: "tl.tensor | None",
    reader: tl.tuple,
    source: tl.tuple,
    sink: tl.tuple,
    value_out: "tl.tensor | None",
    row_count: tl.int64,
    parts: tl.tuple,
    shape: tl.tuple,
    NAME: tl.constexpr,
    SOURCE_DIGEST: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    program = tl.program_id(0)
    if DEPENDENT_LAUNCH:
        gdc_wait()
    count = tl.atomic_add(peers.counts + program, 1, sem="relaxed")
    _stagger(count % 2 != 0, rank, len(peers.flags))
    tl.device_assert(count % 2 == 0, "two fused all-reduces of one process group are running at the same time")
    turn = count // 2
    scalar = None if sink.operand is None else tl.load(sink.operand).to(tl.float32)
    first, stride = program.to(tl.int64) * shape.rows, tl.num_programs(0) * shape.rows
    while first < row_count:
        turn += 1
        index = 2 * program + (turn % 2).to(tl.int32)
        rows, start = first, index * peers.slot_size
        if shape.rows > 1:
            rows = tl.minimum(first + tl.arange(0, shape.rows), row_count - 1)[:, None]
            start += tl.arange(0, shape.rows)[:, None] * shape.width
        place = (rows, 0, row_count)

        # Loads come before stores, as in the row kernel.
        own, fetched = (), ()
        for i in tl.static_range(shape.chunks):
            tile = chunk(place, shape, i)
            own += (tl.load(reader.x.pointer + rows * reader.x.stride + tile.columns, tile.inside),)
            fetched += (parts.fetch(source, tile),)
        for i in tl.static_range(shape.chunks):
            tile = chunk(place, shape, i)
            tl.store(peers.own_slots + start + tile.columns, own[i], tile.inside)

        _barrier(peers, index, rank, turn << 32 | layout, timeout_ns)
        first += stride
        if DEPENDENT_LAUNCH and first >= row_count:
            # Any sooner, and the next kernel could fill the GPU while a peer waits for another of its streams.
            gdc_launch_dependents()

        reduced, inputs = (), ()
        for i in tl.static_range(shape.chunks):
            tile = chunk(place, shape, i)
            reduced += (_summed(peers.slots, start + tile.columns, tile.inside),)
            inputs += (add_residual(reader, reduced[i], tile),)
        if reduced_out is not None:
            for i in tl.static_range(shape.chunks):
                store_rows(reduced_out, reduced[i], chunk(place, shape, i), shape.width)
        finish_rows(reader, inputs, fetched, source, sink, value_out, scalar, place, parts, shape)
    tl.store(peers.counts + program, 2 * turn)
