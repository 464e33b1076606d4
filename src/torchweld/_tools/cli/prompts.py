"""Reads prompts from a file or from standard input: plain lines, JSON Lines, a JSON array or CSV."""

import codecs
import contextlib
import csv
import itertools
import json
import re
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from torchweld._tools.cli import openai_batch
from torchweld._tools.cli.common import messages, printable

MAX_FILE_BYTES = 1 << 30
MAX_LINES = 5_000_000
MAX_JSON_DEPTH = 100

_CHUNK_BYTES = 1 << 20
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
_WORDS = re.compile(r'[\s:,.?!-]*\w[^"]*\Z')  # with a quote, they may be the rest of a JSON string


@dataclass(frozen=True)
class Prompt:
    place: str  # for error messages
    value: Any  # a string, token ids or messages
    is_chat: bool = False
    fields: Mapping[str, Any] = field(default_factory=dict)  # the record's other keys, or the row's other columns
    sampling: Mapping[str, Any] = field(default_factory=dict)  # keywords of `SamplingParams`
    template: Mapping[str, Any] = field(default_factory=dict)  # keywords of `Tokenizer.render`
    url: str | None = None  # the endpoint, if the record is in OpenAI's batch format


@dataclass(frozen=True)
class BadRecord:
    """A line, item or row that holds no prompt. Those around it can still be read."""

    place: str
    problem: str  # goes on from `place`
    fields: Mapping[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"{self.place} {self.problem}"


Record = Prompt | BadRecord


def checked(found: Iterable[Record]) -> Iterator[Prompt]:
    """The prompts of `found`, up to an error for the first bad record."""
    for record in found:
        if isinstance(record, BadRecord):
            raise ValueError(str(record))
        yield record


def records(path: Path | None, encoding: str | None) -> Iterator[Record]:
    """No `path`, or "-", is standard input. Raises only for a fault of the whole file."""
    file = None if path is None or str(path) == "-" else path
    source = _name(file)
    # Telling the format takes several passes, and a pipe allows one.
    with tempfile.SpooledTemporaryFile(_CHUNK_BYTES, "w+", encoding="utf-8", errors="surrogatepass") as text:
        for chunk in _decoded(file, encoding):
            text.write(chunk)
        if next(itertools.islice(_lines(text), MAX_LINES, None), None) is not None:
            raise ValueError(f"{source} has more than {MAX_LINES:,} lines; split it")
        found = _parse(text, source, "" if file is None else file.suffix.lower())
        if (first := next(found, None)) is None:
            raise ValueError(f"{source} is empty; it needs at least one prompt")
        yield first
        yield from found


def read_text(file: Path | None, encoding: str | None) -> str:
    """The text of `file`, or of standard input."""
    return "".join(_decoded(file, encoding))


def _decoded(file: Path | None, encoding: str | None) -> Iterator[str]:
    with contextlib.nullcontext(sys.stdin.buffer) if file is None else file.open("rb") as stream:
        size = 0 if file is None else file.stat().st_size  # a pipe has none
        data, seen, line = stream.read(_CHUNK_BYTES), 0, 1
        decoder = _decoder(encoding, data)
        while max(size, seen + len(data)) <= MAX_FILE_BYTES:
            try:
                text = decoder.decode(data, final=not data)
            except UnicodeDecodeError as error:
                line += error.object.count(b"\n", 0, error.start)
                raise ValueError(
                    f"{_name(file)}, line {line} is not {error.encoding}; "
                    "save it as UTF-8, or name its --encoding, such as cp1252"
                ) from None
            yield text if seen else text.removeprefix("\N{BYTE ORDER MARK}")
            if not data:
                return
            data, seen, line = stream.read(_CHUNK_BYTES), seen + len(data), line + text.count("\n")
    raise ValueError(f"{_name(file)} is larger than {MAX_FILE_BYTES >> 30} GiB; split it")


def _decoder(encoding: str | None, start: bytes) -> codecs.IncrementalDecoder:
    detected = json.detect_encoding(start)
    try:
        name = codecs.lookup(encoding or detected).name
        "a".encode(name)  # refuses a codec that is not for text, such as hex
    except LookupError:
        raise ValueError(f"--encoding {encoding} is not known") from None
    lacks_mark = name in ("utf-16", "utf-32") and name != detected  # their incremental decoders insist on one
    return codecs.getincrementaldecoder(f"{name}-le" if lacks_mark else name)()


def _name(file: Path | None) -> str:
    return "standard input" if file is None else str(file)


def _lines(text: IO[str]) -> Iterator[str]:
    text.seek(0)
    return iter(text)


def _filled(text: IO[str]) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, with their numbers."""
    return ((number, line.removesuffix("\n")) for number, line in enumerate(_lines(text), 1) if line.strip())


def _parse(text: IO[str], source: str, suffix: str) -> Iterator[Record]:
    if not (head := list(itertools.islice(_filled(text), _HEADER_LINES))):
        return iter(())
    if suffix not in _CSV_SUFFIXES:
        is_whole_line = (len(head) > 1 and _parsed(head[0][1]) is not None) or _is_prose(head[0][1])
        if _DOCUMENT_START.match("".join(f"{line}\n" for _, line in head)) and not is_whole_line:
            text.seek(0)
            return _from_document(text.read(), source)
        if suffix in _JSON_SUFFIXES or _has_records(text):
            return (_from_line(f"{source}, line {number}", line) for number, line in _filled(text))
    if header := _find_header(head, source, is_named_csv=suffix in _CSV_SUFFIXES):
        return _from_csv(_lines(text), source, *header)
    return (Prompt(f"{source}, line {number}", line) for number, line in _filled(text))


def _is_prose(line: str) -> bool:
    """Whether words follow the last of its brackets, all closed, as in "[[Paris]] is where?"."""
    return 0 < line.count("[") == line.count("]") and bool(_WORDS.match(line.rpartition("]")[2]))


def _has_records(text: IO[str]) -> bool:
    """Among plain prompts, one may well be a JSON object."""
    has_key = any(map(_RECORD_START.match, _lines(text)))
    return has_key or all(isinstance(_parsed(line), dict | list) for _, line in _filled(text))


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
    try:
        if "body" in record and ("url" in record or "custom_id" in record) and not _prompts_in(record):
            url, prompt, sampling, template = openai_batch.parse(fields)
            fields.pop("body")
        else:
            url, prompt, sampling, template = None, record, record.get("sampling_params"), {}
        return Prompt(place, *_prompt(prompt), fields, _sampling(sampling), _template(template), url)
    except ValueError as error:
        return BadRecord(place, str(error), fields)


def _prompts_in(record: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """A table's export writes null for the keys that a record lacks. Token ids beside a text are only a note of it."""
    found = [(key, record[key]) for key in _KEYS if record.get(key) is not None]
    return [each for each in found if each[0] != "prompt_token_ids"] or found


def _prompt(record: Mapping[str, Any]) -> tuple[Any, bool]:
    """The record's prompt, and whether it is a chat."""
    match _prompts_in(record):
        case [(first, _), (second, _), *_]:
            raise ValueError(f'has both "{first}" and "{second}"')
        case [("messages", list(chat))]:
            return chat, True
        case [("prompt", str(prompt))]:
            return prompt, False
        case [(_, list(tokens))] if all(type(token) is int for token in tokens):
            return tokens, False
    raise ValueError(f"must be {_FORMS}")


def _sampling(fields: Any) -> dict[str, Any]:
    if not isinstance(fields, dict | None):
        raise ValueError('has "sampling_params" that are not an object')
    return {key: value for key, value in (fields or {}).items() if value is not None}


def _template(options: Mapping[str, Any]) -> dict[str, Any]:
    if tools := options.get("tools") or None:
        tools = _parsed(tools) if isinstance(tools, str) else tools  # data sets often store them as JSON text
        if not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)) or _is_too_deep(tools):
            raise ValueError('has "tools" that are not a list of objects')
    return {key: value for key, value in {**options, "tools": tools}.items() if value is not None}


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
        warning = f'warning: {source} has no "prompt" column, so each whole line is a prompt, the first too'
        messages.print(printable(warning), style="yellow")
    return None


def _names(line: str, delimiter: str) -> list[str]:
    return [cell.strip().lower() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]


def _from_csv(lines: Iterator[str], source: str, header: int, delimiter: str) -> Iterator[Record]:
    header_line = next(itertools.islice(lines, header - 1, None))
    names = _names(header_line, delimiter)
    if names.count("prompt") > 1:
        raise ValueError(f'{source}, line {header} has more than one "prompt" column')
    rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=f"{delimiter} " in header_line, strict=True)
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
