"""The benchmarks that say where a step's time goes. No test asserts a measured time."""

from pathlib import Path

import pytest
from matplotlib.image import imread

from torchweld._tools.bench import gated_delta, invariance, models, race, race_plot, timeline, workloads
from torchweld._tools.bench.timeline import Launch
from torchweld._tools.bench.workloads import WORKLOADS, Step

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
LLAMA = str(BENCHMARKS / "configs/llama-3.1-8b.json")


def test_the_bound_counts_bytes_for_decode_and_arithmetic_for_prefill():
    model = models.without_weights(LLAMA, None)
    bounds = [race_plot.bound_milliseconds(model, WORKLOADS[name].step) for name in ("decode_1", "decode_64")]
    assert bounds == pytest.approx([2.72, 5.74], abs=0.005)
    linears, attention = 2 * 6.979e9 * 2048 / 1979e9, 32 * 4 * 4096 * 2048**2 / 2 / 989e9
    assert race_plot.bound_milliseconds(model, Step(1, 2048, 0)) == pytest.approx(linears + attention, rel=1e-3)


def test_the_published_race_can_be_drawn(tmp_path):
    race_plot.main(LLAMA, BENCHMARKS / "results/race.json", tmp_path / "race.png")
    assert imread(tmp_path / "race.png").std() > 0


def test_a_launch_that_waits_counts_from_the_end_of_the_one_before():
    launches = [Launch(10, 0, "matmul"), Launch(12, 1, "norm"), Launch(30, 15, "matmul")]
    assert timeline.microseconds(launches) == {"matmul": 25, "idle": 3, "norm": 2}


@pytest.mark.gpu
def test_a_step_and_a_whole_call_are_profiled(llama_folder, monkeypatch):
    step = workloads.Workload(None, "ms a step", step=Step(2, 1, 20))
    monkeypatch.setitem(WORKLOADS, "step", step)
    monkeypatch.setitem(WORKLOADS, "call", workloads.Workload(lambda client: client.seconds([[1]], [3]), "ms"))
    setup = race.Setup(str(llama_folder), "fp8", 0.01)
    times = timeline.measure(setup.load(), setup, ["step,call"])["µs"]
    assert [{"torchweld_sample", "torchweld_matmul", "idle"} <= each.keys() for each in times.values()] == [True] * 2


def test_invariance_is_timed_on_and_off(llama_folder, monkeypatch):
    loaded = []

    def load(setup, own=race.Setup.load, **options):
        loaded.append(options)
        return own(setup, **options)

    monkeypatch.setattr(race.Setup, "load", load)
    monkeypatch.setattr("torchweld._engine.runner.choose_backend", lambda *_: None)
    monkeypatch.setattr(workloads, "PROMPT_TOKENS", 5)
    monkeypatch.setitem(WORKLOADS, "tiny", workloads.Workload(lambda client: client.seconds([[1]], [2]), "ms"))
    (row,) = invariance.measure(race.Setup(str(llama_folder), "fp8", 0.01), ["tiny"])
    assert loaded == [{"batch_invariant": False}, {"batch_invariant": True}]
    assert row["of the usual speed"] == row["usual"] / row["batch_invariant"]


def test_the_layer_that_races_fla_runs():
    value = gated_delta.gated_delta(gated_delta._layer(2, 3), eps=1e-6)
    assert value.shape == (6, 4096)
    assert value.isfinite().all()
    assert value.abs().sum(1).all()
