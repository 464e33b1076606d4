"""That the benchmark measures the right things. No test asserts a time."""

import json

import pytest
import torch
from typer.testing import CliRunner

import torchweld
from torchweld._bench import results
from torchweld._bench.cases import CASES, Workload
from torchweld._bench.contenders import COPY, EAGER, INDUCTOR, OURS, VLLM
from torchweld._bench.kernels import WrongResult, check
from torchweld._cli import app


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_every_case_is_one_fusion(case):
    workload = Workload(case, torch.device("cpu"))
    report = torchweld.explain(workload, workload.make_input(3))
    assert (len(report.fused), report.missed) == (1, [])


def test_wrong_results_are_caught_before_they_are_timed():
    workload = Workload(CASES[1], torch.device("cpu"))
    inputs = [workload.make_input(32)]

    def spoiled(name, spoil):
        return lambda pair: {**(outputs := workload(pair)), name: spoil(outputs[name])}

    def one_in_a_hundred(codes):
        codes.view(torch.uint8)[:, ::50] &= 0xFE
        return codes

    check(OURS, workload, workload, inputs)
    check(VLLM, spoiled("codes", one_in_a_hundred), workload, inputs)
    for name, step in [
        (OURS, spoiled("codes", one_in_a_hundred)),
        (VLLM, spoiled("scales", lambda scales: scales * 1.1)),
        (VLLM, spoiled("residual", torch.zeros_like)),
    ]:
        with pytest.raises(WrongResult, match=f"{name} is wrong on norm token 4096"):
            check(name, step, workload, inputs)


def test_results_are_summed_up_and_written_three_ways(tmp_path):
    rows = [
        results.Row("a", 1, True, {OURS: 1.0, COPY: 0.5, EAGER: 0.1, INDUCTOR: 8.0, VLLM: 9.0}),
        results.Row("a", 1024, True, {OURS: 10.0, COPY: 9.0, EAGER: 90.0, INDUCTOR: 30.0, VLLM: 20.0}),
        results.Row("pad", 1024, False, {OURS: 10.0, COPY: 10.0, INDUCTOR: 5.0}),
        results.Row("alone", 1024, True, {OURS: 10.0, COPY: 8.0}),
    ]
    results.write(rows, "a GPU", tmp_path)
    fields = json.loads((tmp_path / "kernels.json").read_text())
    assert list(fields["summary"].values()) == pytest.approx([4.0, 0.5, 0.8])
    assert fields["rows"][3]["microseconds"] == {OURS: 10.0, COPY: 8.0}
    assert (tmp_path / "kernels.md").read_text().count("\n|") == 2 + len(rows)
    assert (tmp_path / "kernels.png").read_bytes().startswith(b"\x89PNG")


def test_the_command_explains_what_it_lacks(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    for arguments, message in ([], "needs a GPU"), (["--only", "matmul"], "the cases are: norm static 4096"):
        result = CliRunner().invoke(app, ["bench", "kernels", *arguments])
        assert (result.exit_code, message in result.stderr) == (1, True)


@pytest.mark.gpu
def test_the_command_runs(tmp_path):
    arguments = ["--only", "silu static 14336", "--tokens", "8", "--output", str(tmp_path)]
    result = CliRunner().invoke(app, ["bench", "kernels", *arguments], catch_exceptions=False)
    (row,) = json.loads((tmp_path / "kernels.json").read_text())["rows"]
    assert set(row["microseconds"]) == {OURS, COPY, EAGER, INDUCTOR, "tuned Inductor"}
    assert "silu static 14336" in result.stdout
