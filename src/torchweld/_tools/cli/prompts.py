"""Reads prompts from a file or from standard input: one on each line, as plain text or as JSON."""

import io
import json
import sys
from pathlib import Path
from typing import Any, NamedTuple

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_FORMS = 'a string, {"prompt": a string or token ids} or {"messages": [...]}'


class Prompt(NamedTuple):
    place: str  # for error messages
    value: Any  # a string, token ids or messages
    is_chat: bool = False


def read(path: Path | None, encoding: str | None) -> list[Prompt]:
    """No `path`, or "-", is standard input. Blank lines are skipped."""
    file = None if path is None or str(path) == "-" else path
    source = "standard input" if file is None else str(file)
    text = decode(sys.stdin.buffer.read() if file is None else file.read_bytes(), encoding, source)
    lines = [line.removesuffix("\n") for line in io.StringIO(text, newline=None)]
    placed = [(f"{source}, line {number}", line) for number, line in enumerate(lines, 1) if line.strip()]
    if not placed:
        raise ValueError(f"{source} is empty; it needs a prompt on each line")
    is_json = (file is not None and file.suffix.lower() in _JSON_SUFFIXES) or _look_like_records(
        [line for _, line in placed]
    )
    return [_from_json(*each) if is_json else Prompt(*each) for each in placed]


def decode(data: bytes, encoding: str | None, source: str) -> str:
    try:
        return data.decode(encoding or json.detect_encoding(data)).removeprefix("\N{BYTE ORDER MARK}")
    except LookupError:
        raise ValueError(f"--encoding {encoding} is not known") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"{source}, line {line} is not {error.encoding}; save it as UTF-8, or name its --encoding, such as cp1252"
        ) from None


def _look_like_records(lines: list[str]) -> bool:
    """Among plain prompts, one may well be a JSON object."""
    objects = [each for each in map(_parsed, lines) if isinstance(each, dict)]
    return len(objects) == len(lines) or any("prompt" in each or "messages" in each for each in objects)


def _parsed(line: str) -> Any:
    try:
        return json.loads(line)
    except ValueError:
        return None


def _from_json(place: str, line: str) -> Prompt:
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"{place} is not JSON ({error.msg}); in JSON Lines, each line is {_FORMS}") from None
    match record:
        case {"prompt": _, "messages": _}:
            raise ValueError(f'{place} has both "prompt" and "messages"')
        case str(prompt) | {"prompt": str(prompt)}:
            return Prompt(place, prompt)
        case {"prompt": list(tokens)} if all(type(token) is int for token in tokens):
            return Prompt(place, tokens)
        case {"messages": list(messages)}:
            return Prompt(place, messages, is_chat=True)
    raise ValueError(f"{place} must be {_FORMS}")
