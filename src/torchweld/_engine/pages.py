"""The pool of KV pages: who holds each, and which hold a prefix that a later request could use."""

import itertools
from array import array
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from torchweld._ir.paging import NULL_PAGE, PAGE_SIZE

# A block is PAGE_SIZE tokens after a known prefix. Python's collector stops tracking plain tuples like these two.
# The serial number of the block before, and the tokens themselves, so that no hash can confuse two blocks.
_Key = tuple[Hashable, bytes]
_Block = tuple[int, ...]  # its serial number, and a page for each group of layers, which is NULL_PAGE once evicted


class Hit(NamedTuple):
    """A cached prefix."""

    block_table: "array[int]"
    last: Hashable  # names the prefix, for `register`


def unseen_blocks(position: int, window: int | None) -> int:
    """The first blocks that no token from `position` on can see."""
    return 0 if window is None else max(position - window + 1, 0) // PAGE_SIZE


def _tokens_of(tokens: "array[int]", block: int) -> bytes:
    return tokens[block * PAGE_SIZE : (block + 1) * PAGE_SIZE].tobytes()


class PagePool:
    def __init__(self, windows: Sequence[int | None], size: int, limit: int) -> None:
        """`windows` has an entry for each group of layers. Pages count from 1 to `size`, which may grow to `limit`."""
        self.windows, self.size, self.limit = windows, size, limit
        self._free = list(range(size, NULL_PAGE, -1))
        self._holders = [0] * (size + 1)
        self._evictable: OrderedDict[int, None] = OrderedDict()  # cached and not held, least recently used first
        self._blocks: dict[_Key, _Block] = {}
        self._key_of: dict[int, _Key] = {}
        self._serials = itertools.count()

    @property
    def available(self) -> int:
        return len(self._free) + len(self._evictable) + self.limit - self.size

    def allocate(self) -> int:
        """There must be one available. The pool grows only when sequences hold all of it."""
        if not self._free:
            self._free = [self._evict()] if self._evictable else self._grow()
        self._holders[page := self._free.pop()] = 1
        return page

    def count_held(self, pages: Iterable[int]) -> int:
        return sum(self._holders[page] > 0 for page in pages)

    def hold(self, pages: Iterable[int]) -> None:
        for page in filter(None, pages):
            self._holders[page] += 1
            self._evictable.pop(page, None)

    def release(self, pages: Sequence[int]) -> None:
        """The last goes first, so that a prefix is evicted from its end."""
        for page in filter(None, reversed(pages)):
            self._holders[page] -= 1
            if not self._holders[page]:
                if page in self._key_of:
                    self._evictable[page] = None
                else:
                    self._free.append(page)

    def register(self, before: Hashable, tokens: "array[int]", block_table: "array[int]", index: int) -> Hashable:
        """Caches a sequence's full block at `index`, which follows the prefix `before`. Returns the longer prefix."""
        key, groups = (before, _tokens_of(tokens, index)), len(self.windows)
        serial, *pages = self._blocks.get(key) or (next(self._serials), *[NULL_PAGE] * groups)
        for group in range(groups):
            page = block_table[index * groups + group]
            if page and not pages[group] and page not in self._key_of:
                pages[group], self._key_of[page] = page, key
                self._blocks[key] = (serial, *pages)
        return serial

    def match(self, root: Hashable, tokens: "array[int]", most_blocks: int) -> Hit:
        """The longest prefix of `tokens` for which every group still has the pages that the next token sees."""
        table, last, best = array("i"), root, (0, root)
        gaps = [0] * len(self.windows)  # blocks up to the last that each group lacks
        for count in range(1, most_blocks + 1):
            if (block := self._blocks.get((last, _tokens_of(tokens, count - 1)))) is None:
                break
            last, *pages = block
            table.extend(pages)
            if NULL_PAGE in pages:
                gaps = [gap if page else count for gap, page in zip(gaps, pages, strict=True)]
            pairs = zip(gaps, self.windows, strict=True)
            if not any(gaps) or all(gap <= unseen_blocks(count * PAGE_SIZE, window) for gap, window in pairs):
                best = count, last
        (count, last), groups = best, len(self.windows)
        for group, window in enumerate(self.windows):
            for index in range(unseen_blocks(count * PAGE_SIZE, window)):
                table[index * groups + group] = NULL_PAGE
        return Hit(table[: count * groups], last)

    def forget(self) -> None:
        """Empties the prefix cache. Sequences keep the pages that they hold."""
        self._free += self._evictable
        self._evictable, self._blocks, self._key_of = OrderedDict(), {}, {}

    def _evict(self) -> int:
        page, _ = self._evictable.popitem(last=False)
        serial, *pages = self._blocks.pop(key := self._key_of.pop(page))
        pages[pages.index(page)] = NULL_PAGE
        if any(pages):
            self._blocks[key] = (serial, *pages)
        return page

    def _grow(self) -> list[int]:
        before, self.size = self.size, min(2 * self.size, self.limit)
        self._holders += [0] * (self.size - before)
        return list(range(self.size, before, -1))
