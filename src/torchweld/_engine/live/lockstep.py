"""Runs a batch as transformers' `generate` does: every row gets one token a step, and the caller chooses them."""

from array import array
from collections.abc import Iterator

import torch
from torch import Tensor

from torchweld._engine.runner import Runner, Step
from torchweld._engine.scheduler import Chunk
from torchweld._ir.paging import NULL_PAGE, PAGE_SIZE, pages_for

_FIRST_ANSWER = 1024  # tokens that the cache has room for at first, since most calls end long before their limit
_SLACK = 1.25  # growing drops the CUDA graphs, so a slightly larger batch should not need it


class Lockstep:
    """It has the runner's whole cache to itself, and hands its pages out in order."""

    def __init__(self, runner: Runner, prompts: list[list[int]], most_new_tokens: int) -> None:
        self._runner, self._prompts, self._most_new = runner, prompts, most_new_tokens
        self._groups, self._last_page = len(runner.limits.windows), NULL_PAGE
        self._tables: list[array[int]] = []
        self._lengths: list[int] = []  # in the cache
        firsts: dict[tuple[int, ...], array[int]] = {}
        for prompt in prompts:  # samples of one prompt share its full pages, but each needs a token to get logits
            first = firsts.get(key := tuple(prompt), array("i"))
            table = first[: (len(prompt) - 1) // PAGE_SIZE * self._groups]
            self._lengths.append(len(table) // self._groups * PAGE_SIZE)
            self._tables.append(self._extended(table, len(prompt)))
            firsts.setdefault(key, table)
        self._prompt_pages = self._last_page
        self._make_room(_FIRST_ANSWER)

    def prefill(self) -> Tensor:
        """fp32 [rows, vocabulary]."""
        return torch.cat([self._logits(chunks) for chunks in self._prefill_steps()])

    def decode(self, tokens: Tensor) -> Tensor:
        """Appends one of `tokens` to each row. The host never waits to learn which."""
        limits, logits = self._runner.limits, []
        for row, table in enumerate(self._tables):
            self._extended(table, self._lengths[row] + 1)
        if self._last_page >= self._runner.cache.page_count:
            self._make_room(2 * (self._lengths[0] + 1 - len(self._prompts[0])))
        for first in range(0, len(tokens), limits.sequences):
            rows = range(first, min(first + limits.sequences, len(tokens)))
            pending = (array("q", [limits.vocabulary + row - first]) for row in rows)
            chunks = [
                Chunk(each, self._lengths[row], self._tables[row], 1) for row, each in zip(rows, pending, strict=True)
            ]
            logits.append(self._logits(chunks, tokens[first : rows.stop]))
        self._lengths = [length + 1 for length in self._lengths]
        return logits[0] if len(logits) == 1 else torch.cat(logits)

    def keys_and_values(self, new_tokens: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Each layer's, for the prompts and so many tokens after them, with zeros for padding on the left."""
        device, lengths = self._runner.device, [len(prompt) + new_tokens for prompt in self._prompts]
        most = max(map(len, self._tables))
        tables = torch.tensor([[*table, *[NULL_PAGE] * (most - len(table))] for table in self._tables], device=device)
        positions = torch.arange(-max(lengths), 0, device=device) + torch.tensor(lengths, device=device)[:, None]
        positions = positions[:, None, :, None]
        for pair in self._runner.cache.read(tables.view(len(lengths), -1, self._groups)):
            keys, values = (each.take_along_dim(positions.clamp(min=0), 2) for each in pair)
            yield keys.masked_fill_(positions < 0, 0), values.masked_fill_(positions < 0, 0)
        self._runner.wait_for_caller()  # the next call may come from another stream, and will write these pages

    def _prefill_steps(self) -> Iterator[list[Chunk]]:
        limits, chunks, room = self._runner.limits, list[Chunk](), self._runner.limits.step_tokens
        for row, prompt in enumerate(self._prompts):
            while (start := self._lengths[row]) < len(prompt):
                self._lengths[row] = end = min(len(prompt), start + room)
                chunks.append(Chunk(array("q", prompt[start:end]), start, self._tables[row], int(end == len(prompt))))
                if not (room := room - (end - start)) or len(chunks) == limits.sequences:
                    yield chunks
                    chunks, room = [], limits.step_tokens
        if chunks:
            yield chunks

    def _logits(self, chunks: list[Chunk], pending: Tensor | None = None) -> Tensor:
        logits = self._runner.logits_for_caller(Step(chunks, (), self._last_page), pending)
        return logits.to(torch.float32, copy=True)  # the next step overwrites them

    def _extended(self, table: "array[int]", length: int) -> "array[int]":
        count = pages_for(length) * self._groups - len(table)
        table.extend(range(self._last_page + 1, self._last_page + 1 + count))
        self._last_page += count
        return table

    def _make_room(self, new_tokens: int) -> None:
        pages = self._prompt_pages + len(self._prompts) * self._groups * pages_for(min(new_tokens, self._most_new))
        if pages >= self._runner.cache.page_count:
            self._runner.reserve(int(pages * _SLACK))
