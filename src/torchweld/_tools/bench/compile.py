"""Times `torch.compile(model, backend=...)` with no CUDA graphs, and the host's share of an eager op."""

import functools
import multiprocessing
import statistics
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

from torchweld import ops
from torchweld._tools.bench import results, timing
from torchweld._tools.bench.results import INDUCTOR, OURS, Record, distance

_SCHEMES = ("fp8", "bf16")
_TOKENS, _NEW_TOKENS = (16, 128, 512, 2048), range(129, 229)
_LAYERS, _VOCABULARY, _REPEATS, _ROUNDS = 8, 1000, 30, 5
_WIDTH, _CALLS = 4096, 900
_CALLS_IN_FLIGHT = 100  # the host blocks once about a thousand launches wait in the GPU's queue


@functools.cache
def _models(scheme: str, contender: str) -> tuple[Any, Any]:
    """A worker's model, eager and compiled."""
    # Imported here so that the workers start without waiting for their parent to import transformers.
    from torchweld._compiler.backend import backend
    from torchweld._tools.bench import models

    model = models.plain_llama(num_hidden_layers=_LAYERS, vocab_size=_VOCABULARY)
    if scheme == "fp8":
        models.quantize_in_plain_pytorch(model, buffers=False)
    torch.cuda.empty_cache()
    return model.model, torch.compile(model.model, backend=backend if contender == OURS else "inductor")


def _prompt(count: int) -> torch.Tensor:
    return torch.randint(_VOCABULARY, (1, count), device=timing.DEVICE)


@torch.no_grad()
def _milliseconds(key: tuple[str, str], counts: Sequence[int]) -> list[float]:
    return [timing.wall_milliseconds(_models(*key)[1], _prompt(count), use_cache=False) for count in counts]


@torch.no_grad()
def _warm_up(key: tuple[str, str]) -> Record:
    seconds = sum(_milliseconds(key, _TOKENS)) / 1000
    outputs = ([model(tokens, use_cache=False)[0] for model in _models(*key)] for tokens in map(_prompt, _TOKENS))
    errors = torch.tensor([distance(actual, expected) for expected, actual in outputs])  # whose max keeps a NaN
    return {"compile_seconds": seconds, "distance_from_eager": float(errors.max()), "milliseconds": {}}


def _host_microseconds(counts: Sequence[int], with_residual: bool) -> float:
    x, residual = torch.randn(2, max(counts), _WIDTH, dtype=torch.bfloat16, device=timing.DEVICE)
    weight, times = torch.ones_like(x[0]), []
    for index, (rows, sums) in enumerate(
        [(x[:count], residual[:count] if with_residual else None) for count in counts]
    ):
        if index % _CALLS_IN_FLIGHT == 0:
            timing.synchronize()
        started = time.perf_counter()
        ops.rms_norm_dynamic_per_token_quant(rows, weight, 1e-5, torch.float8_e4m3fn, residual=sums)
        times.append(time.perf_counter() - started)
    return 1e6 * statistics.median(times)


def measure() -> Record:
    """Compiles the contenders side by side, each in a process of its own, and then times one at a time."""
    spawn = multiprocessing.get_context("spawn")
    workers = {(scheme, name): ProcessPoolExecutor(1, spawn) for scheme in _SCHEMES for name in (INDUCTOR, OURS)}
    compiling = {key: worker.submit(_warm_up, key) for key, worker in workers.items()}
    runs = {key: future.result() for key, future in compiling.items()}
    for turn in range(_ROUNDS):  # short turns, so that a busy spell of the host falls on all contenders alike
        lengths = {str(count): [count] * _REPEATS for count in _TOKENS}
        lengths["new lengths"] = list(_NEW_TOKENS[turn::_ROUNDS])  # a length is new only once
        for label, counts in lengths.items():
            for key, worker in workers.items():
                times = worker.submit(_milliseconds, key, counts).result()
                runs[key]["milliseconds"].setdefault(label, []).append(statistics.median(times))
    eager = {}
    for name, with_residual in ("no residual", False), ("residual", True):
        series = {str(count): [count] * _CALLS for count in (1, 64, 2048)}
        series["new counts"] = [65 + with_residual + 2 * call for call in range(_CALLS)]  # odd, and then even
        eager[name] = {label: _host_microseconds(counts, with_residual) for label, counts in series.items()}
    forward = {scheme: {name: runs[scheme, name] for name in (INDUCTOR, OURS)} for scheme in _SCHEMES}
    return {"forward": forward, "eager_op_microseconds": eager}


def failures(measured: Record) -> list[str]:
    """The schemes in which torchweld is far from eager. Depth magnifies each rounding, so Inductor sets the scale."""
    return [
        f"in {scheme}, torchweld's output is much further from eager's than Inductor's is"
        for scheme, runs in measured["forward"].items()
        if not runs[OURS]["distance_from_eager"] <= 1.5 * runs[INDUCTOR]["distance_from_eager"] + 0.01
    ]


def write(measured: Record, folder: Path) -> str:
    """Writes compile.md and .json, and returns the Markdown."""
    lines = []
    for scheme, runs in measured["forward"].items():
        times = {
            name: {label: statistics.median(each) for label, each in run["milliseconds"].items()}
            for name, run in runs.items()
        }
        for name, run in runs.items():
            costs = {"compile, s": round(run["compile_seconds"]), "from eager": f"{run['distance_from_eager']:.1%}"}
            lines.append({"tokens": f"{name}, {scheme}", **times[name], **costs})
        speedups = {label: times[INDUCTOR][label] / ours for label, ours in times[OURS].items()}
        lines.append({"tokens": f"speed-up, {scheme}", **speedups})
    eager = [{"tokens": name, **costs} for name, costs in measured["eager_op_microseconds"].items()]
    heading = f"Milliseconds a forward of {_LAYERS} layers, with no CUDA graphs, on {measured['machine']}."
    caption = "Microseconds of the host for an eager `ops.rms_norm_dynamic_per_token_quant`."
    return results.write(folder / "compile", measured, heading, results.table(lines), caption, results.table(eager))
