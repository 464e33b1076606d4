"""Reads prompts from a file or from standard input: plain lines, JSON Lines, a JSON array or CSV."""

import contextlib
import csv
import itertools
import json
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

MAX_FILE_BYTES = 1 << 30
MAX_LINES = 5_000_000
MAX_JSON_DEPTH = 100

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_CSV_SUFFIXES = (".csv", ".tsv")
_DELIMITERS = ",;\t|"
_HEADER_LINES = 10  # a title may come before the header
_KEYS = ("prompt", "prompt_token_ids", "messages")
_FORMS = 'a string, {"prompt": a string or token ids} or {"messages": [...]}'
_TOO_DEEP = f"nests more than {MAX_JSON_DEPTH} levels deep"
# These match broken JSON too, such as with a code fence or a comment, which must not run as plain prompts.
_DOCUMENT_START = re.compile(r"""\s*((```|//).*\n\s*)?(\[\s*["'{\[]|[\[{][ \t]*\n|\[\s*\]\s*\Z)""")
_RECORD_START = re.compile(r"""[\s\[]*\{(.*[\s,])?["'](prompt|prompt_token_ids|messages)["']\s*:""")


class Prompt(NamedTuple):
    place: str  # for error messages
    value: Any  # a string, token ids or messages
    is_chat: bool = False
    fields: Mapping[str, Any] = MappingProxyType({})  # the record's other keys, or the row's other columns


class BadRecord(NamedTuple):
    """A line, item or row that holds no prompt. Those around it can still be read."""

    place: str
    problem: str  # goes on from `place`
    fields: Mapping[str, Any] = MappingProxyType({})


Record = Prompt | BadRecord


def read(path: Path | None, encoding: str | None) -> list[Prompt]:
    """All of `records`, or an error for the first bad one."""
    prompts = []
    for record in records(path, encoding):
        if isinstance(record, BadRecord):
            raise ValueError(f"{record.place} {record.problem}")
        prompts.append(record)
    return prompts


def records(path: Path | None, encoding: str | None) -> Iterator[Record]:
    """No `path`, or "-", is standard input. Raises only for a fault of the whole file."""
    file = None if path is None or str(path) == "-" else path
    text = read_text(file, encoding).replace("\r\n", "\n").replace("\r", "\n")
    source = _name(file)
    if text.count("\n") > MAX_LINES:
        raise ValueError(f"{source} has more than {MAX_LINES:,} lines; split it")
    found = _parse(text, source, "" if file is None else file.suffix.lower()) if text.strip() else iter(())
    if (first := next(found, None)) is None:
        raise ValueError(f"{source} is empty; it needs at least one prompt")
    return itertools.chain([first], found)


def read_text(file: Path | None, encoding: str | None) -> str:
    """The text of `file`, or of standard input."""
    data = bytearray()
    with contextlib.nullcontext(sys.stdin.buffer) if file is None else file.open("rb") as stream:
        size = 0 if file is None else file.stat().st_size  # a pipe has none
        while max(size, len(data)) <= MAX_FILE_BYTES and (chunk := stream.read(1 << 20)):
            data += chunk
    if max(size, len(data)) > MAX_FILE_BYTES:
        raise ValueError(f"{_name(file)} is larger than {MAX_FILE_BYTES >> 30} GiB; split it")
    try:
        return data.decode(encoding or json.detect_encoding(data)).removeprefix("\N{BYTE ORDER MARK}")
    except LookupError:
        raise ValueError(f"--encoding {encoding} is not known") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"{_name(file)}, line {line} is not {error.encoding}; "
            "save it as UTF-8, or name its --encoding, such as cp1252"
        ) from None


def _name(file: Path | None) -> str:
    return "standard input" if file is None else str(file)


def _parse(text: str, source: str, suffix: str) -> Iterator[Record]:
    lines = text.split("\n")
    filled = [(number, line) for number, line in enumerate(lines, 1) if line.strip()]
    if suffix not in _CSV_SUFFIXES:
        is_whole_line = len(filled) > 1 and _parsed(filled[0][1]) is not None
        if _DOCUMENT_START.match(text) and not is_whole_line:
            return _from_document(text, source)
        if suffix in _JSON_SUFFIXES or _look_like_records([line for _, line in filled]):
            return (_from_line(f"{source}, line {number}", line) for number, line in filled)
    if header := _find_header(filled[:_HEADER_LINES], source, is_named_csv=suffix in _CSV_SUFFIXES):
        return _from_csv(lines, source, *header)
    return (Prompt(f"{source}, line {number}", line) for number, line in filled)


def _look_like_records(lines: list[str]) -> bool:
    """Among plain prompts, one may well be a JSON object."""
    return any(map(_RECORD_START.match, lines)) or all(isinstance(_parsed(line), dict | list) for line in lines)


def _parsed(line: str) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None


def _from_document(text: str, source: str) -> Iterator[Record]:
    try:
        document = json.loads(text)
    except RecursionError:
        raise ValueError(f"{source} {_TOO_DEEP}") from None
    except ValueError as error:
        raise ValueError(f"{source} is not JSON: {error}") from None
    if not isinstance(document, list):
        return iter([_from_json(source, document)])
    if len(document) > MAX_LINES:
        raise ValueError(f"{source} has more than {MAX_LINES:,} items; split it")
    return (_from_json(f"{source}, item {number}", item) for number, item in enumerate(document, 1))


def _from_line(place: str, line: str) -> Record:
    try:
        return _from_json(place, json.loads(line))
    except RecursionError:
        return BadRecord(place, _TOO_DEEP)
    except ValueError as error:
        cause = f"{error.msg}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        return BadRecord(place, f"is not JSON ({cause}); in JSON Lines, each line is {_FORMS}")


def _from_json(place: str, record: Any) -> Record:
    if _is_too_deep(record):
        return BadRecord(place, _TOO_DEEP)
    record = record if isinstance(record, dict) else {"prompt": record} if isinstance(record, str) else {}
    fields = {key: value for key, value in record.items() if key not in _KEYS}
    # A table's export writes null for the keys that a record lacks.
    match [(key, record[key]) for key in _KEYS if record.get(key) is not None]:
        case [(first, _), (second, _), *_]:
            return BadRecord(place, f'has both "{first}" and "{second}"', fields)
        case [("messages", list(messages))]:
            return Prompt(place, messages, True, fields)
        case [("prompt", str(prompt))]:
            return Prompt(place, prompt, False, fields)
        case [(_, list(tokens))] if all(type(token) is int for token in tokens):
            return Prompt(place, tokens, False, fields)
    return BadRecord(place, f"must be {_FORMS}", fields)


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_JSON_DEPTH + 1):
        if not (containers := [each for each in level if isinstance(each, dict | list)]):
            return False
        level = [item for each in containers for item in (each.values() if isinstance(each, dict) else each)]
    return True


def _find_header(lines: list[tuple[int, str]], source: str, is_named_csv: bool) -> tuple[int, str] | None:
    """The number of the line that names a `prompt` column, and its delimiter."""
    csv.field_size_limit(MAX_FILE_BYTES)
    for (index, (number, line)), delimiter in itertools.product(enumerate(lines), _DELIMITERS):
        if "prompt" not in (names := _names(line, delimiter)):
            continue
        if index == 0 or (is_named_csv and len(names) > 1):
            return number, delimiter
        if any(len(_names(row, delimiter)) == len(names) > 1 for _, row in lines[index + 1 : index + 2]):
            raise ValueError(
                f"{source}, line {number} may be a prompt or the header of a table; "
                "delete the lines above a header, or give such prompts as JSON Lines"
            )
    if is_named_csv:
        raise ValueError(f'{source} has no "prompt" column; name one in its first line, or end its name in .txt')
    return None


def _names(line: str, delimiter: str) -> list[str]:
    return [cell.strip().lower() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]


def _from_csv(lines: list[str], source: str, header: int, delimiter: str) -> Iterator[Record]:
    names = _names(lines[header - 1], delimiter)
    if names.count("prompt") > 1:
        raise ValueError(f'{source}, line {header} has more than one "prompt" column')
    is_spaced = f"{delimiter} " in lines[header - 1]
    rows = csv.reader(
        (line + "\n" for line in lines[header:]), delimiter=delimiter, skipinitialspace=is_spaced, strict=True
    )
    while True:
        place = f"{source}, line {header + rows.line_num + 1}"
        try:
            cells = next(rows)
        except StopIteration:
            return
        except csv.Error as error:  # where the next row starts is not known
            raise ValueError(f"{place} is not CSV: {error}") from None
        if not "".join(cells).strip():
            continue
        fields = dict(zip(names, cells, strict=False))
        prompt = fields.pop("prompt", "")
        if len(cells) < len(names) or any(cells[len(names) :]):
            counts = f"has a cell count of {len(cells)}, but the header in line {header} has {len(names)}"
            yield BadRecord(place, f"{counts}; put a cell that holds {delimiter!r} in double quotes", fields)
        else:
            yield Prompt(place, prompt, False, fields) if prompt.strip() else BadRecord(place, "has no prompt", fields)
