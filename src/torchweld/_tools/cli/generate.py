"""`torchweld generate`."""

import json
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from torchweld._compiler.report import summary
from torchweld._tools.cli import prompts
from torchweld._tools.cli.common import (
    Device,
    Dtype,
    MaxModelLen,
    Model,
    Quant,
    TrustRemoteCode,
    errors_as_messages,
    load_engine,
    messages,
    printable,
)

if TYPE_CHECKING:
    from torchweld._engine.requests import InputProcessor, Request
    from torchweld._engine.sampling import SamplingParams


def generate(
    model: Model,
    prompt: Annotated[str | None, typer.Argument(help="What to ask.", show_default="lines of standard input")] = None,
    file: Annotated[Path | None, typer.Option(help="Prompts, as lines of text, JSON Lines, JSON or CSV.")] = None,
    encoding: Annotated[str | None, typer.Option(help="Of that file.", show_default="UTF-8, -16 or -32")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a line of JSON for each prompt.")] = False,
    quant: Quant = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the prompt as it is, with no chat template.")] = False,
    max_tokens: Annotated[int, typer.Option(help="The most tokens to generate.")] = 128,
    temperature: Annotated[float, typer.Option(help="0 is greedy.")] = 0.0,
    top_p: Annotated[float, typer.Option(help="Sample from the likeliest tokens with this total.")] = 1.0,
    top_k: Annotated[int, typer.Option(help="Sample from this many of the likeliest tokens; 0 is all.")] = 0,
    seed: Annotated[int | None, typer.Option(help="Makes sampling repeatable.")] = None,
    stop: Annotated[list[str] | None, typer.Option(help="End an answer at this text; repeat for more.")] = None,
    ignore_eos: Annotated[bool, typer.Option("--ignore-eos", help="Go on past the model's end token.")] = False,
    dtype: Dtype = None,
    device: Device = None,
    max_model_len: MaxModelLen = None,
    trust_remote_code: TrustRemoteCode = False,
    tp: Annotated[int, typer.Option(help="Split the model among this many processes, one for each GPU.")] = 1,
) -> None:
    """Generate text, and stream it to standard output."""
    from torchweld._engine.parallel import groups
    from torchweld._engine.sampling import SamplingParams

    with errors_as_messages():
        params = SamplingParams(
            temperature=temperature,
            top_p=top_p,
            top_k=top_k,
            seed=seed,
            max_tokens=max_tokens,
            stop=stop,
            ignore_eos=ignore_eos,
        )
        is_launched = tp > 1 and groups.is_launched()
        messages.quiet = is_silent = is_launched and not groups.is_first_process()
        given = [] if is_silent else _gather(prompt, file, encoding)
        if is_launched:  # only the first may have the file, or the pipe
            given = groups.from_first_process(given)
        engine = load_engine(model, quant, dtype, device, trust_remote_code, max_model_len, tp)
        if not (raw or engine.processor.tokenizer.has_chat_template):
            messages.print("The model has no chat template, so it continues the prompt as it is", style="dim")
        requests = _requests(engine.processor, given, params, raw)
        times = [time.perf_counter()]
        streams = len(requests) == 1 and not (as_json or is_silent)
        steps = _timed(engine.run(requests, show_progress=len(requests) > 1), times)
        try:
            if streams:
                _stream(requests[0], steps)
            for _ in steps:
                pass
        finally:  # an interrupted run keeps the answers that it has
            for index, request in enumerate(() if streams or is_silent else requests):
                if request.answers[0].finish_reason:
                    _write_answer(index, given[index], request, as_json)

    is_quantized = not {"matmul", "norm_quant", "act_quant"}.isdisjoint(engine.report.counts)
    messages.print(f"Fused {summary(engine.report)}" + ("" if is_quantized else " (try --quant fp8)"))
    messages.print(_speed(requests, times))


def _gather(prompt: str | None, file: Path | None, encoding: str | None) -> list[prompts.Prompt]:
    if prompt is not None and file is not None:
        raise ValueError("give a prompt or --file, not both")
    if prompt is None and file is None and sys.stdin.isatty():
        raise ValueError("give a prompt, or --file, or pipe prompts to standard input")
    return prompts.read(file, encoding) if prompt in (None, "-") else [prompts.Prompt("", prompt)]


def _requests(
    processor: "InputProcessor", records: Sequence[prompts.Prompt], params: "SamplingParams", raw: bool
) -> list["Request"]:
    from torchweld._engine.inputs import Chat

    def as_prompt(record: prompts.Prompt) -> object:
        if isinstance(record.value, str) and record.value and processor.tokenizer.has_chat_template and not raw:
            return Chat([{"role": "user", "content": record.value}])
        return Chat(record.value) if record.is_chat else record.value

    inputs = processor.parser.parse(map(as_prompt, records), [record.place for record in records])
    return [processor.request(each, params) for each in inputs]


def _timed(steps: Iterator[list["Request"]], times: list[float]) -> Iterator[None]:
    for advanced in steps:
        for error in filter(None, (request.error for request in advanced)):
            raise error
        times.append(time.perf_counter())
        yield


def _stream(request: "Request", steps: Iterator[None]) -> None:
    sent = 0
    for _ in steps:
        text = request.output().outputs[0].text
        _write(_for_output(text[sent:]))
        sent = max(sent, len(text))
    _write("\n")


def _write_answer(index: int, prompt: prompts.Prompt, request: "Request", as_json: bool) -> None:
    (completion,) = request.output().outputs
    if as_json:
        asked = {"index": index, "messages" if prompt.is_chat else "prompt": prompt.value}
        answer = {"text": completion.text, "token_ids": completion.token_ids, "finish_reason": completion.finish_reason}
        _write(json.dumps(asked | answer) + "\n")
    else:
        _write(f"[{printable(prompt.place)}]\n{_for_output(completion.text)}\n\n")


def _for_output(answer: str) -> str:
    """A file or a pipe gets the answer as it is."""
    return printable(answer) if sys.stdout.isatty() else answer


def _write(text: str) -> None:
    """Survives a terminal whose encoding lacks a character."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "replace").decode(encoding), end="", flush=True)


def _speed(requests: Sequence["Request"], times: list[float]) -> str:
    """For one prompt, the rate of decoding. For several, that of the whole run."""
    count = sum(len(request.answers[0].tokens) for request in requests)
    started, first, last = times[0], times[1], times[-1]
    rate = (count - 1) / (last - first) if len(requests) == 1 and count > 1 else count / (last - started)
    return f"{count} token{'s' * (count > 1)}, {rate:.1f} tokens/s; the first took {first - started:.2f} s"
