"""The engine's loop, for one thread at a time: schedule, launch, and retire the step before."""

from array import array
from collections.abc import Callable, Iterable
from typing import NamedTuple

from torchweld._engine.limits import Limits
from torchweld._engine.pages import PagePool
from torchweld._engine.requests import Answer, Request
from torchweld._engine.runner import Step
from torchweld._engine.sampler import NO_TOKEN, Draw, Sampled
from torchweld._engine.scheduler import Scheduler, Sequence, Stats

_ALL_REQUESTS = "prefix cache"


class Launched(NamedTuple):
    rows: list[tuple[Sequence, bool]]  # for each row of logits: whose it is, and whether it scores a prompt's token
    result: Callable[[], Sampled]


class Core:
    def __init__(
        self, launch: Callable[[Step], Callable[[], Sampled]], limits: Limits, pages: int, stats: Stats, caches: bool
    ) -> None:
        """`pages` is the size that the cache has now. `caches` turns the prefix cache on."""
        self.pool = PagePool(limits.windows, pages, limits.pages)
        self._scheduler = Scheduler(limits, self.pool, stats)
        self._launch, self._caches, self._shares = launch, caches, not limits.has_own_caches
        self._sequences: dict[Request, list[Sequence]] = {}
        self._under_way: Launched | None = None

    def add(self, requests: Iterable[Request], is_new: bool = True) -> None:
        """Long answers go first, so that they do not run on alone at the end."""
        for request in sorted(requests, key=lambda request: -request.most_tokens):
            # Without the prefix cache, the samples of one prompt still share its pages.
            root = _ALL_REQUESTS if self._caches else object() if len(request.answers) > 1 else None
            root = root if self._shares else None
            limit, scores = len(request.prompt) + request.most_tokens, request.prompt_logprobs
            sequences: list[Sequence] = []
            for answer in (each for each in request.answers if not each.finish_reason):
                sequence = Sequence(array("q", request.prompt + answer.tokens), limit, root, (request, answer))
                sequence.counts_hit = is_new and not sequences
                if scores is not None and len(scores) < len(request.prompt) and not sequences:
                    sequence.first_logits = len(scores) - 1
                sequences.append(sequence)
            self._sequences[request] = sequences
            self._scheduler.waiting += sequences

    def remove(self, request: Request) -> None:
        for sequence in self._sequences.pop(request, ()):
            self._scheduler.end(sequence)

    def launch(self) -> Launched | None:
        """Starts a step, and returns the one before. The host so prepares each step while the device runs the last."""
        scheduled, rows, draws = self._scheduler.schedule(), [], []
        for sequence, (tokens, start, _, logits) in scheduled:
            request, answer = sequence.owner
            end = start + len(tokens)
            for position in range(end - logits + 1, end + 1):
                is_prompt = position < len(request.prompt)
                rows.append((sequence, is_prompt))
                draws.append(
                    Draw(request.params, target=request.prompt[position]) if is_prompt else answer.draw(sequence.tokens)
                )
        running = (
            None if self._shares else {each.block_table[0] for each in self._scheduler.running if each.block_table}
        )
        step = Step([chunk for _, chunk in scheduled], draws, self.pool.size, running)
        before, self._under_way = self._under_way, Launched(rows, self._launch(step)) if scheduled else None
        return before

    def retire(self, launched: Launched, sampled: Sampled) -> dict[Request, None]:
        """Returns the requests that have advanced."""
        advanced: dict[Request, None] = {}
        for row, ((sequence, is_prompt), token) in enumerate(zip(launched.rows, sampled.tokens, strict=True)):
            request, answer = sequence.owner
            if answer.finish_reason or request not in self._sequences:  # it ended after this step was launched
                continue
            if token == NO_TOKEN:
                self._fail(request)
            elif is_prompt:
                request.prompt_logprobs.append(request.logprobs_of(sampled.logprobs[row]))
                continue
            else:
                if row in sampled.logprobs:
                    answer.logprobs.append(request.logprobs_of(sampled.logprobs[row]))
                self._accept(request, answer, sequence, token)
            advanced[request] = None
        return advanced

    def _accept(self, request: Request, answer: Answer, sequence: Sequence, token: int) -> None:
        sequence.resolve(token)
        answer.accept(token)
        if answer.finish_reason:
            self._scheduler.end(sequence)
            if request.finished:
                self.remove(request)

    def _fail(self, request: Request) -> None:
        request.error = FloatingPointError(
            "the model's logits are not finite: its weights are damaged, or its dtype overflowed"
        )
        self.remove(request)
        self.pool.forget()  # a NaN may have reached the pages of earlier tokens, which other prompts could share
