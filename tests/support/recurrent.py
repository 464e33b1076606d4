"""Gated DeltaNet ops with random operands."""

from array import array

import torch

from torchweld._engine.gated_delta import spans
from torchweld._engine.scheduler import Chunk
from torchweld._ir.recurrent import LOG_ROWS, TILE_TOKENS, GatedDeltaOp, SpanCounts, log_row_size

QWEN = {"heads": (16, 32), "sizes": (128, 128)}  # of Qwen3.5-9B


def make_gated_delta(
    device, chunks, heads=(1, 2), sizes=(16, 16), dtype=torch.bfloat16, taps=4, bias=False, padding=0, spare=0
):
    """`chunks` are (tokens, position), decode tokens first. They have the slots in reverse, but for slot 0."""

    def drawn(*shape, dtype=dtype):
        return torch.randn(shape).to(device, dtype)

    tokens, slots, width = sum(count for count, _ in chunks) + padding, len(chunks) + 1, heads[1] * sizes[1]
    channels, long = 2 * heads[0] * sizes[0] + width, [count for count, _ in chunks if count > 1]
    tiles = sum(-(-count // TILE_TOKENS) for count in [*long, padding]) + spare
    counts = SpanCounts(len(chunks) - len(long) + spare, tiles, len(long) + spare) if long else SpanCounts(tokens, 0, 0)
    packed = [Chunk(array("q", [0] * count), position, array("i"), 0) for count, position in chunks]
    table = spans(packed, range(len(chunks), 0, -1), tokens, counts)
    qkv, gate = drawn(tokens, channels + width).split([channels, width], 1)
    return GatedDeltaOp(
        drawn(slots, taps, channels),
        drawn(slots, heads[1], *sizes, dtype=torch.float32),
        drawn(slots, heads[1], LOG_ROWS, log_row_size(*sizes), dtype=torch.float32),
        qkv,
        gate,
        drawn(tokens, heads[1]),
        drawn(tokens, heads[1]),
        drawn(channels, 1, taps) / 2,
        drawn(channels) if bias else None,
        torch.linspace(-5, 1, heads[1], device=device).to(dtype),  # from long memories to short ones
        drawn(heads[1]),
        drawn(sizes[1]),
        torch.from_numpy(table).to(device),
        torch.tensor(counts),
        1e-6,
    )
