"""Times all-reduce + add + RMSNorm + per-token FP8 on several GPUs: fused, and as NCCL with a separate norm."""

import json
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from torchweld._compiler.backend import backend, isolation
from torchweld._tools.bench import markdown, timing
from torchweld._tools.bench.cases import Case, Outputs, Step, Workload, WrongResult
from torchweld.distributed import all_reduce

INDUCTOR, SEPARATE, KERNEL, AUTO = "NCCL + Inductor", "NCCL + row kernel", "fused kernel", "auto"
_SETTINGS: dict[str, dict[str, Any]] = {
    INDUCTOR: {},
    SEPARATE: {"backend": backend, "options": {"torchweld.disable": ["all_reduce_norm"]}},
    KERNEL: {"backend": backend, "options": {"torchweld.all_reduce": "kernel"}},
    AUTO: {"backend": backend, "options": {"torchweld.all_reduce": "auto"}},
}
_TOLERANCE = 0.06  # NCCL rounds after each rank. Over 8, the codes that this moves add up to some 3%.

Results = dict[str, Any]  # as in the JSON file
Timer = Callable[[Step, Sequence[Tensor]], float]


def on_gpus(ranks: int, token_counts: Sequence[int], width: int) -> Results:
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_rank_main, (ranks, token_counts, width, Path(folder)), ranks)
        return json.loads((Path(folder) / "results").read_text())


def _rank_main(rank: int, ranks: int, token_counts: Sequence[int], width: int, folder: Path) -> None:
    torch.cuda.set_device(device := torch.device("cuda", rank))
    dist.init_process_group("nccl", store=dist.FileStore(str(folder / "store"), ranks), rank=rank, world_size=ranks)
    results = measure(token_counts, width, device, timing.microseconds)
    if rank == 0:
        (folder / "results").write_text(json.dumps(results))
    dist.destroy_process_group()


@torch.no_grad()
def measure(token_counts: Sequence[int], width: int, device: torch.device, timer: Timer) -> Results:
    """Every rank of the default group calls it. A time is that of the slowest."""
    torch.manual_seed(0)
    workload = Workload(Case("norm", "token", width), device)
    torch.manual_seed(dist.get_rank())

    def layer(pair: Tensor) -> Outputs:
        return workload((all_reduce(pair[0]), pair[1]))  # type: ignore[arg-type]

    steps = {
        name: torch.compile(isolation.fresh_copy(layer), fullgraph=True, dynamic=False, **settings)
        for name, settings in _SETTINGS.items()
    }
    rows, obstacle = [], None
    for tokens in token_counts:
        first = workload.make_input(tokens)
        inputs = [first, *(workload.make_input(tokens) for _ in range(timing.calls_per_replay(first.nbytes) - 1))]
        expected, times = workload.dequantized(layer(first)), {}
        with isolation.allowing_graphs(len(token_counts) + 1):
            for name, step in steps.items():
                try:
                    actual = workload.dequantized(step(first))
                except ValueError as error:  # on every rank
                    if name != KERNEL:
                        raise
                    obstacle = str(error)
                    continue
                if not (distance := (actual - expected).norm() / expected.norm()) < _TOLERANCE:
                    raise WrongResult(f"{name} is wrong at {tokens} tokens: relative error {distance:.3g}")
                slowest = torch.tensor(timer(step, inputs), device=device)
                dist.all_reduce(slowest, dist.ReduceOp.MAX)
                times[name] = float(slowest)
        rows.append({"tokens": tokens, "bytes": first[0].nbytes, "microseconds": times})
    return {"ranks": dist.get_world_size(), "width": width, "no_kernel": obstacle, "rows": rows}


def write(results: Results, machine: str, folder: Path) -> str:
    """Returns the table."""
    lines = [["tokens", "kB", *_SETTINGS, "auto over best NCCL"]]
    for row in results["rows"]:
        times = row["microseconds"]
        cells = [f"{times[name]:.1f}" if name in times else "" for name in _SETTINGS]
        gain = min(times[INDUCTOR], times[SEPARATE]) / times[AUTO]
        lines.append([str(row["tokens"]), f"{row['bytes'] / 1000:.0f}", *cells, f"{gain:.2f}"])
    heading = f"Microseconds a call, for rows of {results['width']} on {results['ranks']} x {machine}."
    parts = (heading, "\n".join(markdown.table(*lines)), results["no_kernel"])
    text = "\n\n".join(filter(None, parts)) + "\n"
    (folder / "all-reduce.json").write_text(json.dumps({"machine": machine, **results}, indent=2) + "\n", "utf-8")
    (folder / "all-reduce.md").write_text(text, "utf-8")
    return text
