"""What fused and what did not, and how a pass tells whoever is listening."""

import contextlib
import contextvars
import dataclasses
import io
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator

from rich import box
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from torchweld._ops import FAMILIES

FUSIONS = (*(name for family in FAMILIES for name in family.fusion_names), "dependent_launch")


def fusion_names(names: Iterable[str]) -> frozenset[str]:
    """Checks names given by a user."""
    if not isinstance(names, Iterable):
        raise TypeError(f"expected a list of fusion names, but got {names!r}")
    chosen = frozenset([names] if isinstance(names, str) else names)
    if unknown := chosen.difference(FUSIONS):
        listed = ", ".join(sorted(map(repr, unknown)))
        raise ValueError(f"unknown fusion {listed}; the known ones are {', '.join(FUSIONS)}")
    return chosen


@dataclasses.dataclass(frozen=True)
class Remark:
    """One place in a model, and what became of it."""

    fusion: str
    module: str  # its path in the model; empty at the top level
    source: str  # file:line
    reason: str
    suggestion: str = ""  # what to change, where a change would help


@dataclasses.dataclass
class Report:
    """The fusions made and missed, and apart from those the misses that are expected. Prints as a table."""

    fused: list[Remark] = dataclasses.field(default_factory=list)
    missed: list[Remark] = dataclasses.field(default_factory=list)
    expected: list[Remark] = dataclasses.field(default_factory=list)

    def __setstate__(self, state: dict[str, list[Remark]]) -> None:
        vars(self).update({"expected": []} | state)  # older pickles have none

    @property
    def counts(self) -> Counter[str]:
        """Producers fused, by fusion name."""
        return Counter(remark.fusion for remark in self.fused)

    def to_json(self) -> str:
        return json.dumps({"counts": self.counts, **dataclasses.asdict(self)}, indent=2)

    def __str__(self) -> str:
        return as_text(as_table(self))

    __repr__ = __str__


def as_text(shown: RenderableType) -> str:
    text = io.StringIO()
    Console(file=text, width=150, color_system=None, force_jupyter=False).print(shown)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines()).strip("\n")


def from_json(text: str) -> Report:
    fields = json.loads(text)
    return Report(*([Remark(**remark) for remark in fields[key]] for key in ("fused", "missed", "expected")))


def summary(report: Report) -> str:
    counts = report.counts
    return ", ".join(f"{counts[name]} {name}" for name in FUSIONS if counts[name]) or "nothing"


def file_and_line(source: str) -> str:
    return re.split(r"[\\/]", source)[-1]


def inside(module: str, remarks: Iterable[Remark]) -> list[Remark]:
    """Remarks on a module that was compiled alone, with paths from the model that holds it at `module`."""
    return [dataclasses.replace(each, module=f"{module}.{each.module}".rstrip(".")) for each in remarks]


def any_layer(module: str) -> str:
    return re.sub(r"\b\d+\b", "*", module)


def as_table(report: Report) -> Table:
    """Remarks that differ only in a layer's number share a row."""
    caption = f"fused {summary(report)}; missed {len(report.missed)}"
    table = Table(box=box.SIMPLE_HEAD, caption=caption, caption_justify="left", pad_edge=False)
    for heading in ("", "count", "fusion", "module", "source", "reason"):
        folds = heading in ("module", "source", "reason")
        table.add_column(heading, overflow="fold", no_wrap=not folds)
    for outcome, remarks in (("fused", report.fused), ("missed", report.missed), ("expected", report.expected)):
        rows: dict[Remark, list[str]] = {}
        for remark in remarks:
            rows.setdefault(dataclasses.replace(remark, module=any_layer(remark.module)), []).append(remark.module)
        for row, modules in rows.items():
            module = modules[0] if len(set(modules)) == 1 else row.module
            reason = row.reason + (f"\n-> {row.suggestion}" if row.suggestion else "")
            table.add_row(
                *map(Text, (outcome, str(len(modules)), row.fusion, module, file_and_line(row.source), reason))
            )
    return table


# Dynamo calls a backend and takes only a function from it, so a report has no other way back to the caller.
_listener: contextvars.ContextVar[Report | None] = contextvars.ContextVar("torchweld_report", default=None)


@contextlib.contextmanager
def collecting() -> Iterator[Report]:
    """Gathers all that is published inside the block. Only the innermost collector hears it."""
    token = _listener.set(report := Report())
    try:
        yield report
    finally:
        _listener.reset(token)


def is_collecting() -> bool:
    return _listener.get() is not None


def publish(report: Report) -> None:
    if (listener := _listener.get()) is not None:
        listener.fused += report.fused
        listener.missed += report.missed
        listener.expected += report.expected
