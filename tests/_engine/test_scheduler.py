"""Drives the scheduler and the page pool at random, against a shadow of what each slot of each page holds."""

import collections
import random
from array import array

import pytest

from torchweld._engine.limits import Limits
from torchweld._engine.pages import PagePool
from torchweld._engine.scheduler import Scheduler, Sequence, Stats
from torchweld._ir.paging import NULL_PAGE, PAGE_SIZE

VOCABULARY, LENGTH = 3, 100
WINDOWS = [(None,), (None,), (20,), (1, None), (16, 17, None), (33, 5)]


class Truth:
    """What a sequence is, by a model whose next token depends on all before it."""

    def __init__(self, root, prompt, stop, first_logits):
        self.root, self.tokens, self.prompt_length, self.stop = root, [], len(prompt), stop
        self.prefixes = []  # a hash of the tokens up to each position
        self.next_logits, self.is_done = first_logits, False
        for token in prompt:
            self.append(token)

    def append(self, token):
        self.prefixes.append(hash((self.prefixes[-1] if self.tokens else self.root, token)))
        self.tokens.append(token)


class World:
    def __init__(self, seed, counts):
        self.rng = rng = random.Random(seed)
        tokens = rng.choice([1, 7, 16, 50, 300])
        shared_length = rng.choice([LENGTH] * 6 + [40, 0])
        sequences = min(rng.choice([1, 4, 12, 12]), tokens) if shared_length else 1
        rows = min(rng.choice([sequences, 20]), tokens)
        self.limits = Limits(VOCABULARY, LENGTH, shared_length, sequences, tokens, rows, rng.choice(WINDOWS))
        pages = self.limits.pages_to_hold(LENGTH) * rng.choice([1, 1, 2, 4]) + rng.choice([0, 1])
        self.pool = PagePool(self.limits.windows, rng.choice([1, pages]), pages)
        self.stats, self.counts = Stats(), counts
        self.scheduler = Scheduler(self.limits, self.pool, self.stats)
        self.stems = [[rng.randrange(VOCABULARY) for _ in range(LENGTH)] for _ in range(3)]
        self.open, self.under_way, self.chosen = [], [], {}
        self.slots = collections.defaultdict(lambda: [None] * PAGE_SIZE)

    def add(self):
        rng = self.rng
        length = rng.choice([1, 16, 17, 32, 33, rng.randrange(1, LENGTH), rng.randrange(1, LENGTH)])
        own = rng.choice([0, 0, rng.randint(0, length)])
        prompt = rng.choice(self.stems)[: length - own] + [rng.randrange(VOCABULARY) for _ in range(own)]
        limit, root = rng.choice([length + 1, LENGTH, rng.randint(length + 1, LENGTH)]), rng.choice([1, 1, 1, 2, None])
        sequence = Sequence(array("q", prompt), limit, root)
        if rng.random() < 0.1:  # it scores its prompt
            sequence.first_logits = 0
        stop = rng.choice([limit, rng.randint(length + 1, limit)])
        sequence.owner = Truth(root or rng.random(), prompt, stop, sequence.first_logits)
        self.open.append(sequence)
        self.scheduler.waiting.append(sequence)

    def end(self, sequence):
        sequence.owner.is_done = True
        self.open.remove(sequence)
        self.scheduler.end(sequence)

    def step(self):
        """Launches a step, and then retires the one before."""
        size, scheduled = self.pool.size, self.scheduler.schedule()
        assert scheduled or self.under_way or not self.open, "it would wait for ever"
        self.check_limits([chunk for _, chunk in scheduled])
        for sequence, chunk in scheduled:
            self.write(sequence.owner, chunk)
        for sequence, chunk in scheduled:
            self.read(sequence.owner, chunk)
        before, self.under_way = self.under_way, self.sample(scheduled)
        for sequence, token, length in before:
            if not sequence.owner.is_done:
                sequence.resolve(token)
                if length == sequence.owner.stop:
                    assert sequence.tokens[:length].tolist() == sequence.owner.tokens[:length]
                    self.counts["early stops" if length < sequence.limit else "full answers"] += 1
                    self.end(sequence)
        self.counts["growths"] += self.pool.size > size

    def check_limits(self, chunks):
        limits = self.limits
        assert len(chunks) <= limits.sequences
        if any(chunk.start + len(chunk.tokens) > limits.shared_length for chunk in chunks):
            assert len(chunks) == 1
        else:
            assert sum(len(chunk.tokens) for chunk in chunks) <= limits.step_tokens
            assert sum(chunk.logits for chunk in chunks) <= limits.step_rows

    def mark(self, group, chunk):
        """Keys differ by the group, and by whether the sequence was past the length at which RoPE changes."""
        return group, chunk.start + len(chunk.tokens) > self.limits.shared_length

    def write(self, truth, chunk):
        tokens = [self.chosen[token - VOCABULARY] if token >= VOCABULARY else token for token in chunk.tokens]
        assert tokens == truth.tokens[chunk.start : chunk.start + len(tokens)] != []
        for group in range(groups := len(self.limits.windows)):
            mark = self.mark(group, chunk)
            for position in range(chunk.start, chunk.start + len(tokens)):
                page = chunk.block_table[position // PAGE_SIZE * groups + group]
                assert NULL_PAGE < page <= self.pool.size
                self.slots[page][position % PAGE_SIZE] = mark, truth.prefixes[position]

    def read(self, truth, chunk):
        end = chunk.start + len(chunk.tokens)
        for group, window in enumerate(self.limits.windows):
            pages, mark = chunk.block_table[group :: len(self.limits.windows)], self.mark(group, chunk)
            first = max(chunk.start - window + 1, 0) if window else 0
            held = [slot for page in pages for slot in self.slots[page]]
            assert held[first:end] == [(mark, prefix) for prefix in truth.prefixes[first:end]]

    def sample(self, scheduled):
        sampled, self.chosen, row = [], {}, 0
        for sequence, chunk in scheduled:
            truth, end = sequence.owner, chunk.start + len(chunk.tokens)
            for position in range(end - chunk.logits, end):
                assert position == truth.next_logits
                truth.next_logits += 1
                if position + 1 >= truth.prompt_length:
                    self.chosen[row] = token = truth.prefixes[position] % VOCABULARY
                    truth.append(token)
                    sampled.append((sequence, token, len(truth.tokens)))
                row += 1
        return sampled

    def check_pages(self):
        """Each page is free, cached, or held by just the sequences that list it."""
        pool = self.pool
        held = collections.Counter(page for each in self.open for page in each.block_table if page)
        assert held == {page: count for page, count in enumerate(pool._holders) if count}
        assert sorted([*pool._free, *pool._evictable, *held]) == list(range(1, pool.size + 1))
        assert pool.available == pool.limit - len(held)
        assert len(pool._blocks) <= len(pool._key_of) <= pool.size

    def run(self, operations):
        rng = self.rng
        for _ in range(operations):
            if (draw := rng.random()) < 0.25 and len(self.open) < 16:
                self.add()
            elif 0.25 <= draw < 0.26 and self.open:
                self.counts["cancels"] += 1
                self.end(rng.choice(self.open))
            elif draw > 0.998:
                self.counts["forgets"] += 1
                self.pool.forget()
            else:
                self.step()
            self.check_pages()
        for _ in range(16 * LENGTH * LENGTH):
            if not self.open:
                break
            self.step()
        assert self.open == []
        self.check_pages()
        self.counts.update(preemptions=self.stats.preemptions, hits=self.stats.cached_tokens)


@pytest.mark.parametrize("worlds", [60, pytest.param(2000, marks=pytest.mark.full, id="a million operations")])
def test_each_read_sees_its_own_prefix_no_page_leaks_and_every_sequence_ends(worlds):
    counts = collections.Counter()
    for seed in range(worlds):
        try:
            World(seed, counts).run(500)
        except Exception as error:
            error.add_note(f"in the world of seed {seed}")
            raise
    assert set(+counts) == {"early stops", "full answers", "cancels", "forgets", "growths", "preemptions", "hits"}
