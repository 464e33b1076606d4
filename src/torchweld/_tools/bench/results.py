"""Benchmark results as a table, as JSON and as a plot."""

import json
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from torchweld._tools.bench import markdown
from torchweld._tools.bench.attention import PYTORCH, AttentionRow
from torchweld._tools.bench.contenders import COPY, EAGER, OURS, PEERS

_COLUMNS = (COPY, EAGER, *PEERS, OURS)
_BANDWIDTH_BOUND_TOKENS = 1024


@dataclass(frozen=True)
class Row:
    case: str
    tokens: int
    quantizes: bool
    microseconds: dict[str, float]

    @property
    def best_peer(self) -> float | None:
        return min((self.microseconds[name] for name in PEERS if name in self.microseconds), default=None)

    @property
    def speedup(self) -> float | None:
        return self.best_peer and self.best_peer / self.microseconds[OURS]

    @property
    def share_of_copy_speed(self) -> float:
        return self.microseconds[COPY] / self.microseconds[OURS]


def summary(rows: Sequence[Row]) -> dict[str, float]:
    figures = {}
    if speedups := [row.speedup for row in rows if row.speedup and row.quantizes]:
        figures["geometric mean speed-up over the best peer, quantizing rows"] = statistics.geometric_mean(speedups)
    if speedups := [row.speedup for row in rows if row.speedup]:
        figures["least speed-up over the best peer"] = min(speedups)
    if shares := [row.share_of_copy_speed for row in rows if row.tokens >= _BANDWIDTH_BOUND_TOKENS]:
        figures[f"least share of copy speed from {_BANDWIDTH_BOUND_TOKENS} tokens"] = min(shares)
    return figures


def _columns(rows: Sequence[Row]) -> list[str]:
    return [name for name in _COLUMNS if any(name in row.microseconds for row in rows)]


def table(rows: Sequence[Row], machine: str) -> str:
    """In Markdown."""
    columns = _columns(rows)
    lines = [["case", "tokens", *columns, "over best peer", "of copy speed"]]
    for row in rows:
        times = [f"{row.microseconds[name]:.2f}" if name in row.microseconds else "" for name in columns]
        speedup = f"{row.speedup:.2f}" if row.speedup else ""
        lines.append([row.case, str(row.tokens), *times, speedup, f"{row.share_of_copy_speed:.0%}"])
    figures = (f"- {name}: {figure:.3f}" for name, figure in summary(rows).items())
    return "\n".join([f"Microseconds a call on {machine}.", "", *markdown.table(*lines), "", *figures]) + "\n"


def attention_table(rows: Sequence[AttentionRow], machine: str) -> str:
    lines = [["case", COPY, PYTORCH, OURS, "cache, MB", "TB/s", "of copy speed"]]
    for row in rows:
        times = row.microseconds
        cells = [f"{times[name]:.2f}" if name in times else "" for name in (COPY, PYTORCH, OURS)]
        read = [f"{row.cache_bytes / 1e6:.1f}", f"{row.cache_bytes / times[OURS] / 1e6:.2f}"]
        lines.append([row.case, *cells, *([*read, f"{times[COPY] / times[OURS]:.0%}"] if COPY in times else [""] * 3)])
    return (
        "\n".join([f"Attention with quantization, in microseconds a call on {machine}.", "", *markdown.table(*lines)])
        + "\n"
    )


def plot(rows: Sequence[Row], machine: str, path: Path) -> None:
    """Each contender's speed as a share of the copy's, a panel for each case."""
    from matplotlib.figure import Figure

    cases = list(dict.fromkeys(row.case for row in rows if row.best_peer)) or list(dict.fromkeys(r.case for r in rows))
    across = min(len(cases), 4)
    down = -(-len(cases) // across)
    figure = Figure(figsize=(max(3 * across, 7), 2.6 * down + 0.9), layout="constrained")
    for index, case in enumerate(cases):
        axes = figure.add_subplot(down, across, index + 1, title=case, xscale="log", xlabel="tokens")
        points = [row for row in rows if row.case == case]
        for name in _columns(points)[1:]:
            shares = [row.microseconds[COPY] / row.microseconds[name] for row in points]
            color = f"C{_COLUMNS[::-1].index(name)}"
            axes.plot(
                [row.tokens for row in points], shares, "o-", label=name, color=color, lw=2.5 if name == OURS else 1
            )
        axes.axhline(1, color="gray", linestyle=":")
        axes.set_ylim(bottom=0)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=len(_COLUMNS))
    figure.supylabel("speed / speed of a copy")
    figure.suptitle(machine)
    figure.savefig(path, dpi=100)


def write(rows: Sequence[Row], attention: Sequence[AttentionRow], machine: str, folder: Path) -> str:
    """Returns the tables."""
    measured = {"rows": list(map(asdict, rows)), "attention": list(map(asdict, attention))}
    fields = {"machine": machine, "summary": summary(rows), **measured}
    (folder / "kernels.json").write_text(json.dumps(fields, indent=2) + "\n", encoding="utf-8")
    tables = [table(rows, machine)] * bool(rows) + [attention_table(attention, machine)] * bool(attention)
    (folder / "kernels.md").write_text("\n".join(tables), encoding="utf-8")
    if rows:
        plot(rows, machine, folder / "kernels.png")
    return "\n".join(tables)
