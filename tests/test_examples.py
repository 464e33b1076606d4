"""The scripts in examples/ run on a small real model."""

import re
import runpy
from pathlib import Path

import pytest
from support.live import slow_paths

pytestmark = pytest.mark.hub


@pytest.fixture
def run(monkeypatch, capsys, caplog):
    def lines(name, *arguments):
        script = str(Path(__file__).parent.parent / "examples" / name)
        monkeypatch.setattr("sys.argv", [script, *arguments])
        runpy.run_path(script, run_name="__main__")
        assert not slow_paths(caplog)
        return capsys.readouterr().out.splitlines()

    return lines


def test_fast_generate(run):
    assert [line.partition("): ")[2] for line in run("fast_generate.py")] == ["The capital of France is Paris."] * 3


def test_rollout_and_update(run):
    steps = [re.findall(r"\d+\.\d+", line) for line in run("rollout_and_update.py", "--steps", "2")]
    assert len(steps) == 2
    assert 0 < float(steps[0][0]) < 1  # or the first step would teach nothing
    assert all(float(difference) < 0.001 for _, difference in steps)


def test_lm_eval(run):
    scores = dict(re.findall(r"(\w+) \{'acc,none': ([\d.]+)\}", "\n".join(run("run_lm_eval.py"))))
    assert float(scores["choose"]) == 1
    assert float(scores["write"]) >= 0.75
