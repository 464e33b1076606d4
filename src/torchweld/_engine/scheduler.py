"""Continuous batching: which tokens of which sequences the next step runs. It touches no tensor.

A step is scheduled before the tokens of the one before are known. Until then a sequence ends in a placeholder: the
vocabulary's size plus the row of logits that will choose the token.
"""

import itertools
import operator
from array import array
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torchweld._engine.limits import Limits
from torchweld._engine.pages import Hit, PagePool, unseen_blocks
from torchweld._ir.paging import NULL_PAGE, PAGE_SIZE, pages_for

MATMUL_TILE = 128  # tokens; a step costs as much as the next multiple
_LOOKAHEAD_BLOCKS = 16  # further ahead, end tokens make a forecast too gloomy


@dataclass
class Stats:
    """Running totals of an `LLM`."""

    prompt_tokens: int = 0
    cached_tokens: int = 0  # of the prompts, served by the prefix cache
    computed_tokens: int = 0  # run through the model, padding aside
    steps: int = 0
    preemptions: int = 0


class Sequence:
    """One answer with its prompt, as the scheduler sees it."""

    def __init__(self, tokens: "array[int]", limit: int, root: Hashable | None, owner: Any = None) -> None:
        """It ends at `limit` tokens. It shares pages with sequences of the same `root`, unless that is None."""
        self.tokens, self.limit, self.root, self.owner = tokens, limit, root, owner
        self.known = len(tokens)  # any after these are placeholders
        self.first_logits = len(tokens) - 1  # the next position whose logits are wanted
        self.counts_hit = True
        self.is_ended = False
        self.restart(Hit(array("i"), root), 0)

    def restart(self, hit: Hit, blocks: int) -> None:
        self.block_table, self.prefix = hit
        self.computed = blocks * PAGE_SIZE  # tokens that are in the cache, or in a step that was scheduled
        self.registered = self.borrowed = blocks

    def resolve(self, token: int) -> None:
        """Replaces the first placeholder."""
        self.tokens[self.known] = token
        self.known += 1


class Chunk(NamedTuple):
    """A sequence's part of a step. Its block table holds until the next step is scheduled."""

    tokens: "array[int]"
    start: int  # the position of the first
    block_table: "array[int]"
    logits: int  # of how many of the last tokens


class _Forecast:
    """The pages that sequences will add and give back, block by block, if each runs to its limit."""

    def __init__(self) -> None:
        self._rate, self._freed = [0] * (_LOOKAHEAD_BLOCKS + 1), [0] * (_LOOKAHEAD_BLOCKS + 1)

    def add(self, tokens_left: int, rate: int, held: int) -> None:
        end = min(pages_for(tokens_left), _LOOKAHEAD_BLOCKS)
        self._rate[0] += rate
        self._rate[end] -= rate
        self._freed[end] += held + end * rate

    def peak(self) -> int:
        added = map(operator.sub, itertools.accumulate(self._rate[:-1]), self._freed)
        return max(itertools.accumulate(added, initial=0))


class Scheduler:
    """First come, first served. Only the last running sequence can be in its prefill, so decode tokens go first."""

    def __init__(self, limits: Limits, pool: PagePool, stats: Stats) -> None:
        self.pool, self._limits, self._stats = pool, limits, stats
        self._groups, self._has_windows = len(pool.windows), any(pool.windows)
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self._step: list[tuple[Sequence, Chunk]] = []
        self._tokens = self._rows = 0  # of that step

    def end(self, sequence: Sequence) -> None:
        """Frees its pages. A step that is under way may still write to them, but later steps run after that one."""
        if not sequence.is_ended:
            sequence.is_ended = True
            self._release(sequence)

    def schedule(self) -> list[tuple[Sequence, Chunk]]:
        """The step must run, since later sequences may use the pages that it is to fill."""
        self._step, self._tokens, self._rows = [], 0, 0
        self.running = [each for each in self.running if not each.is_ended]
        preemptions = self._stats.preemptions
        if (self._continue_running() and self._stats.preemptions == preemptions) or not self.running:
            self._admit_waiting()
        for sequence, _ in self._step:
            if len(sequence.tokens) == sequence.limit:  # the last token is never read
                self.end(sequence)
        step, self._step = self._step, []  # kept here, its chunks would outlive the collector's pause
        self._stats.steps += bool(step)
        self._stats.computed_tokens += self._tokens
        return step

    def _continue_running(self) -> bool:
        """Returns whether each of them gets to its last token."""
        index, crossing = 0, self._limits.shared_length + 1
        while index < len(self.running):
            sequence = self.running[index]
            if len(sequence.tokens) == crossing:  # its keys are out of date, as RoPE's frequencies change here
                self._preempt(self.running.pop(index))
                continue
            if self._has_windows:
                self._release_unseen(sequence)
            if sequence.computed % PAGE_SIZE == 0:
                while self.pool.available < self._groups:
                    self._preempt(last := self.running.pop())
                    if last is sequence:
                        return False
            if not self._take(sequence):
                return False
            index += 1
        return True

    def _admit_waiting(self) -> None:
        forecast = None
        while self.waiting and self._tokens < self._limits.step_tokens and self._rows < self._limits.step_rows:
            sequence = self.waiting[0]
            if sequence.is_ended:
                self.waiting.popleft()
                continue
            if self.running and (len(self.running) >= self._limits.sequences or self._any_alone(sequence)):
                return
            shares = sequence.root is not None and not self._is_alone(sequence)
            hit = self.pool.match(sequence.root, sequence.tokens, shares * sequence.first_logits // PAGE_SIZE)
            blocks = len(hit.block_table) // self._groups
            if self.running:
                forecast = forecast or self._forecast()
                needed = self._limits.pages_to_hold(len(sequence.tokens)) - self.pool.count_held(hit.block_table)
                forecast.add(sequence.limit - len(sequence.tokens), self._groups, needed)
                if max(needed, 0) + forecast.peak() + self._groups > self.pool.available:
                    return
            self.pool.hold(hit.block_table)
            sequence.restart(hit, blocks)
            self._stats.cached_tokens += sequence.counts_hit * sequence.computed
            sequence.counts_hit = False
            self.running.append(self.waiting.popleft())
            if not self._take(sequence, forecast):
                return

    def _forecast(self) -> _Forecast:
        forecast, windows = _Forecast(), self.pool.windows
        for each in self.running:
            length = len(each.tokens)
            rate = sum(not window or window > length for window in windows) if self._has_windows else self._groups
            forecast.add(each.limit - length, rate, rate * (pages_for(length) - each.borrowed))
        return forecast

    def _is_alone(self, sequence: Sequence) -> bool:
        return len(sequence.tokens) > self._limits.shared_length

    def _any_alone(self, newcomer: Sequence) -> bool:
        return self._is_alone(newcomer) or self.running[0].computed > self._limits.shared_length

    def _take(self, sequence: Sequence, forecast: _Forecast | None = None) -> bool:
        """Adds as many of its tokens to the step as fit. Returns whether that is all of them."""
        tokens, table, start = sequence.tokens, sequence.block_table, sequence.computed
        end = length = len(tokens)
        if length - start > 1 and not self._is_alone(sequence):
            end = self._chunk_end(sequence, forecast)
            if end <= start:
                return False
        sequence.computed = end
        if (missing := pages_for(end) * self._groups - len(table)) > 0:
            table.extend([self.pool.allocate() for _ in range(missing)])
            self._register(sequence)
        rows = max(end - sequence.first_logits, 0)
        sequence.first_logits += rows
        self._step.append((sequence, Chunk(tokens[start:end], start, table, rows)))
        self._tokens += end - start
        self._rows += rows
        if end == length:
            tokens.append(self._limits.vocabulary + self._rows - 1)
        return end == length

    def _chunk_end(self, sequence: Sequence, forecast: _Forecast | None) -> int:
        limits, start = self._limits, sequence.computed
        fitting = (len(sequence.block_table) + self.pool.available) // self._groups * PAGE_SIZE
        by_rows = sequence.first_logits + limits.step_rows - self._rows
        end = min(len(sequence.tokens), start + limits.step_tokens - self._tokens, by_rows, fitting)
        # With a queue, and no room for its head, the next step has prefill to do anyway. So this one ends on a tile.
        if self.waiting and forecast and (spare := (self._tokens + end - start) % MATMUL_TILE) < end - start:
            wanted = pages_for(end - start + len(self.waiting[0].tokens)) * self._groups
            if len(self.running) >= limits.sequences or wanted + forecast.peak() > self.pool.available:
                return end - spare
        return end

    def _register(self, sequence: Sequence) -> None:
        if sequence.root is None or sequence.computed > self._limits.shared_length:
            return
        full = min(sequence.computed, sequence.known) // PAGE_SIZE
        for index in range(sequence.registered, full):
            sequence.prefix = self.pool.register(sequence.prefix, sequence.tokens, sequence.block_table, index)
        sequence.registered = max(sequence.registered, full)

    def _release_unseen(self, sequence: Sequence) -> None:
        table = sequence.block_table
        for group, window in enumerate(self.pool.windows):
            entry = (unseen_blocks(sequence.computed, window) - 1) * self._groups + group
            if entry >= 0 and table[entry]:
                self._register(sequence)
            while entry >= 0 and table[entry]:
                self.pool.release([table[entry]])
                table[entry] = NULL_PAGE
                entry -= self._groups

    def _release(self, sequence: Sequence) -> None:
        self._register(sequence)
        self.pool.release(sequence.block_table)
        sequence.restart(Hit(array("i"), sequence.root), 0)

    def _preempt(self, sequence: Sequence) -> None:
        """It is computed again later, from whatever the prefix cache still has."""
        self._release(sequence)
        self.waiting.appendleft(sequence)
        self._stats.preemptions += 1
