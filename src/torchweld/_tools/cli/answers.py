"""What `generate` writes for one record: text, a line of JSON, or an error."""

import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from torchweld._tools.cli import openai_batch
from torchweld._tools.cli.common import printable
from torchweld._tools.cli.prompts import Prompt, Record

if TYPE_CHECKING:
    from torchweld._engine.requests import Request


class Task(NamedTuple):
    """A record that needs an answer."""

    number: int  # its index among the records of the input
    record: Record
    id: str | None = None  # in an output file


class Answer(NamedTuple):
    number: int
    text: str  # as it is written, with the final newline
    tokens: int = 0
    error: str | None = None


def success(task: Task, request: "Request", model: str, as_json: bool) -> Answer:
    record, output = task.record, request.output()
    assert isinstance(record, Prompt)
    samples = output.outputs
    if record.url is not None:
        name = task.id or f"torchweld-{task.number}"
        response = openai_batch.response(record.url, name, model, output, request.params.logprobs)
        text = _line(task._replace(id=name), {"response": response, "error": None})
    elif as_json:
        fields = {"messages" if record.is_chat else "prompt": record.value, **_sample(samples[0])}
        if len(samples) > 1:
            fields["outputs"] = list(map(_sample, samples))
        if output.prompt_logprobs is not None:
            fields["prompt_logprobs"] = list(map(_logprobs, output.prompt_logprobs))
        text = _line(task, fields)
    else:
        title = printable(record.place)
        text = "".join(f"[{title}{f', sample {each.index}' * (len(samples) > 1)}]\n{each.text}\n\n" for each in samples)
    return Answer(task.number, text, sum(len(each.token_ids) for each in samples))


def failure(task: Task, code: str, message: str) -> Answer:
    """In OpenAI's shape for any record, since a line that is not JSON has no format."""
    error = {"code": code, "message": message}
    text = _line(task, {"custom_id": task.record.fields.get("custom_id"), "response": None, "error": error})
    return Answer(task.number, text, error=message)


def _line(task: Task, fields: Mapping[str, Any]) -> str:
    """The id comes first, so that an output file knows its own torn line."""
    names = {"id": task.id, "index": task.number, "custom_id": task.record.fields.get("custom_id")}
    return json.dumps({**{key: name for key, name in names.items() if name is not None}, **fields}) + "\n"


def _sample(sample: Any) -> dict[str, Any]:
    fields = {"text": sample.text, "token_ids": sample.token_ids, "finish_reason": sample.finish_reason}
    if sample.logprobs is not None:
        fields["logprobs"] = list(map(_logprobs, sample.logprobs))
        fields["cumulative_logprob"] = max(sample.cumulative_logprob, -1e308)  # JSON has no infinity
    return fields


def _logprobs(position: Mapping[int, Any] | None) -> dict[int, Any] | None:
    if position is None:
        return None
    least = openai_batch.LEAST_LOGPROB
    return {
        token: {"logprob": max(each.logprob, least), "rank": each.rank, "decoded_token": each.decoded_token}
        for token, each in position.items()
    }
