"""That the compile benchmark follows its method, and reports what it measured. No test asserts a time."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.processes import torchweld_command
from support.tables import cells

from torchweld._tools.bench import compile as benchmark
from torchweld._tools.bench import timing
from torchweld._tools.cli import bench

LENGTHS = [16, 128, 512, 2048]


@pytest.fixture
def forwards(monkeypatch):
    """Each forward's (scheme, contender, tokens), from stand-ins whose time is their token count or twice that."""
    calls = []

    def models(scheme, name):
        def compiled(tokens, use_cache):
            calls.append((scheme, name, tokens.shape[1]))
            return (torch.full((1,), 1.5 if (scheme, name) == ("bf16", "torchweld") else 1.02),)

        return lambda tokens, use_cache: (torch.ones(1),), compiled

    def clock(call, tokens, **options):
        call(tokens, **options)
        return float(tokens.shape[1] * (2 if calls[-1][1] == "Inductor" else 1))

    with ThreadPoolExecutor(1) as pool:
        monkeypatch.setattr(benchmark, "ProcessPoolExecutor", lambda *_: pool)
        monkeypatch.setattr(benchmark, "_models", models)
        monkeypatch.setattr(benchmark, "_host_microseconds", lambda counts, with_residual: float(len(set(counts))))
        monkeypatch.setattr(timing, "wall_milliseconds", clock)
        monkeypatch.setattr(bench, "_start", lambda output: {"machine": "a GPU"})
        yield calls


def test_all_compile_before_they_take_turns(forwards):
    benchmark.measure()
    known = [[count] * 30 for count in LENGTHS]
    order = [(scheme, name) for scheme in ("fp8", "bf16") for name in ("Inductor", "torchweld")]
    phases = [LENGTHS * 2, *(counts for turn in range(5) for counts in (*known, range(129 + turn, 229, 5)))]
    assert forwards == [(*key, count) for counts in phases for key in order for count in counts]


def test_a_wrong_output_fails_the_command_and_keeps_its_results(forwards, tmp_path):
    result = torchweld_command("bench", "compile", "--output", tmp_path)
    assert (result.exit_code, "in bf16" in result.stderr, "in fp8" in result.stderr) == (3, True, False)
    lines = cells((tmp_path / "compile.md").read_text())
    assert ["torchweld, bf16", "16.00", "128.00", "512.00", "2048.00", "178.50", "3", "50.0%"] in lines
    assert ["speed-up, fp8", *["2.00"] * 5, "", ""] in lines
    assert ["residual", "1.00", "1.00", "1.00", "900.00"] in lines
    runs = json.loads((tmp_path / "compile.json").read_text())["forward"]
    assert runs["fp8"]["Inductor"]["milliseconds"]["16"] == [32] * 5


@pytest.mark.parametrize("with_residual", [False, True])
def test_the_queue_is_drained_between_eager_calls(monkeypatch, with_residual):
    events = []

    def op(x, weight, eps, dtype, residual):
        events.append((x.shape, residual is not None))

    monkeypatch.setattr(benchmark.ops, "rms_norm_dynamic_per_token_quant", op)
    monkeypatch.setattr(timing, "synchronize", lambda: events.append("drain"))
    benchmark._host_microseconds([2] * 200, with_residual)
    assert events == ["drain", *[((2, 4096), with_residual)] * 100] * 2
