"""That the model benchmark measures the right models, and reports what it measured. No test asserts a time."""

import json

import pytest
import torch
from support.models import tiny_decoder
from typer.testing import CliRunner

import torchweld
from torchweld._tools.bench import model_results, models
from torchweld._tools.bench.model import Subject
from torchweld._tools.bench.model_results import STOCK_8, STOCK_16, Decode, Results, Run, Workload
from torchweld._tools.cli import app

CPU = torch.device("cpu")
TOKENS = torch.arange(24)[None]


@pytest.fixture
def config_file(tmp_path):
    config = tiny_decoder(hidden_size=128, intermediate_size=256, head_dim=32, initializer_range=0.05).config
    config.to_json_file(tmp_path / "tiny.json")
    return str(tmp_path / "tiny.json")


def distance(model, other, device=CPU):
    logits, expected = (each(TOKENS.to(device)).logits.float() for each in (model, other))
    return float((logits - expected).norm() / expected.norm())


@pytest.mark.parametrize("quant", models.QUANTS)
def test_each_scheme_quantizes_the_same_random_model(config_file, quant):
    subject = Subject(config_file, quant, True, 2, CPU)
    model = subject.quantized()
    assert sum(isinstance(layer, torchweld.nn.QuantLinear) for layer in model.modules()) == 2 * 7
    assert models.has_static_scales(model) == (quant == "fp8-static")
    assert 0 < distance(model, subject.as_stored()) < 0.15
    assert torchweld.explain(model, TOKENS).counts["matmul_group"] == 2 * 2


@pytest.mark.parametrize("static", [False, True])
def test_the_peer_is_the_same_model_with_nothing_of_torchweld(config_file, static, device):
    subject = Subject(config_file, None, True, 2, torch.device(device))
    peer = subject.for_stock(in_fp8=True, static=static)
    targets = []

    def watch(module, inputs):
        targets.extend(str(node.target) for node in module.graph.nodes)
        return module

    if static or device == "cuda":  # a CPU multiplies only with scales for whole tensors
        assert 0 < distance(torch.compile(peer, backend=watch), subject.as_stored(), device) < 0.15
        assert sum("_scaled_mm" in target for target in targets) == 2 * 7
    assert not any("torchweld" in target for target in targets)
    assert peer.config._attn_implementation == "sdpa"


def test_a_quantized_checkpoint_is_widened_for_its_16_bit_peer(config_file):
    subject = Subject(config_file, "fp8-block", True, 2, CPU)
    models.dequantize(widened := subject.quantized())
    assert not models.is_quantized(widened)
    assert 0 < distance(widened, subject.as_stored()) < 0.1


def test_results_are_written_three_ways(tmp_path):
    def run(name, without, milliseconds, launches):
        return Run(name, without, [Decode(16, milliseconds, 6 * 10**9)], 30.0, launches, 10**10, 9.0, {"matmul": 7})

    runs = [run("torchweld", None, 4.0, 100), run("torchweld", "matmul", 5.5, 130), run(STOCK_16, None, 8.0, 300)]
    tables = model_results.write(Results("a model", "a GPU", 3e12, Workload([16], 1024, 2048), runs), tmp_path)
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in tables.splitlines()]
    assert ["torchweld", "16", "4.00", "4,000", "50%"] in rows
    assert [STOCK_16, "30.0", "300", "10.0", "9"] in rows
    assert ["matmul", "+1.50", "+30", "+0.0"] in rows
    fields = json.loads((tmp_path / "model.json").read_text())
    assert fields["runs"][2]["decode"][0]["share_of_limit"] == 0.25
    assert (tmp_path / "model.md").read_text() == tables
    assert (tmp_path / "model.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([], "needs a GPU"), (["--quant", "fp4"], "choose from fp8"), (["--layers", "2"], "--random-weights")],
)
def test_the_command_explains_what_it_lacks(monkeypatch, llama_folder, arguments, message):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    result = CliRunner().invoke(app, ["bench", "model", str(llama_folder), *arguments])
    assert (result.exit_code, message in result.stderr) == (1, True)


@pytest.mark.parametrize("field", [{"num_key_value_heads": 0}, {"intermediate_size": -1}])
def test_an_impossible_config_is_an_error(field, tmp_path):
    (tmp_path / "bad.json").write_text(json.dumps({"model_type": "llama", **field}))
    with pytest.raises(ValueError, match=r"bad\.json"):
        Subject(str(tmp_path / "bad.json"), None, True, 1, CPU).as_stored()


def test_a_mistyped_config_file_is_not_looked_up_on_the_hub(tmp_path):
    with pytest.raises(FileNotFoundError, match="is not a folder"):
        Subject(str(tmp_path / "none.json"), None, True, None, CPU).as_stored()


@pytest.mark.gpu
@pytest.mark.parametrize("others", ["--no-peers", "--no-fusions"])
def test_the_command_runs(config_file, tmp_path, others):
    arguments = ["--layers", "1", "--batch", "1", "--prompt-tokens", "20", "--prefill-tokens", "200", others]
    CliRunner().invoke(
        app, ["bench", "model", config_file, *arguments, "--output", str(tmp_path)], catch_exceptions=False
    )
    whole, *rest = json.loads((tmp_path / "model.json").read_text())["runs"]
    assert whole["fusions"]["rope_cache"] == 1
    if others == "--no-fusions":
        assert [(run["contender"], run["fusions"]) for run in rest] == [(STOCK_16, {}), (STOCK_8, {})]
    else:
        assert {run["without"] for run in rest} == set(whole["fusions"])
        assert not any(run["without"] in run["fusions"] for run in rest)
