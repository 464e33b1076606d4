"""`torchweld generate`."""

import contextlib
import signal
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from torchweld._compiler.report import summary
from torchweld._tools.cli import answers, prompts
from torchweld._tools.cli.answers import Answer, Task
from torchweld._tools.cli.common import (
    Device,
    Dtype,
    MaxModelLen,
    Model,
    Quant,
    Revision,
    TrustRemoteCode,
    errors_as_messages,
    load_engine,
    messages,
    printable,
)
from torchweld._tools.cli.output_file import OutputFile, model_identity
from torchweld._tools.cli.replicas import Replicas
from torchweld._tools.cli.standard_output import StandardOutput, streaming

if TYPE_CHECKING:
    from torchweld._engine.requests import Request

_IGNORED_KEYS = ("max_tokens", "temperature", "tools")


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
    revision: Revision = None,
    tp: Annotated[int, typer.Option(help="Split the model among this many processes, one for each GPU.")] = 1,
    dp: Annotated[int, typer.Option(help="Under torchrun, share the prompts among this many replicas.")] = 1,
    output: Annotated[
        Path | None, typer.Option(help="Write JSON Lines here as answers finish; a second run resumes it.")
    ] = None,
    context: typer.Context = None,  # type: ignore[assignment]  # Typer finds it by this exact annotation
) -> None:
    """Generate text, and stream it to standard output."""
    from transformers.utils.logging import tqdm

    from torchweld._checkpoint import files
    from torchweld._engine.sampling import SamplingParams
    from torchweld._tools.cli.job import Job

    flags: dict[str, Any] = {"temperature": temperature, "top_p": top_p, "top_k": top_k, "seed": seed}
    flags |= {"max_tokens": max_tokens, "stop": stop, "ignore_eos": ignore_eos}
    explicit_flags = _explicit(flags, context)
    with errors_as_messages(), _sigterm_as_exit(), contextlib.ExitStack() as stack:
        SamplingParams(**flags)  # a bad flag fails now, and not once for each line
        replicas = Replicas(dp, tp)
        messages.quiet = not replicas.is_first
        sink: OutputFile | StandardOutput = StandardOutput()
        records = _records(prompt, file, encoding) if replicas.is_first else iter(())
        tasks: Iterable[Task] = (Task(*each) for each in enumerate(prompts.checked(records)))
        if output is not None and replicas.is_first:
            if file is not None and output.exists() and file.exists() and output.samefile(file):
                raise ValueError(f"--output {output} is the input file")
            identity = model_identity(files.resolve(model, revision))
            sink = OutputFile(output, [identity, quant, dtype, max_model_len, raw, explicit_flags])
            tasks = sink.pending(records)
        stack.callback(sink.close)
        count, share = replicas.share(tasks)
        if isinstance(sink, OutputFile):
            sink.start()
            if sink.answered:
                messages.print(printable(f"{output} has {sink.answered} answers already; {count} to go"))
        if not count:
            return

        device = replicas.own_device(device)
        engine = load_engine(model, quant, dtype, device, revision, trust_remote_code, max_model_len, tp)
        if not (raw or engine.processor.tokenizer.has_chat_template):
            messages.print("The model has no chat template, so it continues the prompt as it is", style="dim")
        job = Job(engine, model, flags, explicit_flags, raw, as_json or output is not None)
        # With no file to report it in, a bad line stops the job before it starts.
        checked = list(job.requests(share, _refuse)) if output is None else []
        streamed = None
        if count == len(checked) == 1 and replicas.is_first and not as_json and _is_one_text(*checked[0]):
            streamed = checked[0][1]
        totals = _Totals()
        bar = stack.enter_context(
            tqdm(total=count, desc="Generating", unit="prompt", disable=count == 1 or messages.quiet)
        )

        def write(finished: list[Answer]) -> None:
            sink.write(finished if streamed is None else [])
            totals.add(finished)
            bar.update(len(finished))

        with replicas.collecting(write) as deliver:

            def report(task: Task, reason: str) -> None:
                deliver([answers.failure(task, "invalid_request", reason)])

            steps = totals.timed(job.run(checked if output is None else job.requests(share, report)))
            for finished in steps if streamed is None else streaming(streamed, steps):
                if finished:
                    deliver(finished)

    if totals.tokens:
        is_quantized = not {"matmul", "norm_quant", "act_quant"}.isdisjoint(engine.report.counts)
        messages.print(f"Fused {summary(engine.report)}" + ("" if is_quantized else " (try --quant fp8)"))
        messages.print(totals.speed(is_one_prompt=count == 1))
    if totals.failures:
        tally = f"{totals.failures} of {count} prompts failed" + ("" if output is None else f", and {output} says why")
        with errors_as_messages():
            raise ValueError(totals.first_error if count == 1 else f"{tally}. The first: {totals.first_error}")


def _explicit(flags: Mapping[str, Any], context: typer.Context | None) -> dict[str, Any]:
    sources = {name: context and context.get_parameter_source(name) for name in flags}
    return {name: flags[name] for name, source in sources.items() if not source or source.name != "DEFAULT"}


@contextlib.contextmanager
def _sigterm_as_exit() -> Iterator[None]:
    """Python's default would end the process with no clean-up."""

    def leave(number: int, frame: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a scheduler and torchrun may each send one
        sys.exit(128 + number)

    previous = signal.signal(signal.SIGTERM, leave)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def _records(prompt: str | None, file: Path | None, encoding: str | None) -> Iterator[prompts.Record]:
    if prompt is not None and file is not None:
        raise ValueError("give a prompt or --file, not both")
    if prompt is None and file is None and sys.stdin.isatty():
        raise ValueError("give a prompt, or --file, or pipe prompts to standard input")
    return (
        _with_warning(prompts.records(file, encoding)) if prompt in (None, "-") else iter([prompts.Prompt("", prompt)])
    )


def _with_warning(records: Iterable[prompts.Record]) -> Iterator[prompts.Record]:
    """Warns of the first record whose settings are in the wrong place."""
    has_warned = False
    for record in records:
        if not has_warned and (keys := [key for key in _IGNORED_KEYS if record.fields.get(key) is not None]):
            has_warned, is_openai = True, "url" in record.fields and "method" in record.fields
            advice = f'put it in "{"body" if is_openai else "sampling_params"}", or use a flag'
            if keys[0] == "tools":
                advice = """put it in the "body" of a request in OpenAI's batch format"""
            warning = f'{record.place}: a top-level "{keys[0]}" is ignored, here and on any other line'
            messages.print(printable(f"warning: {warning}; {advice}"), style="yellow")
        yield record


def _refuse(task: Task, reason: str) -> None:
    raise ValueError(reason)


def _is_one_text(task: Task, request: "Request") -> bool:
    return isinstance(task.record, prompts.Prompt) and task.record.url is None and request.params.n == 1


@dataclass
class _Totals:
    tokens: int = 0
    failures: int = 0
    first_error: str | None = None
    started: float = field(default_factory=time.perf_counter)
    first_step: float | None = None
    last_answer: float = 0.0

    def timed(self, steps: Iterator[list[Answer]]) -> Iterator[list[Answer]]:
        for finished in steps:
            self.first_step = self.first_step or time.perf_counter()
            yield finished

    def add(self, finished: Iterable[Answer]) -> None:
        self.last_answer = time.perf_counter()
        for answer in finished:
            self.tokens += answer.tokens
            self.failures += answer.error is not None
            self.first_error = self.first_error or answer.error

    def speed(self, is_one_prompt: bool) -> str:
        """For one prompt, the rate of decoding. For several, that of the whole run."""
        count, first, last = self.tokens, self.first_step or self.last_answer, self.last_answer
        rate = (count - 1) / (last - first) if is_one_prompt and count > 1 else count / (last - self.started)
        return f"{count} token{'s' * (count > 1)}, {rate:.1f} tokens/s; the first took {first - self.started:.2f} s"
