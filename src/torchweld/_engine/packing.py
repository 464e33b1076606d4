"""Packs a step's chunks into one table of int32s: all that the device needs to know of the step."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from torchweld._engine.scheduler import Chunk
from torchweld._ir.paging import NULL_PAGE, PAGE_SIZE, TILE_TOKENS, WorkItem, WorkSizes

MOST_PREFIXES = 8  # that are read once for all their sequences, in one step
_SHORTEST_PREFIX_BLOCKS = 16
_FEWEST_SHARERS, _FEWEST_SHARERS_IN_ALL = 4, 32  # fewer are served as fast by the L2 cache

TOKENS, POSITIONS, SLOTS, PAGES = range(4)  # the rows of what each token has; each group of layers has a row of pages


class Shape(NamedTuple):
    """The sizes of a packed step, with its padding. Steps of one shape run the same kernels on the same addresses.

    The table holds the rows of what each token has, the tokens whose logits count, the work items and the block tables.
    """

    tokens: int
    rows: int  # of logits
    work: WorkSizes
    chunks: int = 0  # of prompts, at most
    expands: bool = False  # one whole prompt attends to expanded latents

    @staticmethod
    def of(tokens: int, rows: int, groups: int, *work: int, chunks: int = 0) -> "Shape":
        return Shape(tokens, rows, WorkSizes((PAGES + groups) * tokens + rows, *work)._replace(groups=groups), chunks)


def _shared_prefixes(
    chunks: Sequence[Chunk], decodes: list[int], groups: int, group: int
) -> list[tuple[int, list[int]]]:
    """The slots that several of `decodes` share in a group of layers with no window, and which those are."""
    entry, by_page = (_SHORTEST_PREFIX_BLOCKS - 1) * groups + group, dict[int, list[int]]()
    for index in decodes:
        if chunks[index].start >= _SHORTEST_PREFIX_BLOCKS * PAGE_SIZE:
            by_page.setdefault(chunks[index].block_table[entry], []).append(index)
    found = []
    for members in (each for each in by_page.values() if len(each) >= _FEWEST_SHARERS):
        tables = [chunks[index].block_table[group::groups] for index in members]
        # What the first and the last in order have in common, all have.
        pairs = enumerate(zip(min(tables), max(tables), strict=False))
        blocks = next((block for block, (one, other) in pairs if one != other), len(tables[0]))
        if slots := PAGE_SIZE * min(blocks, *(chunks[index].start // PAGE_SIZE for index in members)):
            found.append((slots, members))
    found = sorted(found, key=lambda prefix: prefix[0] * len(prefix[1]), reverse=True)[:MOST_PREFIXES]
    return found if sum(len(members) for _, members in found) >= _FEWEST_SHARERS_IN_ALL else []


def _tiles(first: int, count: int) -> list[tuple[int, int]]:
    return [(start, min(TILE_TOKENS, first + count - start)) for start in range(first, first + count, TILE_TOKENS)]


class Batch:
    """A step's chunks in packed order: decode tokens that share a prefix, the other decode tokens, and prefill."""

    def __init__(self, chunks: Sequence[Chunk], windows: Sequence[int | None], order: list[int] | None = None) -> None:
        """`order` fixes that of decode tokens, which must then share no pages."""
        self.groups = len(windows)
        decodes = [index for index, chunk in enumerate(chunks) if len(chunk.tokens) == 1]
        self._prefixes = []
        if len(decodes) >= _FEWEST_SHARERS_IN_ALL and None in windows:
            self._prefixes = _shared_prefixes(chunks, decodes, self.groups, windows.index(None))
        sharers = [index for _, members in self._prefixes for index in members]
        # The longest start first, so that none is left to run on its own at the end.
        others = order or sorted(set(decodes).difference(sharers), key=lambda index: -chunks[index].start)
        prefills = [index for index, chunk in enumerate(chunks) if len(chunk.tokens) > 1]
        self._order = sharers + others + prefills
        self.ordered = [chunks[index] for index in self._order]
        counts = [len(chunks[index].tokens) for index in prefills]
        self.decodes, self.tokens, self.rows = len(decodes), len(decodes) + sum(counts), sum(c.logits for c in chunks)
        self.prefill_chunks, self.widest = len(counts), min(max(counts, default=0), TILE_TOKENS)
        self.prefill_items = sum(-(-count // TILE_TOKENS) for count in counts)
        self.prefix_items = sum(-(-len(members) // TILE_TOKENS) for _, members in self._prefixes)
        self.longest = max((chunks[index].start + 1 for index in decodes), default=0)
        self.is_whole_prompt = len(chunks) == len(prefills) == 1 and chunks[0].start == 0

    def pack(self, shape: Shape) -> np.ndarray:
        """Padding is token 0 at position 0. It sees nothing, and writes to the null page."""
        work, ordered = shape.work, self.ordered
        facts = [(len(each.tokens), each.start, len(each.block_table), each.logits) for each in ordered]
        counts, starts, entries, logits = np.array(facts, dtype=np.int64).reshape(-1, 4).T
        ends, tables = counts.cumsum(), work.end + entries.cumsum() - entries
        table = np.full(work.end + entries.sum(), NULL_PAGE, dtype=np.int32)
        table[work.end :] = np.frombuffer(b"".join([each.block_table for each in ordered]), dtype=np.int32)

        by_token = table[: work.start - shape.rows].reshape(-1, shape.tokens)[:, : self.tokens]
        positions = np.arange(self.tokens) + (starts + counts - ends).repeat(counts)
        by_token[TOKENS] = np.frombuffer(b"".join([each.tokens for each in ordered]), dtype=np.int64)
        by_token[POSITIONS], by_token[SLOTS] = positions, positions % PAGE_SIZE
        first_entries = tables.repeat(counts) + positions // PAGE_SIZE * self.groups
        by_token[PAGES:] = table[first_entries + np.arange(self.groups)[:, None]]

        places = np.argsort(self._order)  # logits keep the scheduler's order
        wanted = np.arange(self.rows) + (ends[places] - logits[places].cumsum()).repeat(logits[places])
        table[work.start - shape.rows :][: self.rows] = wanted

        items = table[work.start : work.end].reshape(-1, len(WorkItem._fields))
        decodes, prefills, prefixes = np.split(items, [work.decodes, work.decodes + work.prefills])
        first, tokens, length, shared, block_table = decodes.T
        first[:], tokens[: self.decodes if work.prefills else None] = np.arange(work.decodes), 1
        length[: self.decodes], block_table[: self.decodes] = starts[: self.decodes] + 1, tables[: self.decodes]
        of_prefixes, token = [], 0
        for slots, members in self._prefixes:
            shared[token : token + len(members)] = slots
            of_prefixes += [WorkItem(*tile, slots, 0, tables[token]) for tile in _tiles(token, len(members))]
            token += len(members)
        of_prefills = [
            WorkItem(start, count, chunk.start + start + count - end + len(chunk.tokens), 0, own)
            for chunk, end, own in zip(
                ordered[self.decodes :], ends[self.decodes :].tolist(), tables[self.decodes :].tolist(), strict=True
            )
            for start, count in _tiles(end - len(chunk.tokens), len(chunk.tokens))
        ]
        of_prefills.sort(key=lambda item: -item.length)
        if work.prefills:
            of_prefills += [WorkItem(*tile, 0, 0, 0) for tile in _tiles(self.tokens, shape.tokens - self.tokens)]
        for rows, filled in ((prefills, of_prefills), (prefixes, of_prefixes)):
            if filled:
                rows[: len(filled)] = filled
        return table
