"""Digests of torchweld's own source, for the keys of compile caches."""

import functools
import hashlib
from pathlib import Path

ROOT = Path(__file__).parent.parent


@functools.cache
def digest(subpackage: str = "") -> str:
    files = sorted((ROOT / subpackage).rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
