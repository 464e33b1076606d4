"""Reads `mode=` and `options=`."""

import difflib
import typing
from collections.abc import Mapping
from typing import Any, NamedTuple

from torchweld._compat.compiler import inductor_config, list_mode_options
from torchweld._compiler.report import fusion_names
from torchweld._ir.specs import ALL_REDUCE_PATHS

_DISABLE = "torchweld.disable"
_ALL_REDUCE = "torchweld.all_reduce"
_OWN_OPTIONS = (_DISABLE, _ALL_REDUCE)


class Options(NamedTuple):
    disabled: frozenset[str]
    all_reduce: str | None
    inductor: dict[str, Any]


def parse(mode: str | None, options: Mapping[str, Any] | None) -> Options:
    named = {name.replace("-", "_"): value for name, value in (options or {}).items()}
    disabled = fusion_names(named.pop(_DISABLE, ()))
    if (path := named.pop(_ALL_REDUCE, None)) not in (None, *ALL_REDUCE_PATHS):
        raise ValueError(f"option {_ALL_REDUCE!r} must be one of {', '.join(ALL_REDUCE_PATHS)}, but is {path!r}")
    known = sorted(inductor_config.get_config_copy()) if named else []
    for name, value in named.items():
        if name not in known:
            raise ValueError(_unknown_option(name, known))
        expected = inductor_config.get_type(name)  # type: ignore[attr-defined]
        if typing.get_origin(expected) is None and isinstance(expected, type) and not isinstance(value, expected):
            raise TypeError(f"option {name!r} must be a {expected.__name__}, but is {value!r}")
    return Options(disabled, path, {**(list_mode_options(mode) if mode else {}), **named})


def _unknown_option(name: str, inductor: list[str]) -> str:
    close = difflib.get_close_matches(name, [*_OWN_OPTIONS, *inductor], n=1)
    hint = f" (did you mean {close[0]!r}?)" if close else ""
    message = f"unknown option {name!r}{hint}. torchweld's options are: {', '.join(_OWN_OPTIONS)}."
    return message if name.startswith("torchweld") else f"{message} Inductor's are: {', '.join(inductor)}."
