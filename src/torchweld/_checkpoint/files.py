"""The files of a model, in a folder or on the Hub."""

import json
import os
from pathlib import Path
from typing import Any

from torchweld._compat import hf


def check_folder(name: str) -> None:
    """Keeps a mistyped path from being looked up on the Hub."""
    if os.path.isdir(name):
        if not os.path.isfile(os.path.join(name, "config.json")):
            raise FileNotFoundError(f"{name} has no config.json, so it is not a model folder")
    elif os.path.isabs(name) or name.startswith(".") or os.path.exists(name):
        raise FileNotFoundError(f"{name} is not a folder; give a model's folder or its name on the Hub")


def find(name: str, file: str) -> str | None:
    """The path of `file`, after a download if need be. A config file of another name has none beside it."""
    if os.path.isfile(name):
        folder, own = os.path.split(os.path.abspath(name))
        return find(folder, file) if own == "config.json" else None
    return hf.find_file(name, file)


def read_json(name: str, file: str) -> dict[str, Any] | None:
    if (path := find(name, file)) is None:
        return None
    try:
        fields = json.loads(Path(path).read_bytes())
    except ValueError as error:
        raise ValueError(f"{file} of {name} is not valid JSON: {error}") from error
    if not isinstance(fields, dict):
        raise ValueError(f"{file} of {name} must hold a JSON object")
    return fields
