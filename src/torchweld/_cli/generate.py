"""`torchweld generate`."""

import sys
import time
from collections.abc import Iterable, Iterator
from typing import Annotated

import typer

from torchweld._cli.common import Dtype, Model, Quant, errors_as_messages, messages, start_engine
from torchweld._report import summary


def generate(
    model: Model,
    prompt: Annotated[str, typer.Argument(help="What to ask.")],
    quant: Quant = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the prompt as it is, with no chat template.")] = False,
    max_tokens: Annotated[int, typer.Option(help="The most tokens to generate.")] = 128,
    temperature: Annotated[float, typer.Option(help="0 is greedy.")] = 0.0,
    top_p: Annotated[float, typer.Option(help="Sample from the likeliest tokens with this total.")] = 1.0,
    dtype: Dtype = None,
    device: Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N.", show_default="the GPU, if any")] = None,
) -> None:
    """Generate text, and stream it to standard output."""
    from torchweld._models.sampling import SamplingParams

    with errors_as_messages():
        params = SamplingParams(temperature=temperature, top_p=top_p, max_tokens=max_tokens)
        if not prompt:
            raise ValueError("the prompt is empty")
        engine = start_engine(model, quant, dtype, device)
        tokens = engine.tokenize(prompt, as_chat=not raw and engine.codec.has_chat_template)
        if not (raw or engine.codec.has_chat_template):
            messages.print("The model has no chat template, so it continues the prompt as it is", style="dim")
        times = [time.perf_counter()]
        for piece in engine.codec.stream(tokens, _timed(engine.generate(tokens, params), times)):
            _write(piece)
        _write("\n")

    messages.print(f"Fused {summary(engine.report)}" + ("" if quant else " (try --quant fp8)"))
    messages.print(_speed(times))


def _write(text: str) -> None:
    """Survives a terminal whose encoding lacks a character."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "replace").decode(encoding), end="", flush=True)


def _timed(tokens: Iterable[int], times: list[float]) -> Iterator[int]:
    for token in tokens:
        times.append(time.perf_counter())
        yield token


def _speed(times: list[float]) -> str:
    started, first, *later = times
    rate = len(later) / (later[-1] - first) if later else 1 / (first - started)
    count = f"{len(later) + 1} tokens" if later else "1 token"
    return f"{count}, {rate:.1f} tokens/s; the first took {first - started:.2f} s"
