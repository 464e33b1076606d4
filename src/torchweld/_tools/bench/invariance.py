"""Times workloads of the race with `batch_invariant` and without."""

from pathlib import Path

import typer

from torchweld._tools.bench import models, race, results, workloads
from torchweld._tools.bench.workloads import WORKLOADS


def _figures(setup: race.Setup, names: list[str], batch_invariant: bool) -> dict[str, float]:
    client = setup.client_of(setup.load(batch_invariant=batch_invariant))
    client.seconds([[1] * workloads.PROMPT_TOKENS], [workloads.FEW_TOKENS])
    return {name: WORKLOADS[name].measure(client) for name in names}


def measure(setup: race.Setup, names: list[str]) -> list[results.Record]:
    usual, invariant = (_figures(setup, names, each) for each in (False, True))
    return [
        {"workload": name, "unit": WORKLOADS[name].unit, "usual": usual[name], "batch_invariant": invariant[name]}
        | {"of the usual speed": WORKLOADS[name].speedup(invariant[name], usual[name])}
        for name in names
    ]


def main(
    model: str,
    quant: str = "fp8",
    kv: float = 20,
    workload: str = "decode_1,prefill_2k,mixed",
    output: Path = Path("bench-results"),
) -> None:
    output.mkdir(parents=True, exist_ok=True)
    rows = measure(race.Setup(model, quant, kv), workloads.choose([workload]))
    measured = {"machine": results.machine(), "model": models.title(model, quant, None), "kv_gb": kv, "workloads": rows}
    print(results.write(output / "invariance", measured, results.table(rows)))


if __name__ == "__main__":
    typer.run(main)
