"""Answers on standard output: one as it grows, or several at the end."""

import signal
import sys
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from torchweld._tools.cli.answers import Answer
from torchweld._tools.cli.common import messages, printable

if TYPE_CHECKING:
    from torchweld._engine.requests import Request


def streaming(request: "Request", steps: Iterator[list[Answer]]) -> Iterator[list[Answer]]:
    """Passes `steps` on, and prints the text that each adds to `request`."""
    sent = 0
    for finished in steps:
        text = request.output().outputs[0].text
        _print(text[sent:])
        sent = len(text)
        yield finished
    if sent or request.error is None:
        _print("\n")


class StandardOutput:
    """Holds answers until the job ends, however it ends, and prints them in the order of their prompts."""

    def __init__(self) -> None:
        self._answers: list[Answer] = []

    def write(self, finished: Iterable[Answer]) -> None:
        self._answers += finished

    def close(self) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # these are the only copies
        for answer in sorted(self._answers):
            if answer.error is None:
                _print(answer.text)
            elif len(self._answers) > 1:
                messages.print(printable(f"failed: {answer.error}"), style="red")


def _print(text: str) -> None:
    """A file or a pipe gets the text as it is. Survives a terminal whose encoding lacks a character."""
    text, encoding = printable(text) if sys.stdout.isatty() else text, sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "replace").decode(encoding), end="", flush=True)
