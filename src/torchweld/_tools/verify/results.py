"""What `verify` found."""

import dataclasses
import json
import math
from typing import Any

from rich import box
from rich.console import Group
from rich.table import Table
from rich.text import Text

from torchweld._compiler.report import any_layer, as_text, file_and_line


@dataclasses.dataclass(frozen=True)
class Check:
    """One fused op at one place, over all of its results and calls."""

    op: str
    module: str
    source: str
    values: int
    equal: float  # the share of them
    saturated: float | None  # the share of its codes at the end of their range
    mismatch: str  # empty if it met the contract


@dataclasses.dataclass(frozen=True)
class Scores:
    """Of one run's logits, against those of the unfused run."""

    kl: float
    top1: float
    perplexity: float | None


@dataclasses.dataclass(frozen=True)
class Language:
    tokens: int
    unfused: Scores
    fused: Scores
    noise: Scores | None  # unfused, in another precision; None if the model does not run so
    mismatch: str


@dataclasses.dataclass(frozen=True, repr=False)
class Verification:
    """Prints as tables. It is true if it passed."""

    checks: list[Check]
    language: Language | None

    @property
    def mismatches(self) -> list[str]:
        found = [f"{each.op} in {each.module or each.source}: {each.mismatch}" for each in self.checks if each.mismatch]
        return found + ([self.language.mismatch] if self.language and self.language.mismatch else [])

    @property
    def passed(self) -> bool:
        return not self.mismatches

    def __bool__(self) -> bool:
        return self.passed

    def to_json(self) -> str:
        return json.dumps({"passed": self.passed, **dataclasses.asdict(self, dict_factory=_finite)}, indent=2)

    def __repr__(self) -> str:
        return as_text(as_tables(self))


def _finite(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    """JSON has no NaN."""
    return {name: None if isinstance(each, float) and not math.isfinite(each) else each for name, each in fields}


def as_tables(result: Verification) -> Group:
    verdict = "passed" if result.passed else f"FAILED: {len(result.mismatches)} of the checks"
    parts = [_ops_table(result.checks) if result.checks else Text("Nothing fused, so no op was checked.")]
    return Group(*parts, *([_language_table(result.language)] if result.language else []), Text(verdict))


def _ops_table(checks: list[Check]) -> Table:
    """Layers that passed share a row, which shows the worst of them."""
    table = Table("count", "op", "module", "source", box=box.SIMPLE_HEAD, pad_edge=False)
    for column in table.columns[2:]:
        column.overflow = "fold"
    for heading in ("least equal", "most saturated", "mismatch"):
        table.add_column(heading, justify="left" if heading == "mismatch" else "right")
    rows: dict[tuple[str, ...], list[Check]] = {}
    for each in checks:
        module = each.module if each.mismatch else any_layer(each.module)
        rows.setdefault((each.op, module, each.source, each.mismatch), []).append(each)
    for (op, module, source, mismatch), alike in rows.items():
        saturated = max((each.saturated for each in alike if each.saturated is not None), default=None)
        place = alike[0].module if len(alike) == 1 else module, file_and_line(source)
        shares = f"{min(each.equal for each in alike):.3%}", "" if saturated is None else f"{saturated:.3%}"
        table.add_row(*map(Text, (str(len(alike)), op, *place, *shares, mismatch)))
    return table


def _language_table(language: Language) -> Table:
    headings = f"{language.tokens} tokens", "KL from unfused", "top-1 agreement", "perplexity"
    table = Table(*headings, box=box.SIMPLE_HEAD, pad_edge=False, caption=language.mismatch, caption_justify="left")
    runs = {"unfused": language.unfused, "fused": language.fused, "noise: unfused in another precision": language.noise}
    for name, scores in runs.items():
        if scores is None:
            table.add_row(name, "not measured")
        else:
            perplexity = "" if scores.perplexity is None else f"{scores.perplexity:.3f}"
            table.add_row(name, f"{scores.kl:.2e}", f"{scores.top1:.1%}", perplexity)
    return table
