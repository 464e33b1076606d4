"""A benchmark's results: their check against eager code, and their tables, JSON and plot."""

import contextlib
import importlib.metadata
import io
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
from rich import box
from rich.console import Console
from rich.table import Column, Table
from torch import Tensor

OURS, COPY, EAGER, INDUCTOR, TUNED, VLLM = "torchweld", "copy", "eager", "Inductor", "tuned Inductor", "vLLM"
Record = dict[str, Any]  # as in the JSON file


def machine() -> str:
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    return f"{device}, torch {torch.__version__}, Triton {importlib.metadata.version('triton')}"


def distance(actual: Tensor, expected: Tensor) -> float:
    return float((actual.float() - expected.float()).norm() / expected.float().norm())


def require_close(name: str, case: str, actual: Tensor, expected: Tensor, tolerance: float) -> None:
    if not (error := distance(actual, expected)) <= tolerance:
        raise ValueError(f"{name} is wrong on {case}: relative error {error:.3g}")


def table(rows: Sequence[Mapping[str, object]]) -> str:
    """A Markdown table with a column for each key. Floats get two decimals."""
    names = list(dict.fromkeys(name for row in rows for name in row))
    grid = Table(*names[:1], *(Column(name, justify="right") for name in names[1:]), box=box.MARKDOWN)
    for row in rows:
        cells = (row.get(name, "") for name in names)
        grid.add_row(*(f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in cells))
    Console(file=(text := io.StringIO()), width=1000, markup=False, color_system=None).print(grid)
    return text.getvalue().strip()


def write(stem: Path, results: Record, *paragraphs: str) -> str:
    """Writes `stem`.json and `stem`.md, and returns the Markdown."""
    text = "\n\n".join(filter(None, paragraphs)) + "\n"
    stem.with_suffix(".json").write_text(json.dumps(results, indent=2) + "\n", encoding="utf-8")
    stem.with_suffix(".md").write_text(text, encoding="utf-8")
    return text


@contextlib.contextmanager
def plot(path: Path, title: str, unit: str, names: Sequence[str]) -> Iterator[list[Any]]:
    """An empty panel for each name, four to a row. They are saved once the block has drawn on them."""
    across, down = min(len(names), 4), -(-len(names) // 4)
    figure = Figure(figsize=(max(3 * across, 8), 2.6 * down + 1), layout="constrained")
    yield [figure.add_subplot(down, across, index, title=name) for index, name in enumerate(names, 1)]
    figure.suptitle(title, fontsize="medium")
    figure.supylabel(unit)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=6)
    figure.savefig(path, dpi=100)
