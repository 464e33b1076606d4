"""That the benchmarks of a diffusion step and of an encoder follow their method. No test asserts a time."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.processes import torchweld_command
from support.tables import cells

from torchweld import quantize_
from torchweld._compiler.backend import entry
from torchweld._compiler.report import collecting
from torchweld._tools.bench import results, step, step_models, timing
from torchweld._tools.cli import bench

SMALL = {"diffusers": step_models.Flux(6, 1, 64, 8, 2), "transformers": step_models.ModernBert(5, 2, 140, 2, 96)}


@pytest.fixture
def outputs(monkeypatch):
    """Of stand-ins whose time is their contender's place in the list, counted from the end."""
    values = {"bf16": 1.0, "torchao": 1.04, "torchweld": 1.05}

    def stand_in(workload, name, disabled):
        return lambda: torch.full((2,), values[name])

    with ThreadPoolExecutor(1) as pool:
        monkeypatch.setattr(pool, "shutdown", lambda wait: None)
        monkeypatch.setattr(step, "ProcessPoolExecutor", lambda *_: pool)
        monkeypatch.setattr(step, "_step", stand_in)
        monkeypatch.setattr(step, "_milliseconds", lambda _, name, __: 3.0 - step.CONTENDERS.index(name))
        kernels = {"nvjet_sm90": 2.0, "triton_poi_fused_attention": 0.5, "torchweld_act_quant": 0.25}
        monkeypatch.setattr(step, "_kernel_milliseconds", lambda *_: kernels)
        monkeypatch.setattr(bench, "_start", lambda output: {"machine": "a GPU"})
        monkeypatch.setattr(bench.importlib.util, "find_spec", lambda name: name != "diffusers" or None)
        yield values


def test_the_tables(outputs, tmp_path):
    assert torchweld_command("bench", "encoder", "--layers", 2, "--output", tmp_path).exit_code == 0
    lines = cells((tmp_path / "encoder.md").read_text())
    assert ["torchao", "2.00", "2.00", "4.0%", "0"] in lines
    assert ["torchweld", "0.50", "0.00", "2.00", "0.25", "0.00"] in lines
    assert json.loads((tmp_path / "encoder.json").read_text())["model"].endswith("32 x 512 tokens, 2 layers")


@pytest.mark.parametrize(
    ("name", "value", "message"), [("torchweld", 1.2, "20.0% from"), ("torchao", "", "did not run")]
)
def test_a_wrong_or_broken_contender_fails_the_command_and_keeps_the_results(name, value, message, outputs, tmp_path):
    outputs[name] = value
    result = torchweld_command("bench", "encoder", "--output", tmp_path)
    assert (result.exit_code, message in result.stderr) == (3, True)
    assert ["bf16", "3.00", "3.00", "0.0%", "0"] in cells((tmp_path / "encoder.md").read_text())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["encoder", "--contender", "eager"], "choose from bf16, torchao, torchweld"),
        (["encoder", "--disable", "rope"], "unknown fusion 'rope'"),
        (["diffusion"], "pip install diffusers"),
    ],
)
def test_bad_arguments(arguments, message, outputs):
    result = torchweld_command("bench", *arguments)
    assert (result.exit_code, message in result.stderr) == (1, True)


@pytest.mark.full
@pytest.mark.parametrize("library", SMALL)
@torch.no_grad()
def test_blocks_share_their_graphs_and_contenders_their_weights(library):
    pytest.importorskip(library)
    graphs = []

    def backend(module, inputs):
        graphs.append(module)
        return entry.uncompiled(module, inputs)

    def forward(prepare):
        torch.manual_seed(0)
        return SMALL[library].build(prepare)()

    with collecting() as report:
        actual = forward(lambda block: quantize_(block, "fp8").compile(backend=backend, fullgraph=True, dynamic=False))
    expected = {"diffusers": (3, 3), "transformers": (1, 5)}[library]  # the encoder is compiled whole
    assert (len(graphs), report.counts["rope_cache"], report.missed) == (*expected, [])
    assert 0 < results.distance(actual, forward(lambda block: None)) < 0.1


@pytest.mark.full
def test_a_contender_is_compiled_timed_and_profiled_in_its_own_process():
    measured = step.measure(step_models.ModernBert(1, 2, 140, 2, 96), ["bf16", "torchweld"])
    ours = measured["runs"]["torchweld"]
    assert (step.failures(measured), len(ours["milliseconds"])) == ([], 5)
    assert ours["distance_from_bf16"] > 0
    assert any("torchweld_rope" in name for name in ours["kernels"]) == (timing.DEVICE.type == "cuda")
