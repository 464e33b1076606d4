"""The files of a model, in a folder or at one commit on the Hub."""

import contextlib
import json
import logging
import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from http import HTTPStatus
from pathlib import Path
from typing import Any

from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError, RemoteEntryNotFoundError
from transformers import AutoTokenizer

from torchweld._checkpoint import limits

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
_WEIGHTS = ("model.safetensors.index.json", "model.safetensors")
_TOKENIZER = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json", "tokenizer_config.json")

_log = logging.getLogger("torchweld")


@dataclass(frozen=True)
class Source:
    """Where a model's files come from. All that is read through one `Source` belongs to one commit."""

    name: str  # as the user gave it
    config_file: Path
    trust_remote_code: bool = False
    commit: str | None = None  # None for a folder
    is_offline: bool = False  # the Hub did not answer, so only the cache is read

    @property
    def hub_arguments(self) -> dict[str, Any]:
        """The keywords that hold transformers to this commit."""
        return {"revision": self.commit, "local_files_only": self.is_offline}

    def find(self, file: str) -> str | None:
        """The path of `file`, after a download if need be. A config file of another name has none beside it."""
        if file == CONFIG:
            return str(self.config_file)
        if self.commit is None:
            path = self.config_file.parent / file
            # A broken link counts, so that it fails when it is read.
            return str(path) if self.config_file.name == CONFIG and os.path.lexists(path) else None
        cached = try_to_load_from_cache(self.name, file, revision=self.commit)
        if cached is not None or self.is_offline:  # the cache also remembers which files a commit lacks
            return cached if isinstance(cached, str) else None
        try:
            return hf_hub_download(self.name, file, revision=self.commit)
        except (RemoteEntryNotFoundError, LocalEntryNotFoundError) as error:
            if _means_absent(error):
                return None
            raise OSError(f"{file} of {self.name} cannot be fetched: {error.__cause__ or error}") from error

    def read_json(self, file: str) -> dict[str, Any] | None:
        """The JSON object in `file`, or None if there is no such file."""
        if (path := self.find(file)) is None:
            return None
        what = f"{file} of {self.name}"
        limits.check_json_size(what, os.path.getsize(path))
        try:
            fields = json.loads(Path(path).read_bytes())
        except ValueError as error:
            raise ValueError(f"{what} is not valid JSON: {error}") from error
        except RecursionError:
            raise limits.too_deep(what) from None
        limits.check_json_depth(what, fields)
        if not isinstance(fields, dict):
            raise ValueError(f"{what} must hold a JSON object")
        return fields

    def from_pretrained(self, kind: Any, **arguments: Any) -> Any:
        """Calls `from_pretrained` of a transformers class on these files."""
        with self._in_plain_utf8() as name:
            return kind.from_pretrained(
                name, trust_remote_code=self.trust_remote_code, **self.hub_arguments, **arguments
            )

    @contextlib.contextmanager
    def _in_plain_utf8(self) -> Iterator[str]:
        """transformers stops at a byte-order mark, so it then gets a folder of links and of copies without one."""
        folder, is_file = self.config_file.absolute().parent, os.path.isfile(self.name)
        paths = [folder / self.config_file.name] if is_file else list(folder.iterdir())
        encodings = {path: _encoding(path) for path in paths if path.suffix == ".json" and path.is_file()}
        if set(encodings.values()) <= {"utf-8"}:
            yield self.name
            return
        with tempfile.TemporaryDirectory() as temporary:
            (view := Path(temporary, folder.resolve().name)).mkdir()
            for path in paths:
                if encodings.get(path, "utf-8") == "utf-8":
                    (view / path.name).symlink_to(path)
                else:
                    (view / path.name).write_text(path.read_text(encodings[path]), "utf-8")
            yield str(view / self.config_file.name if is_file else view)


@dataclass(frozen=True)
class AdapterSource(Source):
    """An adapter's name and commit. Its files are those of its base model, but for a tokenizer of its own."""

    own: Source = field(kw_only=True)
    base: Source = field(kw_only=True)

    def find(self, file: str) -> str | None:
        return (self._tokenizer() if file in (*_TOKENIZER, "chat_template.json") else self.base).find(file)

    def from_pretrained(self, kind: Any, **arguments: Any) -> Any:
        return (self._tokenizer() if kind is AutoTokenizer else self.base).from_pretrained(kind, **arguments)

    def _tokenizer(self) -> Source:
        return self.own if any(self.own.find(file) for file in _TOKENIZER) else self.base


def resolve(
    folder_or_hub_id: str | os.PathLike[str],
    revision: str | None = None,
    trust_remote_code: bool = False,
    *,
    may_be_config: bool = False,
) -> Source:
    """Finds a model's folder, or the commit that `revision` names on the Hub. `may_be_config` admits a JSON file.

    For an adapter, it finds the base model too.
    """
    source = _locate(os.fspath(folder_or_hub_id), revision, trust_remote_code, may_be_config)
    if not _is_adapter(source):
        return source
    fields = source.read_json(ADAPTER_CONFIG) or {}
    name, revision = fields.get("base_model_name_or_path"), fields.get("revision")
    if not (name and isinstance(name, str) and isinstance(revision, str | None)):
        raise ValueError(f"{ADAPTER_CONFIG} of {source.name} needs a base_model_name_or_path, and a revision or null")
    if may_be_config:  # such a caller reads no weights, and would leave the adapter out
        raise ValueError(f"{source.name} is an adapter, which this command does not take; give its base model, {name}")
    try:
        base = _locate(name, None if _is_path(name) else revision, trust_remote_code, False)
    except OSError as error:
        raise type(error)(f"the base model of the adapter {source.name} cannot be found: {error}") from error
    if _is_adapter(base):
        raise ValueError(f"the base model of the adapter {source.name} is {name}, which is an adapter too")
    return AdapterSource(**vars(source), own=source, base=base)


def _is_adapter(source: Source) -> bool:
    return bool(source.find(ADAPTER_CONFIG)) and not any(source.find(file) for file in _WEIGHTS)


def _locate(name: str, revision: str | None, trust_remote_code: bool, may_be_config: bool) -> Source:
    if not _is_path(name):
        if not isinstance(try_to_load_from_cache(name, ADAPTER_CONFIG, revision=revision), str):
            try:
                return _on_hub(name, revision, trust_remote_code)
            except OSError as error:
                if not _means_absent(error.__cause__):
                    raise
        return _on_hub(name, revision, trust_remote_code, ADAPTER_CONFIG)
    if may_be_config and os.path.isfile(name):
        config_file = Path(name)
    elif not os.path.isdir(name):
        raise FileNotFoundError(f"{name} is not a folder; give a model's folder or its name on the Hub")
    elif not (config_file := Path(name, CONFIG)).is_file() and not Path(name, ADAPTER_CONFIG).is_file():
        raise FileNotFoundError(f"{name} has no config.json, so it is not a model folder")
    if revision is not None:
        raise ValueError(f"revision={revision!r} is for a model on the Hub, but {name} is on this machine")
    return Source(name, config_file, trust_remote_code)


def resolve_tokenizer(
    folder_or_hub_id: str | os.PathLike[str], trust_remote_code: bool, revision: str | None = None
) -> Source:
    """As `resolve`, for a place that may hold a tokenizer and no model."""
    if os.path.isdir(name := os.fspath(folder_or_hub_id)):
        return Source(name, Path(name, CONFIG), trust_remote_code)
    if _is_path(name):
        raise FileNotFoundError(f"{name} is not a folder; give a tokenizer's folder or its name on the Hub")
    return _on_hub(name, revision, trust_remote_code, "tokenizer_config.json")


def _is_path(name: str) -> bool:
    """So that a mistyped one is not looked up on the Hub."""
    return os.path.exists(name) or os.path.isabs(name) or name.startswith(".")


def _on_hub(name: str, revision: str | None, trust_remote_code: bool, file: str = CONFIG) -> Source:
    is_cached = isinstance(try_to_load_from_cache(name, file, revision=revision), str)
    is_offline = is_cached and not _hub_answers(name, revision, file)
    try:
        folder = Path(hf_hub_download(name, file, revision=revision, local_files_only=is_offline)).parent
    except (OSError, ValueError) as error:
        wanted = f"{CONFIG} or {file}" if file == ADAPTER_CONFIG else file
        raise OSError(f"{name} is not a folder, and the Hub gives no {wanted} for it: {error}") from error
    return Source(name, folder / CONFIG, trust_remote_code, folder.name, is_offline)


def _means_absent(error: BaseException | None) -> bool:
    """A mirror's 404 may lack the Hub's error code."""
    cause = error.__cause__ if isinstance(error, LocalEntryNotFoundError) else None
    is_404 = isinstance(cause, HfHubHTTPError) and cause.response.status_code == HTTPStatus.NOT_FOUND
    return is_404 or isinstance(error, RemoteEntryNotFoundError)


def _hub_answers(name: str, revision: str | None, file: str) -> bool:
    """Asks once, with no retry, since the cache can stand in."""
    try:
        get_hf_file_metadata(hf_hub_url(name, file, revision=revision))
    except Exception as error:  # those of the HTTP library share no base with the Hub's own
        _log.info("reading %s from the cache, since the Hub does not answer: %s", name, error)
        return False
    return True


def _encoding(path: Path) -> str:
    with path.open("rb") as file:
        return json.detect_encoding(file.read(4))
