"""The benchmark of live models measures each of its figures."""

from support.live import live, slow_paths

from torchweld._tools.bench import live as bench


def test_it_times_the_fast_paths(monkeypatch, caplog):
    for name, value in {"_PROMPT_TOKENS": 5, "FEW_TOKENS": 1, "MANY_TOKENS": 2, "_REPEATS": 1}.items():
        monkeypatch.setattr(bench, name, value)
    monkeypatch.setattr("torchweld._engine.runner.choose_backend", lambda *_: None)
    measured = bench.measure(lambda: live(num_hidden_layers=1).bfloat16())
    assert len({(row["weights"], row["batch"], row["sampling"]) for row in measured["decode"]}) == 8
    assert measured["upkeep"]["update_weights, ms"] > 0
    assert not slow_paths(caplog)
