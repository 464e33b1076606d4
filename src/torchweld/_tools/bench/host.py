"""The host's time and memory for each request, as a call grows. The engine is real, but no model runs."""

import gc
import platform
import random
import time
import tracemalloc
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import cast

import torch
import typer

from torchweld._compiler.report import Report
from torchweld._engine.engine import Engine, Executor
from torchweld._engine.limits import Limits, Options
from torchweld._engine.llm import LLM
from torchweld._engine.runner import Facts, Step
from torchweld._engine.sampler import Sampled
from torchweld._engine.sampling import SamplingParams
from torchweld._engine.text import Tokenizer
from torchweld._hf.tensor_parallel.group import TensorParallelGroup
from torchweld._tools.bench import results

_PAGES = 2048  # the smallest call fills them too, so every call evicts
_LIMITS = Limits(32000, 4096, 4096, 256, 2048, 256, (None,), _PAGES, _PAGES)
_SHARED, _OWN = list(range(32)), (16, 64)  # a prompt's tokens
_PARAMS = [SamplingParams(temperature=0, max_tokens=count) for count in range(1, 17)]


class _NoModel:
    """An executor that answers every row with token 1."""

    device = torch.device("cpu")
    tp: TensorParallelGroup | None = None

    def start(self) -> Facts:
        return Facts(_LIMITS, frozenset(), {}, Report())

    def warm_up(self) -> None:
        """It has nothing to record."""

    def launch(self, step: Step) -> Callable[[], Sampled]:
        return lambda: Sampled([1] * len(step.draws), {})


def _workload(count: int) -> Iterator[tuple[list[int], SamplingParams]]:
    rng = random.Random(0)
    for _ in range(count):
        yield _SHARED + list(rng.randbytes(rng.randint(*_OWN))), rng.choice(_PARAMS)


def _generate(llm: LLM, count: int) -> None:
    """All prompts and outputs exist at once."""
    prompts, params = zip(*_workload(count), strict=True)
    llm.generate(prompts, params, use_tqdm=False)


def _feed(llm: LLM, count: int) -> None:
    """Requests are made as the engine asks for them, and dropped when they finish."""
    engine = llm._engine
    for _ in engine.run(engine.processor.request(*each) for each in _workload(count)):
        pass


def _fresh_llm() -> LLM:
    llm = LLM.__new__(LLM)
    llm._engine = Engine(cast(Executor, _NoModel()), Tokenizer(None), Options())
    gc.collect()
    return llm


def measure(call: Callable[[LLM, int], None], count: int) -> results.Record:
    """Tracing allocations is slow, so memory has a run of its own."""
    llm, started = _fresh_llm(), time.process_time()
    call(llm, count)
    seconds, llm = time.process_time() - started, _fresh_llm()
    tracemalloc.start()
    call(llm, count)
    kept, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return {
        "requests": count,
        "microseconds each": round(1e6 * seconds / count),
        "peak bytes each": round(peak / count),
        "peak MB": peak / 1e6,
        "MB kept after": kept / 1e6,
    }


def main(most: int = 100_000, out: Path = Path("host")) -> None:
    """Writes `out`.json and `out`.md."""
    gc.freeze()  # or a call's time would depend on whether it meets a collection of all of PyTorch's objects
    counts = [count for count in (most // 100, most // 10, most) if count]
    calls = {"LLM.generate": _generate, "Engine.run": _feed}
    rows = [{"call": name} | measure(call, count) for name, call in calls.items() for count in counts]
    machine = f"{platform.machine()}, Python {platform.python_version()}"
    print(results.write(out, {"machine": machine, "rows": rows}, machine, results.table(rows)))


if __name__ == "__main__":
    typer.run(main)
