"""Profiles the race's workloads, kernel by kernel."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
import typer

from torchweld import LLM, _compat
from torchweld._tools.bench import models, race, results, workloads
from torchweld._tools.bench.workloads import WORKLOADS, Client, Step, Workload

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


def _launches(run: Callable[[], object]) -> list[Launch]:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        run()
    return sorted(Launch(*each) for each in _compat.gpu_events(profile))


def _of_step(client: Client, step: Step) -> dict[str, float]:
    length, count = (step.past - _STEPS, 3 * _STEPS) if step.past else (step.tokens, 1)

    def run() -> None:
        client.seconds([client.prompt(length) for _ in range(step.sequences)], [count] * step.sequences, step.sampled)

    for _ in range(2):  # the second records any CUDA graph
        run()
    launches = _launches(run)
    if step.past:
        ends = [index + 1 for index, each in enumerate(launches) if each.name == _LAST_KERNEL]
        launches = launches[ends[-2 * _STEPS] : ends[-_STEPS]]
    return {name: time / min(count, _STEPS) for name, time in microseconds(launches).items()}


def _profile(client: Client, workload: Workload) -> dict[str, float]:
    """Of one step, or of the whole call if its steps differ."""
    if workload.step:
        return _of_step(client, workload.step)
    return microseconds(_launches(lambda: workload.measure(client)))


def measure(llm: LLM, setup: race.Setup, names: Iterable[str]) -> results.Record:
    llm.reset_prefix_cache()  # a race draws the same prompts
    client = setup.client_of(llm)
    times = {name: _profile(client, WORKLOADS[name]) for name in workloads.choose(names)}
    return {"machine": results.machine(), "model": models.title(setup.model, setup.quant, None), "µs": times}


def main(
    model: str, quant: str = "fp8", kv: float = 20, workload: str = "all", output: Path = Path("bench-results")
) -> None:
    output.mkdir(parents=True, exist_ok=True)
    setup = race.Setup(model, quant, kv)
    measured = measure(setup.load(), setup, [workload])
    rows: dict[str, results.Record] = {}
    for name, times in measured["µs"].items():
        for kernel, time in times.items():
            rows.setdefault(kernel, {"µs": kernel[:50]})[name] = time
    print(results.write(output / "timeline", measured, results.table(list(rows.values()))))


if __name__ == "__main__":
    typer.run(main)
