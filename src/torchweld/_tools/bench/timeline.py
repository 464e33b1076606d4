"""Profiles the steps of the race's workloads, kernel by kernel."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
import typer

from torchweld import LLM
from torchweld._tools.bench import models, race, results
from torchweld._tools.bench.workloads import WORKLOADS, Client, Step

_STEPS = 8  # so many decode steps count. As many before and after do not, since sequences join and leave there.
_LAST_KERNEL, _IDLE = "torchweld_sample", "idle"


class Launch(NamedTuple):
    end: float
    start: float
    name: str


def microseconds(launches: Sequence[Launch]) -> dict[str, float]:
    """By name. A dependent launch starts early and waits, so it counts only from the end of the one before."""
    times, done = dict[str, float](), min(each.start for each in launches)
    for end, start, name in sorted(launches):
        for key, span in (_IDLE, max(start - done, 0)), (name, end - max(start, done)):
            times[key] = times.get(key, 0) + span
        done = end
    return dict(sorted(times.items(), key=lambda each: -each[1]))


def _profile(client: Client, step: Step) -> dict[str, float]:
    length, count = (step.past - _STEPS, 3 * _STEPS) if step.past else (step.tokens, 1)

    def run() -> None:
        client.seconds([client.prompt(length) for _ in range(step.sequences)], [count] * step.sequences, step.sampled)

    run()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        run()
    events = (each for each in profile.events() if each.device_type == torch.autograd.DeviceType.CUDA)
    launches = sorted(Launch(each.time_range.end, each.time_range.start, each.name) for each in events)
    if step.past:
        ends = [index + 1 for index, each in enumerate(launches) if each.name == _LAST_KERNEL]
        launches = launches[ends[-2 * _STEPS] : ends[-_STEPS]]
    return {name: time / min(count, _STEPS) for name, time in microseconds(launches).items()}


def measure(llm: LLM, setup: race.Setup) -> results.Record:
    client = setup.client_of(llm)
    times = {name: _profile(client, each.step) for name, each in WORKLOADS.items() if each.step}
    return {"machine": results.machine(), "model": models.title(setup.model, setup.quant, None), "µs a step": times}


def main(model: str, quant: str = "fp8", kv: float = 20, output: Path = Path("bench-results")) -> None:
    output.mkdir(parents=True, exist_ok=True)
    setup = race.Setup(model, quant, kv)
    measured = measure(setup.load(), setup)
    rows: dict[str, results.Record] = {}
    for workload, times in measured["µs a step"].items():
        for kernel, time in times.items():
            rows.setdefault(kernel, {"µs a step": kernel[:50]})[workload] = time
    print(results.write(output / "timeline", measured, results.table(list(rows.values()))))


if __name__ == "__main__":
    typer.run(main)
