"""Times one forward of a diffusion transformer or an encoder, beside stock torch.compile in bf16 and with torchao."""

import contextlib
import functools
import multiprocessing
import statistics
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from torchweld._tools.bench import results, timing
from torchweld._tools.bench.results import OURS, Record
from torchweld._tools.bench.step_models import Workload

STOCK, TORCHAO = "bf16", "torchao"
CONTENDERS = (STOCK, TORCHAO, OURS)
_ROUNDS, _REPEATS, _LISTED_KERNELS, _SAMPLED_VALUES = 5, 4, 12, 1 << 18
# By words in a kernel's name. The first that fits counts: Inductor names a kernel after all that it touches.
_KINDS = {
    "Inductor's kernels": ("triton_",),
    "attention": ("attention", "sdpa", "fmha", "flash"),
    "matmuls": ("gemm", "gemv", "nvjet", "cutlass", "matmul", "linear"),
    "torchweld's other kernels": ("torchweld_",),
    "other": ("",),
}


def _with_torchao(block: Module) -> None:
    from torchao.quantization import Float8DynamicActivationFloat8WeightConfig, PerRow, quantize_

    # Or else it would turn on Inductor's autotuning, which no contender gets.
    quantize_(block, Float8DynamicActivationFloat8WeightConfig(granularity=PerRow(), set_inductor_config=False))


def _prepare(contender: str, disabled: tuple[str, ...], block: Module) -> None:
    """Blocks of one class share their compiled code."""
    from torchweld import quantize_
    from torchweld._compiler.backend import backend

    if contender == OURS:
        quantize_(block, "fp8")
        block.compile(backend=backend, options={"torchweld.disable": list(disabled)}, fullgraph=True, dynamic=False)
        return
    if contender == TORCHAO:
        _with_torchao(block)
    block.compile(backend="inductor", fullgraph=True, dynamic=False)


@functools.cache
def _step(workload: Workload, contender: str, disabled: tuple[str, ...]) -> Callable[[], Tensor]:
    torch.manual_seed(0)  # all contenders draw the same weights and inputs
    step = workload.build(functools.partial(_prepare, contender, disabled))
    torch.cuda.empty_cache()
    return torch.no_grad()(step)


def _warm_up(*key: Any) -> Record:
    step, started = _step(*key), time.perf_counter()
    sample = step().flatten()[:_SAMPLED_VALUES].tolist()
    return {"compile_seconds": time.perf_counter() - started, "sample": sample, "milliseconds": []}


def _milliseconds(*key: Any) -> float:
    return statistics.median(timing.wall_milliseconds(_step(*key)) for _ in range(_REPEATS))


def _kernel_milliseconds(*key: Any) -> dict[str, float]:
    """Of one step, by name. A dependent launch counts its wait too, so the sum can exceed the step."""
    with torch.profiler.profile() as profile:
        timing.wall_milliseconds(_step(*key))
    times: Counter[str] = Counter()
    for event in profile.events():
        if event.device_type == torch.autograd.DeviceType.CUDA and not event.is_user_annotation:
            times[event.name] += event.device_time / 1000
    return dict(times.most_common())


def measure(workload: Workload, contenders: Sequence[str], disabled: Sequence[str] = ()) -> Record:
    """Compiles the contenders side by side, each in a process of its own, and then times them in turns."""
    keys = {name: (workload, name, tuple(disabled)) for name in contenders}
    runs, errors = {}, {}
    with contextlib.ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        workers = {name: stack.enter_context(ProcessPoolExecutor(1, spawn)) for name in contenders}
        for name, future in {name: workers[name].submit(_warm_up, *key) for name, key in keys.items()}.items():
            try:
                runs[name] = future.result()
            except Exception as error:  # the others are still worth timing
                errors[name] = f"{error!r:.2000}"
        for _ in range(_ROUNDS):  # short turns, so that the card is as warm for each
            for name, run in runs.items():
                run["milliseconds"].append(workers[name].submit(_milliseconds, *keys[name]).result())
        for name, run in runs.items():
            profile = workers[name].submit(_kernel_milliseconds, *keys[name])
            run["kernels"] = {} if profile.exception() else profile.result()
            errors |= {f"The profile of {name}": repr(profile.exception())} if profile.exception() else {}
    samples = {name: torch.tensor(run.pop("sample")) for name, run in runs.items()}
    for name, run in runs.items() if STOCK in runs else ():
        run["distance_from_bf16"] = results.distance(samples[name], samples[STOCK])
    return {"model": workload.title, "disabled": list(disabled), "runs": runs, "errors": errors}


def failures(measured: Record) -> list[str]:
    """FP8 moves the output by itself, so torchao's distance sets the scale."""
    found = [f"{name} did not run: {error}" for name, error in measured["errors"].items()]
    distances = {name: run.get("distance_from_bf16", 0.0) for name, run in measured["runs"].items()}
    if not distances.get(OURS, 0.0) <= 1.5 * distances.get(TORCHAO, 0.1) + 0.01:
        found.append(f"torchweld's output is {distances[OURS]:.1%} from bf16's, which is more than FP8 explains")
    return found


def _by_kind(kernels: dict[str, float]) -> dict[str, float]:
    totals = dict.fromkeys(_KINDS, 0.0)
    for name, milliseconds in kernels.items():
        totals[next(kind for kind, words in _KINDS.items() if any(w in name.lower() for w in words))] += milliseconds
    return totals


def write(measured: Record, stem: Path) -> str:
    """Writes `stem`.md and .json, and returns the Markdown."""
    runs = measured["runs"]
    times = {name: statistics.median(run["milliseconds"]) for name, run in runs.items()}
    lines = [
        {"": name, "ms": times[name]}
        | ({"torchweld's speed-up": times[name] / times[OURS]} if OURS in times else {})
        | ({"from bf16": f"{run['distance_from_bf16']:.1%}"} if STOCK in runs else {})
        | {"compile, s": round(run["compile_seconds"])}
        for name, run in runs.items()
    ]
    kinds = [{"ms in kernels": name, **_by_kind(run["kernels"])} for name, run in runs.items()]
    longest = [
        [{f"{name}'s longest": kernel[:80], "ms": ms} for kernel, ms in list(run["kernels"].items())[:_LISTED_KERNELS]]
        for name, run in runs.items()
    ]
    without = f", without {', '.join(measured['disabled'])}" if measured["disabled"] else ""
    heading = f"{measured['model']}{without}, on {measured['machine']}."
    return results.write(stem, measured, heading, *map(results.table, filter(None, [lines, kinds, *longest])))
