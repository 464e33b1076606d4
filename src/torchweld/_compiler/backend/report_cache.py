"""Keeps a graph's report in a file beside Inductor's cache, because a hit there skips the passes.

The file's name is part of Inductor's key. So if the file is gone, its successor has another, and the passes run again.
"""

import hashlib
import uuid
from pathlib import Path

from torch.fx import GraphModule

from torchweld._compat.compiler import cache_dir
from torchweld._compiler import report as reports
from torchweld._compiler.graph import remarks
from torchweld._ir import source


def path_for(module: GraphModule, settings: str) -> Path:
    """The stored report's, or a new one. Inductor's key ignores names and source lines, but remarks quote them."""
    places = [(remarks.module_of(node), remarks.source_of(node)) for node in module.graph.nodes]
    graph = module.print_readable(print_output=False, include_stride=True, include_device=True)
    key = hashlib.sha256(repr((source.digest(), settings, places, graph)).encode()).hexdigest()
    folder = Path(cache_dir(), "torchweld", key)
    return min(folder.glob("*.json"), default=folder / f"{uuid.uuid4().hex}.json")


def exchange(path: Path, fresh: reports.Report) -> reports.Report:
    """The graph's report: `fresh` if the passes have run, and else the stored one."""
    if path.exists():
        return fresh if fresh != reports.Report() else reports.from_json(path.read_text("utf-8"))
    path.parent.mkdir(parents=True, exist_ok=True)
    (partial := path.with_suffix(".partial")).write_text(fresh.to_json(), "utf-8")
    partial.replace(path)
    return fresh
