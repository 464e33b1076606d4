"""The padded shapes that steps run in. A few serve all small steps, so that each can have a CUDA graph."""

from collections.abc import Iterator

from torchweld._engine.limits import Limits
from torchweld._engine.packing import MOST_PREFIXES, Batch, Shape
from torchweld._engine.scheduler import MATMUL_TILE
from torchweld._ir.paging import TILE_TOKENS

# Past these the host launches a layer faster than the GPU runs it. With one prompt, the wait for the first still shows.
_MOST_TOKENS, _MOST_TOKENS_OF_ONE_PROMPT = 1024, 2048
_MOST_CHUNKS = 8  # every work item that a graph has room for costs a launch of idle programs
_SHORT = 4096  # slots; longer sequences are split further
_FEW_ROWS = 16
_DENSE_STEP = 256  # cuDNN takes 80 ms to plan for each new length


def _round_up(count: int, multiple: int) -> int:
    return count + -count % multiple


def decode_size(tokens: int) -> int:
    if tokens <= _FEW_ROWS:
        return 1 << (tokens - 1).bit_length()
    return _round_up(tokens, _FEW_ROWS if tokens <= MATMUL_TILE else MATMUL_TILE // 2)


def _mixed_size(tokens: int, least: int) -> int:
    return max(1 << (tokens - 1).bit_length(), least) if tokens <= MATMUL_TILE else _round_up(tokens, MATMUL_TILE)


def _prefix_items(decodes: int, shares: bool) -> int:
    return shares * (decodes // TILE_TOKENS + MOST_PREFIXES)


def _decode(tokens: int, groups: int, shares: bool, longest: int = _SHORT) -> Shape:
    size = decode_size(tokens)
    return Shape.of(size, size, groups, size, 0, _prefix_items(size, shares), 0, longest)


def _mixed(tokens: int, rows: int, groups: int, shares: bool) -> Shape:
    size = _mixed_size(tokens, 2 * _FEW_ROWS)
    rows = _FEW_ROWS if rows <= _FEW_ROWS else min(_round_up(rows, MATMUL_TILE), size)
    items = size // TILE_TOKENS + _MOST_CHUNKS + 1
    work = rows, items, _prefix_items(rows, shares), min(size, TILE_TOKENS), 0
    return Shape.of(size, rows, groups, *work, chunks=_MOST_CHUNKS)


def _one_prompt(tokens: int, groups: int) -> Shape:
    size = _mixed_size(tokens, _FEW_ROWS)
    return Shape.of(size, 1, groups, 0, size // TILE_TOKENS + 2, 0, min(size, TILE_TOKENS), 0, chunks=1)


def recurring(batch: Batch, limits: Limits) -> Shape | None:
    """The shape for a step that gains from a CUDA graph."""
    if not batch.prefill_chunks:
        longest = _SHORT if batch.longest <= _SHORT else limits.length
        return _decode(batch.tokens, batch.groups, batch.prefix_items > 0, longest)
    if (batch.decodes, batch.prefill_chunks, batch.rows) == (0, 1, 1) and batch.tokens <= _MOST_TOKENS_OF_ONE_PROMPT:
        return _one_prompt(batch.tokens, batch.groups)
    if batch.tokens <= _MOST_TOKENS and batch.prefill_chunks <= _MOST_CHUNKS and batch.longest <= _SHORT:
        return _mixed(batch.tokens, max(batch.rows, batch.decodes), batch.groups, batch.prefix_items > 0)
    return None


def exact(batch: Batch, may_pad: bool) -> Shape:
    """The shape for any step. One long prompt is padded to a length that dense attention may have planned for."""
    is_dense = may_pad and batch.is_whole_prompt and batch.tokens > _MOST_TOKENS_OF_ONE_PROMPT
    size = _round_up(batch.tokens, _DENSE_STEP) if is_dense else batch.tokens
    items = batch.prefill_items + -(-(size - batch.tokens) // TILE_TOKENS)
    work = batch.decodes, items, batch.prefix_items, batch.widest, batch.longest, is_dense * batch.tokens
    return Shape.of(size, max(batch.rows, 1), batch.groups, *work, chunks=batch.prefill_chunks)


def common(limits: Limits) -> Iterator[Shape]:
    """Those that are worth recording before any step has needed them."""
    groups, most = len(limits.windows), min(limits.step_tokens, _MOST_TOKENS)
    for tokens in range(most, 0, -1):
        if tokens > 1:
            yield _one_prompt(tokens, groups)
            for rows in range(1, min(tokens, limits.sequences) + 1, _FEW_ROWS):
                yield _mixed(tokens, rows, groups, shares=False)
        if tokens <= limits.sequences:
            yield _decode(tokens, groups, shares=False)
            if tokens > MATMUL_TILE:
                yield _decode(tokens, groups, shares=True)
