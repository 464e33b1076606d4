"""A model's benchmark as tables, as JSON and as a plot."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

from torchweld._tools.bench import markdown

STOCK_16, STOCK_8 = "torch.compile, 16-bit", "torch.compile, FP8"


class Workload(NamedTuple):
    batches: Sequence[int]
    prompt_tokens: int  # before each decode
    prefill_tokens: int


@dataclass(frozen=True)
class Decode:
    batch: int
    milliseconds: float
    least_bytes: int  # that a step must read: weights and cache


@dataclass(frozen=True)
class Run:
    contender: str
    without: str | None  # a fusion
    decode: list[Decode]
    prefill_milliseconds: float
    launches: int  # of a decode step of the first batch size, copies included
    peak_bytes: int
    compile_seconds: float
    fusions: dict[str, int]


@dataclass(frozen=True)
class Results:
    model: str
    machine: str
    copy_bytes_per_second: float
    workload: Workload
    runs: list[Run]

    @property
    def contenders(self) -> list[Run]:
        return [run for run in self.runs if run.without is None]

    def rates(self, step: Decode) -> dict[str, float]:
        limit = 1000 * step.least_bytes / self.copy_bytes_per_second
        return {"tokens_per_second": 1000 * step.batch / step.milliseconds, "share_of_limit": limit / step.milliseconds}


def _decode_table(results: Results) -> list[str]:
    lines = [["decode", "batch", "ms a step", "tokens a second", "of the bandwidth limit"]]
    for run in results.contenders:
        for step in run.decode:
            rate, share = results.rates(step).values()
            lines.append([run.contender, str(step.batch), f"{step.milliseconds:.2f}", f"{rate:,.0f}", f"{share:.0%}"])
    return markdown.table(*lines)


def _cost_table(results: Results) -> list[str]:
    lines = [["contender", "prefill, ms", "launches a step", "peak memory, GB", "compile time, s"]]
    for run in results.contenders:
        costs = [str(run.launches), f"{run.peak_bytes / 1e9:.1f}", f"{run.compile_seconds:.0f}"]
        lines.append([run.contender, f"{run.prefill_milliseconds:.1f}", *costs])
    return markdown.table(*lines)


def _worth_table(results: Results) -> list[str]:
    whole = results.runs[0]
    lines = [["without", f"ms a step at batch {whole.decode[0].batch}", "launches a step", "prefill, ms"]]
    for run in results.runs:
        if run.without is not None:
            step = run.decode[0].milliseconds - whole.decode[0].milliseconds
            prefill = run.prefill_milliseconds - whole.prefill_milliseconds
            lines.append([run.without, f"{step:+.2f}", f"{run.launches - whole.launches:+}", f"{prefill:+.1f}"])
    return markdown.table(*lines) if lines[1:] else []


def tables(results: Results) -> str:
    _, prompt_tokens, prefill_tokens = results.workload
    heading = [
        f"{results.model} on {results.machine}, where a copy moves {results.copy_bytes_per_second / 1e12:.2f} TB/s.",
        f"Decode follows a prompt of {prompt_tokens} tokens. Prefill is of {prefill_tokens}.",
    ]
    parts = (heading, _decode_table(results), _cost_table(results), _worth_table(results))
    return "\n\n".join("\n".join(lines) for lines in parts if lines) + "\n"


def plot(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    runs, batches = results.contenders, results.workload.batches
    panels = {f"decode, batch {size}": [run.decode[at].milliseconds for run in runs] for at, size in enumerate(batches)}
    panels[f"prefill, {results.workload.prefill_tokens} tokens"] = [run.prefill_milliseconds for run in runs]
    figure = Figure(figsize=(max(2.6 * len(panels), 8), 3.6), layout="constrained")
    for index, (title, times) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(1, len(panels), index, title=title, xticks=[])
        colors, labels = [f"C{at}" for at in range(len(runs))], [run.contender for run in runs]
        axes.bar_label(axes.bar(range(len(runs)), times, color=colors, label=labels), fmt="%.2f")
        axes.margins(y=0.12)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=len(runs))
    figure.supylabel("ms")
    figure.suptitle(f"{results.model} on {results.machine}", fontsize="medium")
    figure.savefig(path, dpi=100)


def write(results: Results, folder: Path) -> str:
    """Returns the tables."""
    fields: dict[str, Any] = asdict(results) | {"workload": results.workload._asdict()}
    for run, stored in zip(results.runs, fields["runs"], strict=True):
        stored["decode"] = [asdict(step) | results.rates(step) for step in run.decode]
    (folder / "model.json").write_text(json.dumps(fields, indent=2) + "\n", encoding="utf-8")
    (folder / "model.md").write_text(tables(results), encoding="utf-8")
    plot(results, folder / "model.png")
    return tables(results)
