"""Digests of torchweld's own source, for the keys of compile caches."""

import functools
import hashlib
from pathlib import Path


@functools.cache
def digest(subpackage: str = "") -> str:
    files = sorted((Path(__file__).parent / subpackage).rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
