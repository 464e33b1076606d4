"""That the benchmark measures the right things. No test asserts a time."""

import json

import pytest
import torch
from support.tables import cells
from typer.testing import CliRunner

import torchweld
from torchweld._tools.bench import attention, kernels
from torchweld._tools.bench.kernels import check
from torchweld._tools.bench.results import COPY, EAGER, INDUCTOR, OURS, VLLM
from torchweld._tools.bench.rows import CASES, Workload
from torchweld._tools.cli import app


@pytest.mark.parametrize(
    "case", {(case.op, case.scales, case.code_dtype): case for case in CASES[::-1]}.values(), ids=lambda case: case.name
)
def test_every_kind_of_case_is_one_fusion(case):
    workload = Workload(case, torch.device("cpu"))
    report = torchweld.explain(workload, workload.inputs(3)[0])
    assert (len(report.fused), report.missed) == (1, [])


def test_wrong_results_are_caught_before_they_are_timed():
    workload = Workload(CASES[1], torch.device("cpu"))
    inputs = workload.inputs(32)[:1]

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
        with pytest.raises(ValueError, match=f"{name} is wrong on norm token 4096"):
            check(name, step, workload, inputs)


@pytest.mark.parametrize("name", ["attention decode static fp8 1 x 1024", "attention prefill group bf16 1 x 2048"])
def test_wrong_attention_is_caught_before_it_is_timed(name):
    (case,) = (case._replace(tokens=40, slots=50) for case in attention.CASES if case.name == name)
    workload = attention.Workload(case, torch.device("cpu"))
    operands = workload.make_input()
    workload.check(OURS, workload.ours, operands)
    with pytest.raises(ValueError, match="torchweld is wrong on attention"):
        workload.check(OURS, lambda qkv: workload.ours((qkv[0], qkv[2], qkv[2])), operands)


def test_results_are_summed_up_and_written_three_ways(tmp_path):
    rows = [
        ("a", 1, True, {OURS: 1.0, COPY: 0.5, EAGER: 0.1, INDUCTOR: 8.0, VLLM: 9.0}),
        ("a", 1024, True, {OURS: 10.0, COPY: 9.0, EAGER: 90.0, INDUCTOR: 30.0, VLLM: 20.0}),
        ("pad", 1024, False, {OURS: 10.0, COPY: 10.0, INDUCTOR: 5.0}),
        ("alone", 1024, True, {OURS: 10.0, COPY: 8.0}),
    ]
    rows = [dict(zip(("case", "tokens", "quantizes", "microseconds"), row, strict=True)) for row in rows]
    decode = {"case": "decode", "cache_bytes": 6_000_000, "microseconds": {OURS: 4.0, COPY: 3.0}}
    prefill = {"case": "prefill", "cache_bytes": 1, "microseconds": {OURS: 4.0}}
    kernels.write({"machine": "a GPU", "rows": rows, "attention": [decode, prefill]}, tmp_path)
    fields = json.loads((tmp_path / "kernels.json").read_text())
    assert list(fields["summary"].values()) == pytest.approx([4.0, 0.5, 0.8])
    assert fields["rows"][3]["microseconds"] == {OURS: 10.0, COPY: 8.0}
    assert fields["attention"] == [decode, prefill]
    lines = cells((tmp_path / "kernels.md").read_text())
    assert ["a", "1024", "10.00", "9.00", "90.00", "30.00", "20.00", "2.00", "90%"] in lines
    assert ["decode", "4.00", "3.00", "1.50", "75%"] in lines
    assert ["prefill", "4.00", "", "", ""] in lines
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


@pytest.mark.gpu
def test_the_command_runs_attention(tmp_path):
    arguments = ["--only", "decode token bf16 16 x 1024", "--output", str(tmp_path)]
    CliRunner().invoke(app, ["bench", "kernels", *arguments], catch_exceptions=False)
    row = json.loads((tmp_path / "kernels.json").read_text())["attention"][0]
    assert (set(row["microseconds"]), row["cache_bytes"]) == ({OURS, COPY, attention.PYTORCH}, 16 * 1024 * 8 * 128 * 4)
