"""Runs the kernel benchmark: checks each contender's results, then times it."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from torchweld._compiler.backend import isolation
from torchweld._tools.bench import contenders, timing
from torchweld._tools.bench.cases import Case, Step, Workload, WrongResult
from torchweld._tools.bench.contenders import COPY, EAGER, INDUCTOR, OURS, TUNED, VLLM
from torchweld._tools.bench.results import Row

_FEWEST_VALUES_CHECKED = 100_000
_PEER_TOLERANCE = 0.03  # peers skip roundings, which moves a few codes in a hundred by a step


def measure(case: Case, token_counts: Sequence[int], peers: Sequence[str]) -> Iterator[Row]:
    workload = Workload(case, torch.device("cuda"))
    steps = {OURS: contenders.ours(workload), COPY: contenders.same_bytes(workload)}
    makers: dict[str, Callable[[], Step]] = {
        EAGER: lambda: workload,
        INDUCTOR: lambda: contenders.inductor(workload, tuned=False),
        TUNED: lambda: contenders.inductor(workload, tuned=True),
        VLLM: lambda: contenders.vllm(workload),
    }
    steps |= {name: makers[name]() for name in peers if case.has_peers}
    for tokens in token_counts:
        first = workload.make_input(tokens)
        inputs = [first, *(workload.make_input(tokens) for _ in range(timing.calls_per_replay(first.nbytes) - 1))]
        times = {}
        with isolation.allowing_graphs(len(token_counts) + 1), torch.no_grad():
            for name, step in steps.items():
                check(name, step, workload, inputs)
                times[name] = timing.microseconds(step, inputs)
        yield Row(case.name, tokens, case.scales != "pad", times)


def check(name: str, step: Step, workload: Workload, inputs: Sequence[Tensor]) -> None:
    """Holds ours to the contract of docs/numbers.md, and a peer to a loose tolerance."""
    values = different = 0
    for pair in inputs:
        expected, actual = workload(pair), step(pair.clone())
        if name == COPY:
            return
        error = (workload.dequantized(actual) - (wanted := workload.dequantized(expected))).norm() / wanted.norm()
        same_sum = "residual" not in expected or torch.equal(actual["residual"], expected["residual"])
        if not (same_sum and error < _PEER_TOLERANCE):
            raise WrongResult(
                f"{name} is wrong on {workload.case.name}: relative error {error:.3g}, same sum {same_sum}"
            )
        result = "codes" if "codes" in expected else "padded"
        values += expected[result].numel()
        different += int((actual[result].float() != expected[result].float()).sum())
        if name != OURS or values >= _FEWEST_VALUES_CHECKED:
            break
    if name == OURS and different > values / 1000:
        raise WrongResult(f"{name} is wrong on {workload.case.name}: {different} of {values} values differ from eager")
