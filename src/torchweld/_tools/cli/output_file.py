"""The file of `generate --output`: JSON Lines, appended as answers finish, and its own record for a resumed run.

A line's id holds the index of its record, a hash of the settings and a hash of the record, so no other file is needed.
"""

import array
import contextlib
import fcntl
import hashlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from torchweld._tools.cli.answers import Answer, Task
from torchweld._tools.cli.common import messages, printable
from torchweld._tools.cli.prompts import Prompt, Record

if TYPE_CHECKING:
    from torchweld._checkpoint.files import Source

_ID = re.compile(r"torchweld-(\d{1,7})-([0-9a-f]{8})-([0-9a-f]{16})")
_LINE_START = b'{"id": "torchweld-'
_MODEL_FILES = (
    "*.safetensors",
    "config.json",
    "generation_config.json",
    "tokenizer*",
    "chat_template.*",
    "adapter_config.json",
)
_SAMPLES, _SAMPLE_BYTES = 64, 1 << 14
_ADVICE = "the file is unchanged, so undo that or choose another --output"


class OutputFile:
    """Changes nothing in the file until `start`."""

    def __init__(self, path: Path, settings: Any) -> None:
        """`settings` is all that decides an answer besides its record, as JSON values."""
        if str(path) == "-" or (path.exists() and not path.is_file()):
            raise ValueError(f"--output {path} is not a regular file; for standard output, use --json")
        self._path, self._settings = path, f"{_hash(settings):016x}"[:8]
        self._hashes = array.array("Q")  # of the answered records, by index; 0 for the others
        self._whole_bytes = self._failures = self.answered = 0
        with contextlib.ExitStack() as files:
            self._file: IO[bytes] = self._locked(files.enter_context(path.open("a+b")))
            self._scan()
            self._files = files.pop_all()

    def pending(self, records: Iterable[Record]) -> Iterator[Task]:
        """The records with no answer yet. Raises if one that has an answer has changed."""
        count = 0
        for index, record in enumerate(records):
            count, own = index + 1, _hash(_asked(record))
            if index >= len(self._hashes) or not self._hashes[index]:
                yield Task(index, record, f"torchweld-{index}-{self._settings}-{own:016x}")
            elif self._hashes[index] != own:
                raise ValueError(
                    f"{record.place or 'the prompt'} has changed since {self._path} answered it; {_ADVICE}"
                )
        if count < len(self._hashes):
            raise ValueError(f"the input has lost records that {self._path} answers, and now has {count}; {_ADVICE}")

    def start(self) -> None:
        """Drops a torn last line, and the errors, whose records are about to run again."""
        if self._file.seek(0, os.SEEK_END) > self._whole_bytes:
            self._file.truncate(self._whole_bytes)
        if not self._failures:
            return
        target = self._path.resolve()
        descriptor, name = tempfile.mkstemp(prefix=f".{target.name}.", dir=target.parent)
        try:
            copy = self._locked(self._files.enter_context(os.fdopen(descriptor, "ab")))
            self._file.seek(0)
            copy.writelines(line for line in self._file if line.strip() and not json.loads(line).get("error"))
            copy.flush()
            os.fsync(descriptor)
            shutil.copymode(target, name)
            os.replace(name, target)
        finally:
            Path(name).unlink(missing_ok=True)
        self._file = copy

    def write(self, answers: Iterable[Answer]) -> None:
        with self._naming_errors():
            self._file.write("".join(answer.text for answer in answers).encode())
            self._file.flush()

    def close(self) -> None:
        with self._naming_errors(), self._files:
            os.fsync(self._file.fileno())

    @contextlib.contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OSError(f"{self._path} cannot be written ({error.strerror}); the same command resumes it") from error

    def _locked(self, file: IO[bytes]) -> IO[bytes]:
        """The system frees the lock however the process ends."""
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(f"another run is writing {self._path}; wait for it, or choose another --output") from None
        except OSError as error:  # some cluster file systems have no locks
            messages.print(
                printable(f"warning: {self._path} has no lock ({error.strerror}); start no second run on it")
            )
        return file

    def _scan(self) -> None:
        self._file.seek(0)
        for number, line in enumerate(self._file, 1):
            # A crash of the machine can leave zeros in place of the last bytes.
            if not line.endswith(b"\n") and _is_torn(line.rstrip(b"\0") if number > 1 else line):
                return
            self._whole_bytes += len(line)
            if not (line.isspace() and line.endswith(b"\n")):
                self._note(number, line)

    def _note(self, number: int, line: bytes) -> None:
        try:
            fields = json.loads(line)
            match = _ID.fullmatch(fields["id"])
        except (ValueError, TypeError, KeyError, RecursionError):
            match = None
        if match is None or not line.endswith(b"\n"):
            raise ValueError(
                f"{self._path}, line {number} is not as `generate --output` writes it; "
                "the file is unchanged, so choose another --output, or delete that line if it is damaged"
            )
        if fields.get("error"):
            self._failures += 1
            return
        if match[2] != self._settings:
            raise ValueError(
                f"the model, --quant, --dtype, --max-model-len, --raw or a sampling flag has changed since "
                f"{self._path} was written; {_ADVICE}"
            )
        index = int(match[1])
        self._hashes.frombytes(bytes(self._hashes.itemsize * max(index + 1 - len(self._hashes), 0)))
        if self._hashes[index]:
            raise ValueError(f"{self._path}, line {number} is a second answer for index {index}; delete one of them")
        self._hashes[index] = int(match[3], 16)
        self.answered += 1


def model_identity(source: "Source") -> str:
    """A Hub commit, or a hash of samples of a folder's files: a copy is the same model, and a retrained one is not."""
    from torchweld._checkpoint.files import AdapterSource

    if isinstance(source, AdapterSource):
        return f"{model_identity(source.base)}+{model_identity(source.own)}"
    folder = source.config_file.parent
    if source.commit is not None or (folder.parent.name == "snapshots" and re.fullmatch("[0-9a-f]{40}", folder.name)):
        return folder.name  # so that the Hub's cache can finish a job after the model has had a new commit
    digest = hashlib.sha256()
    for path in sorted(path for name in _MODEL_FILES for path in folder.glob(name) if path.is_file()):
        size = path.stat().st_size
        digest.update(os.fsencode(f"{path.name} {size}"))
        with path.open("rb") as file:
            for offset in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
                digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, offset))
    return digest.hexdigest()


def _is_torn(line: bytes) -> bool:
    return line.startswith(_LINE_START) or _LINE_START.startswith(line)


def _asked(record: Record) -> Any:
    """What an answer depends on or repeats. The file's name and the line's number may change."""
    if not isinstance(record, Prompt):
        return None
    return record.value, record.is_chat, record.sampling, record.template, record.url, record.fields.get("custom_id")


def _hash(value: Any) -> int:
    """64 bits, and never 0."""
    return int.from_bytes(hashlib.sha256(json.dumps(value, sort_keys=True).encode()).digest()[:8]) or 1
