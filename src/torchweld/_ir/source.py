"""Digests of torchweld's own source, for the keys of compile caches and for processes that must run the same code."""

import functools
import hashlib
from pathlib import Path

ROOT = Path(__file__).parent.parent


@functools.cache
def digest(subpackage: str = "") -> str:
    files = sorted((ROOT / subpackage).rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def _stamp() -> str:
    """Any write changes it, even one that is later undone."""
    files = sorted((each.st_ino, each.st_ctime_ns) for each in map(Path.lstat, ROOT.rglob("*.py")))
    return hashlib.sha256(repr(files).encode()).hexdigest()


STAMP = _stamp()


def is_same(stamp: str) -> bool:
    """Whether all that this process has imported is what the process with that `STAMP` has, or would."""
    return stamp == STAMP == _stamp()
