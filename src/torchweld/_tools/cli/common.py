"""What the commands share: arguments, progress, and errors."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Annotated, Any

import torch
import typer
from rich.console import Console, RenderableType

if TYPE_CHECKING:
    from torchweld._engine.engine import Engine

Model = Annotated[str, typer.Argument(help="A model's folder, or its name on the Hugging Face Hub.")]
Quant = Annotated[
    str | None,
    typer.Option(help="Quantize the linear layers on load: fp8, fp8-block, int8, fp8-weights, int8-weights or int4."),
]
Revision = Annotated[str | None, typer.Option(help="A branch, tag or commit on the Hub.", show_default="main")]
Dtype = Annotated[str | None, typer.Option(help="float16, bfloat16 or float32.", show_default="the checkpoint's")]
MaxModelLen = Annotated[
    int | None, typer.Option(help="The most tokens of a prompt with its answer.", show_default="the model's context")
]
TrustRemoteCode = Annotated[bool, typer.Option("--trust-remote-code", help="Run code that comes with the model.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print all of the result as JSON.")]
Device = Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N.", show_default="the GPU, if any")]

_CHECK_FAILED = 3  # 1 is for bad input, and 2 for bad usage

_ESCAPES = {code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\n\t"}

messages = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def printable(text: str) -> str:
    """`text` with its control characters spelled out, so that a terminal shows them and does not obey them."""
    return text.translate(_ESCAPES)


@contextlib.contextmanager
def errors_as_messages() -> Iterator[None]:
    """For faults in the user's input or machines. Any other is a bug, and keeps its traceback."""
    try:
        yield
    except BrokenPipeError:
        raise  # Typer ends quietly when the reader has gone
    except (ValueError, OSError, FloatingPointError, MemoryError, torch.distributed.DistError) as error:
        messages.quiet = False
        messages.print(printable(f"error: {'out of memory' if isinstance(error, MemoryError) else error}"), style="red")
        raise typer.Exit(1) from error


def show(result: Any, table: RenderableType, as_json: bool) -> None:
    """A terminal gets the table at its own width."""
    if (console := Console()).is_terminal and not as_json:
        console.print(table)
    else:
        print(result.to_json() if as_json else result)


def fail_check(failures: Sequence[str]) -> None:
    for failure in failures:
        messages.print(printable(f"failed: {failure}"), style="red")
    if failures:
        raise typer.Exit(_CHECK_FAILED)


def load_engine(
    name: str,
    quant: str | None,
    dtype: str | None,
    device: str | None,
    revision: str | None,
    trust_remote_code: bool,
    max_model_len: int | None,
    ranks: int = 1,
    backend: Any = "torchweld",
) -> "Engine":
    messages.print(printable(f"Loading {name}"), style="dim")
    # Imported here so that --help does not wait for transformers.
    from torchweld._checkpoint import files
    from torchweld._engine.engine import Engine
    from torchweld._engine.limits import Options
    from torchweld._engine.parallel import start
    from torchweld._engine.settings import Settings
    from torchweld._engine.text import Tokenizer

    source = files.resolve(name, revision, trust_remote_code)
    settings = Settings(source, quant, dtype, device, Options(max_model_len), backend)
    executor, tokenizer = start.executor(settings, ranks), Tokenizer(source)
    messages.print(f"Compiling for {executor.device}", style="dim")
    started = time.perf_counter()
    with messages.status("Tracing one layer"):
        engine = Engine(executor, tokenizer, settings.options)
    messages.print(f"Compiled in {time.perf_counter() - started:.1f} s", style="dim")
    return engine
