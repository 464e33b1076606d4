"""Limits on a model's files. Past them, a typing error would end in a hang or in the allocator."""

import re
from collections.abc import Iterator
from typing import Any

_JSON_BYTES = 64 << 20
_JSON_DEPTH = 64
# By how a field's name ends, since each architecture spells them its own way.
_SIZES = {
    r"layers?|depth": 1 << 10,
    r"heads?|experts": 1 << 16,
    r"hidden_size|intermediate_size|dim|d_model|d_ff|n_embd|n_inner|num_labels": 1 << 20,
    r"vocab_size": 1 << 24,
}


def check_json_size(what: str, size: int) -> None:
    if size > _JSON_BYTES:
        raise ValueError(f"{what} has {size} bytes, but the limit is {_JSON_BYTES >> 20} MiB")


def too_deep(what: str) -> ValueError:
    return ValueError(f"{what} nests lists and objects deeper than the limit of {_JSON_DEPTH}")


def check_json_depth(what: str, value: Any) -> None:
    level = [value]
    for _ in range(_JSON_DEPTH):
        containers = (
            each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list)
        )
        level = [item for container in containers for item in container if isinstance(item, dict | list)]
    if level:
        raise too_deep(what)


def check_config(what: str, fields: dict[str, Any]) -> None:
    """Refuses sizes that no model has. A config class may loop over them, so call this before one is built."""
    for path, value in _numbers(fields):
        for ending, limit in _SIZES.items():
            if value > limit and re.search(rf"(^|[._])({ending})$", path):
                raise ValueError(f"{path} is {value} in {what}, but the limit is {limit}")


def _numbers(fields: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    for key, value in fields.items():
        if isinstance(value, int | float):
            yield prefix + key, value
        elif isinstance(value, dict) and key != "label2id":  # its keys are the user's words
            yield from _numbers(value, f"{prefix}{key}.")
