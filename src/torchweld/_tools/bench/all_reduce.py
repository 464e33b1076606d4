"""Times all-reduce + add + RMSNorm + per-token FP8 on several GPUs: fused, and as NCCL with a separate norm."""

from collections.abc import Sequence
from pathlib import Path

import torch
import torch.distributed as dist

from torchweld._compiler.backend import backend, isolation
from torchweld._tools.bench import results, rows, timing
from torchweld._tools.bench.results import Record, require_close
from torchweld.distributed import all_reduce

INDUCTOR, SEPARATE, KERNEL, AUTO = "NCCL + Inductor", "NCCL + row kernel", "fused kernel", "auto"
_SETTINGS: dict[str, Record] = {
    INDUCTOR: {},
    SEPARATE: {"backend": backend, "options": {"torchweld.disable": ["all_reduce_norm"]}},
    KERNEL: {"backend": backend, "options": {"torchweld.all_reduce": "kernel"}},
    AUTO: {"backend": backend, "options": {"torchweld.all_reduce": "auto"}},
}
_TOLERANCE = 0.06  # NCCL rounds after each rank. Over 8, the codes that this moves add up to some 3%.


def run_rank(rank: int, ranks: int, store: str, tokens: Sequence[int], width: int, machine: str, folder: Path) -> None:
    torch.cuda.set_device(device := torch.device("cuda", rank))
    files = dist.FileStore(f"{store}/store", ranks)
    dist.init_process_group("nccl", store=files, rank=rank, world_size=ranks, device_id=device)
    measured = measure(tokens, width, device)
    if rank == 0:
        print(write({"machine": machine, **measured}, folder))
    dist.destroy_process_group()


@torch.no_grad()
def measure(token_counts: Sequence[int], width: int, device: torch.device) -> Record:
    """Each contender's time on the slowest rank. Every rank of the default group calls it."""
    torch.manual_seed(0)
    workload = rows.Workload(rows.Case("norm", "token", width), device)
    torch.manual_seed(dist.get_rank())

    def layer(pair: torch.Tensor) -> rows.Outputs:
        return workload((all_reduce(pair[0]), pair[1]))  # type: ignore[arg-type]

    steps = {name: rows.compiled(layer, **settings) for name, settings in _SETTINGS.items()}
    lines, obstacle = [], None
    for tokens in token_counts:
        inputs, times = workload.inputs(tokens), {}
        expected = workload.dequantized(layer(inputs[0]))
        with isolation.allowing_graphs(len(token_counts) + 1):
            for name, step in steps.items():
                try:
                    actual = workload.dequantized(step(inputs[0]))
                except ValueError as error:  # on every rank
                    if name != KERNEL:
                        raise
                    obstacle = str(error)
                    continue
                require_close(name, f"{tokens} tokens", actual, expected, _TOLERANCE)
                slowest = torch.tensor(timing.microseconds(step, inputs), device=device)
                dist.all_reduce(slowest, dist.ReduceOp.MAX)
                times[name] = float(slowest)
        lines.append({"tokens": tokens, "bytes": inputs[0][0].nbytes, "microseconds": times})
    return {"ranks": dist.get_world_size(), "width": width, "no_kernel": obstacle, "rows": lines}


def write(measured: Record, folder: Path) -> str:
    """Writes all-reduce.md and .json, and returns the Markdown."""
    lines = []
    for row in measured["rows"]:
        times = dict.fromkeys(_SETTINGS, "") | row["microseconds"]
        gain = min(times[INDUCTOR], times[SEPARATE]) / times[AUTO]
        lines.append({"tokens": row["tokens"], "kB": round(row["bytes"] / 1000), **times, "auto over best NCCL": gain})
    heading = "Microseconds a call, for rows of {width} on {ranks} x {machine}.".format_map(measured)
    return results.write(folder / "all-reduce", measured, heading, results.table(lines), measured["no_kernel"])
