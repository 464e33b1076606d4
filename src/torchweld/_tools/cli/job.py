"""Runs records through an engine: each becomes a request, and each finished request an answer."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torchweld._engine.engine import Engine
from torchweld._engine.inputs import Chat, Input
from torchweld._engine.requests import Request
from torchweld._engine.sampling import SamplingParams
from torchweld._tools.cli import answers, openai_batch
from torchweld._tools.cli.answers import Answer, Task
from torchweld._tools.cli.prompts import BadRecord, Prompt

_ENCODED_TOGETHER = 256


@dataclass(frozen=True)
class Job:
    engine: Engine
    model: str
    flags: Mapping[str, Any]  # keywords of `SamplingParams`
    explicit_flags: Mapping[str, Any]  # those that the user typed, which alone prevail over OpenAI's defaults
    raw: bool
    as_json: bool

    def requests(self, tasks: Iterable[Task], reject: Callable[[Task, str], None]) -> Iterator[tuple[Task, Request]]:
        """Draws on `tasks` lazily. One that cannot run goes to `reject`, with the reason."""
        remaining = iter(tasks)
        while chunk := list(itertools.islice(remaining, _ENCODED_TOGETHER)):
            prompts = [self._prompt(task.record) for task in chunk if isinstance(task.record, Prompt)]
            inputs = self.engine.processor.parser.parse_each(prompts)
            for task in chunk:
                if isinstance(task.record, BadRecord):
                    reject(task, str(task.record))
                    continue
                try:
                    request = self._request(task.record, next(inputs))
                except (TypeError, ValueError) as error:
                    reject(task, _located(task, error))
                else:
                    yield task, request

    def run(self, requests: Iterable[tuple[Task, Request]]) -> Iterator[list[Answer]]:
        """Yields, after each step, the answers that it finished."""
        running: dict[Request, Task] = {}

        def drawn() -> Iterator[Request]:
            for task, request in requests:
                running[request] = task
                yield request

        steps = self.engine.run(drawn())
        with contextlib.closing(steps):
            for advanced in steps:
                yield [self._answer(running.pop(request), request) for request in advanced if request.finished]

    def _prompt(self, record: Prompt) -> object:
        is_question = isinstance(record.value, str) and record.value and not self.raw and record.url is None
        if is_question and self.engine.processor.tokenizer.has_chat_template:
            return Chat([{"role": "user", "content": record.value}], record.template)
        return Chat(record.value, record.template) if record.is_chat else record.value

    def _request(self, record: Prompt, parsed: Input | Exception) -> Request:
        if isinstance(parsed, Exception):
            raise parsed
        defaults = self.flags if record.url is None else {**openai_batch.DEFAULTS[record.url], **self.explicit_flags}
        return self.engine.processor.request(parsed, SamplingParams(**{**defaults, **record.sampling}))

    def _answer(self, task: Task, request: Request) -> Answer:
        if request.error is not None:
            return answers.failure(task, "generation_failed", _located(task, request.error))
        return answers.success(task, request, self.model, self.as_json)


def _located(task: Task, error: BaseException) -> str:
    return f"{task.record.place}: {error}" if task.record.place else str(error)
