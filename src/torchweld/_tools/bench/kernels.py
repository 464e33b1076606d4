"""The kernel benchmark: checks each contender's results on a row kernel's case, times it, and reports."""

import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from torchweld._compiler.backend import isolation
from torchweld._tools.bench import results, rows, timing
from torchweld._tools.bench.results import COPY, EAGER, INDUCTOR, OURS, TUNED, VLLM, Record, require_close
from torchweld._tools.bench.rows import Case, Step, Workload

_PEERS, _SPEEDUP = (INDUCTOR, TUNED, VLLM), "over best peer"
_FEWEST_VALUES_CHECKED = 100_000
_PEER_TOLERANCE = 0.03  # peers skip roundings, which moves a few codes in a hundred by a step


@torch.no_grad()
def measure(case: Case, token_counts: Sequence[int], peers: bool, vllm: bool) -> Iterator[Record]:
    workload = Workload(case)
    steps, copy = {OURS: rows.ours(workload)}, rows.same_bytes(workload)
    if peers and case.has_peers:
        tuned = rows.compiled(workload, options=rows.TUNING)
        steps |= {EAGER: workload, INDUCTOR: rows.compiled(workload), TUNED: tuned}
    if vllm and case.has_peers:
        steps[VLLM] = lambda pair: rows.vllm(workload, pair)
    for tokens in token_counts:
        copy((inputs := workload.inputs(tokens))[0])  # compiles it
        times = {COPY: timing.microseconds(copy, inputs)}
        with isolation.allowing_graphs(len(token_counts) + 1):
            for name, step in steps.items():
                check(name, step, workload, inputs)
                times[name] = timing.microseconds(step, inputs)
        yield {"case": case.name, "tokens": tokens, "quantizes": case.scales != "pad", "microseconds": times}


def check(name: str, step: Step, workload: Workload, inputs: Sequence[Tensor]) -> None:
    """Holds ours to the contract of docs/numbers.md, and a peer to a loose tolerance."""
    case, values, different = workload.case.name, 0, 0
    for pair in inputs:
        expected, actual = workload(pair), step(pair.clone())
        require_close(name, case, workload.dequantized(actual), workload.dequantized(expected), _PEER_TOLERANCE)
        if "residual" in expected:
            require_close(name, f"{case}, in the sum", actual["residual"], expected["residual"], 0)
        result = "codes" if "codes" in expected else "padded"
        values += expected[result].numel()
        different += int((actual[result].float() != expected[result].float()).sum())
        if name != OURS or values >= _FEWEST_VALUES_CHECKED:
            break
    if name == OURS and different > values / 1000:
        raise ValueError(f"{name} is wrong on {case}: {different} of {values} values differ from eager")


def _line(row: Record) -> Record:
    times = row["microseconds"]
    line = {key: row[key] for key in ("case", "tokens") if key in row} | times
    if peers := [times[name] for name in _PEERS if name in times]:
        line[_SPEEDUP] = min(peers) / times[OURS]
    if COPY in times and "cache_bytes" in row:
        line["TB/s"] = row["cache_bytes"] / times[OURS] / 1e6
    return line | ({"of copy speed": f"{times[COPY] / times[OURS]:.0%}"} if COPY in times else {})


def _summary(measured: Sequence[Record]) -> dict[str, float]:
    figures, raced = {}, [row for row in measured if _SPEEDUP in _line(row)]
    if speedups := [_line(row)[_SPEEDUP] for row in raced if row["quantizes"]]:
        figures["geometric mean speed-up over the best peer, quantizing rows"] = statistics.geometric_mean(speedups)
    if raced:
        figures["least speed-up over the best peer"] = min(_line(row)[_SPEEDUP] for row in raced)
    if large := [row["microseconds"] for row in measured if row["tokens"] >= 1024]:
        figures["least share of copy speed from 1024 tokens"] = min(times[COPY] / times[OURS] for times in large)
    return figures


def _plot(lines: Sequence[Record], machine: str, path: Path) -> None:
    lines = [line for line in lines if _SPEEDUP in line] or lines
    cases = list(dict.fromkeys(line["case"] for line in lines))
    with results.plot(path, machine, "speed / speed of a copy", cases) as panels:
        for axes, case in zip(panels, cases, strict=True):
            points = [line for line in lines if line["case"] == case]
            for name in (name for name in (OURS, EAGER, *_PEERS) if name in points[0]):
                tokens, shares = zip(*((line["tokens"], line[COPY] / line[name]) for line in points), strict=True)
                axes.plot(tokens, shares, "o-", label=name, lw=2.5 if name == OURS else 1)
            axes.axhline(1, color="gray", linestyle=":")
            axes.set(xscale="log", xlabel="tokens", ylim=(0, None))


def write(measured: Record, folder: Path) -> str:
    """Writes kernels.md, .json and .png, and returns the Markdown."""
    lines, summary = list(map(_line, measured["rows"])), _summary(measured["rows"])
    if lines:
        _plot(lines, measured["machine"], folder / "kernels.png")
    figures = "\n".join(f"- {name}: {figure:.3f}" for name, figure in summary.items())
    tables = results.table(lines), figures, results.table(list(map(_line, measured["attention"])))
    heading = f"Microseconds a call on {measured['machine']}."
    return results.write(folder / "kernels", measured | {"summary": summary}, heading, *tables)
