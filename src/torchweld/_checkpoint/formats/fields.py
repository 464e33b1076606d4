"""Reads a quantization config, with errors that name the field."""

import json
import re
from typing import Any, NoReturn

from torchweld._ir.specs import GROUP_SIZES


class Fields:
    """A JSON object. A field that is null counts as absent."""

    def __init__(self, values: object, path: str) -> None:
        if not isinstance(values, dict):
            raise ValueError(f"{path} must be a JSON object, but is {_show(values)}")
        self._values, self._path = values, path

    def get(self, key: str, default: Any = None) -> Any:
        return default if self._values.get(key) is None else self._values[key]

    def is_null(self, key: str) -> bool:
        return self._values.get(key, ...) is None

    def section(self, key: str, if_absent: str = "this field is required") -> "Fields":
        if self.get(key) is None:
            self.refuse(key, if_absent)
        return Fields(self.get(key), f"{self._path}.{key}")

    def sections(self, key: str) -> dict[str, "Fields"]:
        parent = Fields(self.get(key, {}), f"{self._path}.{key}")
        return {name: parent.section(name) for name in parent._values}

    def one_of(self, key: str, *allowed: Any, default: Any = None) -> Any:
        if (value := self.get(key, default)) not in allowed:
            self.refuse(key, f"torchweld runs only {' or '.join(map(_show, allowed))}")
        return value

    def empty(self, key: str, what: str) -> None:
        if self.get(key):
            self.refuse(key, f"torchweld does not run {what}")

    def items(self, key: str, kind: type) -> list[Any]:
        values = self.get(key, [])
        if not (isinstance(values, list) and all(isinstance(value, kind) for value in values)):
            self.refuse(key, f"it must be a list of {kind.__name__} values")
        return values

    def block(self, key: str) -> tuple[int, int]:
        match self.get(key):
            case [int(rows), int(columns)] if rows > 0 and columns in GROUP_SIZES:
                return rows, columns
        self.refuse(key, f"torchweld runs only blocks of [rows, columns] with columns one of {GROUP_SIZES}")

    def group_size(self, key: str) -> int:
        """0 for a whole row, which tools write as -1."""
        if type(size := self.get(key)) is not int or not (size > 0 or size == -1):
            self.refuse(key, "it must be a positive whole number, or -1")
        return max(size, 0)

    def pattern(self, key: str, text: str) -> re.Pattern[str]:
        """`text` is a part of the field `key`."""
        try:
            return re.compile(text)
        except re.error as error:
            self.refuse(key, f"one is no regular expression: {error}")

    def refuse(self, key: str, reason: str) -> NoReturn:
        raise ValueError(f"{self._path}.{key} is {_show(self.get(key))}, but {reason}")


def _show(value: object) -> str:
    text = json.dumps(value)
    return text if len(text) <= 80 else f"{text[:77]}..."
