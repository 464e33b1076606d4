"""That the model benchmark measures the right models, and reports what it measured. No test asserts a time."""

import copy
import json
from pathlib import Path

import pytest
import torch
import transformers
from support.checks import relative_error
from support.mixtures import EXPERTS, mixture
from support.models import tiny_decoder
from support.tables import cells
from typer.testing import CliRunner

import torchweld
from torchweld._checkpoint import files, formats, rounding
from torchweld._ir.formats import WeightFormat
from torchweld._tools.bench import memory, models, vllm_peer
from torchweld._tools.bench import model as benchmark
from torchweld._tools.bench.model import STOCK_8, STOCK_16
from torchweld._tools.cli import app

CPU = torch.device("cpu")
TOKENS = torch.arange(24)[None]
WEIGHT_ONLY = {
    "fp8-weights": ("fp8", 0),
    "int8-weights": ("int8", 0),
    "int4": ("int4", 128),
    "nvfp4": ("fp4", 16),
    "mxfp4": ("fp4", 32),
}


@pytest.fixture
def config_file(tmp_path):
    config = tiny_decoder(hidden_size=128, intermediate_size=256, head_dim=32, initializer_range=0.05).config
    config.to_json_file(tmp_path / "tiny.json")
    return str(tmp_path / "tiny.json")


def distance(model, other, device=CPU):
    logits, expected = (each(TOKENS.to(device)).logits.float() for each in (model, other))
    return float((logits - expected).norm() / expected.norm())


@pytest.mark.sweep(quant=["fp8-static", "fp8-block"])
@pytest.mark.parametrize("quant", [quant for quant in models.QUANTS if quant not in (*WEIGHT_ONLY, "none")])
def test_each_scheme_quantizes_the_same_random_model(config_file, quant):
    model, original = (models.load(config_file, True, 1, CPU) for _ in range(2))
    models.quantize(model, quant)
    static = [layer.input_scale is not None for layer in models.quant_linears(model).values()]
    assert static == [quant == "fp8-static"] * 7
    assert 0 < distance(model, original) < 0.15
    assert torchweld.explain(model, TOKENS).counts["matmul_group"] == 2


@pytest.mark.parametrize("quant", WEIGHT_ONLY)
def test_each_weight_only_scheme_is_the_one_that_vllm_is_given(config_file, quant):
    model, original = (models.load(config_file, True, 1, CPU) for _ in range(2))
    models.ensure_quantized(model, quant)
    config = copy.deepcopy(model.config)
    config.quantization_config = vllm_peer.QUANTIZATION_CONFIGS[quant]
    scheme = formats.take_recipe(files.resolve(config_file, may_be_config=True), config).scheme_of(["Linear"])
    assert scheme.format == WeightFormat(*WEIGHT_ONLY[quant])
    assert [layer.format for layer in models.quant_linears(model).values()] == [scheme.format] * 7
    for name, layer in models.quant_linears(model).items():
        assert 0 < relative_error(rounding.dequantized(layer), original.get_submodule(name).weight) < 0.15
    models.make_stock(widened := copy.deepcopy(model))
    assert not models.quant_linears(widened)
    assert distance(widened, model) < 0.02


def test_a_random_int4_checkpoint_loads(config_file, tmp_path):
    memory.write_int4(config_file, tmp_path / "int4")
    model = torchweld.load(tmp_path / "int4", device="cpu")
    assert [layer.format for layer in models.quant_linears(model).values()] == [WeightFormat("int4", 128)] * 21
    assert model(TOKENS).logits.isfinite().all()


@pytest.mark.parametrize("static", [False, True])
def test_the_peer_is_the_same_model_with_nothing_of_torchweld_but_attention(config_file, static, device):
    peer, original = (models.load(config_file, True, 1, torch.device(device)) for _ in range(2))
    models.make_stock(peer)
    models.quantize_in_plain_pytorch(peer, static)
    targets, scale_shapes = [], []

    def scaled_mm(codes, weight, scale, weight_scale, bias, out_dtype):
        """A CPU's own multiplies only with scales for whole tensors."""
        assert (codes.dtype, weight.dtype, bias) == (torch.float8_e4m3fn, torch.float8_e4m3fn, None)
        scale_shapes.append((scale.shape, weight_scale.numel() == weight.shape[1]))
        return (codes.float() @ weight.float() * scale * weight_scale).to(out_dtype)

    def watch(module, inputs):
        targets.extend(str(node.target) for node in module.graph.nodes)
        for node in module.graph.find_nodes(op="call_function", target=torch._scaled_mm):
            node.target = scaled_mm
        module.recompile()
        return module

    assert 0 < distance(torch.compile(peer, backend=watch, fullgraph=True), original, device) < 0.15
    assert scale_shapes == [((1, 1), False) if static else ((TOKENS.numel(), 1), True)] * 7
    assert [target for target in targets if "torchweld" in target] == ["torchweld.attention"]


def test_a_quantized_checkpoint_is_widened_for_its_16_bit_peer(config_file):
    widened, original = (models.load(config_file, True, 1, CPU) for _ in range(2))
    models.quantize(widened, "fp8-block")
    models.make_stock(widened)
    assert not models.quant_linears(widened)
    assert 0 < distance(widened, original) < 0.1


def test_the_plain_llama_has_the_shape_of_the_8b_config():
    stored = transformers.AutoConfig.from_pretrained(Path(__file__).parents[2] / "benchmarks/configs/llama-3.1-8b.json")
    assert models.plain_llama(torch.device("meta")).config.to_diff_dict() == stored.to_diff_dict()


def test_results_are_written_three_ways(tmp_path):
    def run(name, without, milliseconds, launches):
        decode = [{"batch": 16, "milliseconds": milliseconds, "least_bytes": 6 * 10**9}]
        costs = {"prefill_milliseconds": 30.0, "launches": launches, "peak_bytes": 10**10, "compile_seconds": 9.0}
        return {"contender": name, "without": without, "decode": decode, **costs}

    runs = [run("torchweld", None, 4.0, 100), run("torchweld", "matmul", 5.5, 130), run(STOCK_16, None, 8.0, 300)]
    setting = {"model": "a model", "machine": "a GPU", "workload": {"prompt_tokens": 1024, "prefill_tokens": 2048}}
    tables = benchmark.write({**setting, "copy_bytes_per_second": 3e12, "runs": runs}, tmp_path)
    assert ["torchweld", "4.00", "30.00", "100", "50%", "10.00", "9"] in cells(tables)
    assert [STOCK_16, "8.00", "30.00", "300", "25%", "10.00", "9"] in cells(tables)
    assert ["matmul", "1.50", "0.00", "30"] in cells(tables)
    (step,) = json.loads((tmp_path / "model.json").read_text())["runs"][2]["decode"]
    assert (step["share_of_limit"], step["tokens_per_second"]) == (0.25, 2000)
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
        models.load(str(tmp_path / "bad.json"), True, 1, CPU)


def test_a_mistyped_config_file_is_not_looked_up_on_the_hub(tmp_path):
    with pytest.raises(FileNotFoundError, match="is not a folder"):
        models.load(str(tmp_path / "none.json"), True, None, CPU)


@pytest.mark.gpu
@pytest.mark.parametrize("quant", ["int4", "nvfp4", "mxfp4"])
def test_the_command_times_four_bits(config_file, tmp_path, quant):
    sizes = ["--layers", "1", "--batch", "1", "--prompt-tokens", "20", "--prefill-tokens", "200"]
    arguments = [*sizes, "--quant", quant, "--no-peers", "--no-fusions", "--output", str(tmp_path)]
    CliRunner().invoke(app, ["bench", "model", config_file, *arguments], catch_exceptions=False)
    measured = json.loads((tmp_path / "model.json").read_text())
    assert quant in measured["model"]
    assert [run["fusions"]["rope_cache"] for run in measured["runs"]] == [1]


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


def test_experts_are_quantized_too_or_refused():
    models.ensure_quantized(model := mixture(), "fp8-block")
    assert model.get_submodule(EXPERTS).down_proj.weight.dtype == torch.float8_e4m3fn
    with pytest.raises(ValueError, match="--no-peers"):
        next(benchmark.runs(model, mixture, {}, fusions=False, peers=True))
    with pytest.raises(ValueError, match="fp8-static does not cover experts"):
        models.quantize(mixture(), "fp8-static")


@pytest.mark.parametrize(("kind", "quant"), [("qwen3_moe", "fp8-block"), ("gpt_oss", "mxfp4")])
def test_random_experts_are_drawn_in_their_format(kind, quant, tmp_path, monkeypatch):
    (original := mixture(kind)).config.to_json_file(file := tmp_path / "tiny.json")
    drawn = []
    monkeypatch.setattr(
        models, "_drawn", lambda *all, draw=models._drawn: drawn.append(draw(*all)) or copy.deepcopy(drawn[0])
    )
    model = models.load_quantized(str(file), quant, True, 1, CPU)
    assert len(drawn[0].get_submodule(EXPERTS).down_proj) == 1
    layer, deviation = model.get_submodule(EXPERTS), model.config.initializer_range
    assert layer.weight_shapes["gate_up_proj"] == original.get_submodule(EXPERTS).gate_up_proj.shape
    for stack in layer.stacks().values():
        first, last = (rounding.dequantized(stack.expert(index)) for index in (0, 3))
        assert float(last.std()) == pytest.approx(deviation, rel=0.1)
        assert relative_error(first, last) > 1
    assert len(models.quant_linears(model)) == (0 if quant == "mxfp4" else 4)
    assert model(TOKENS).logits.isfinite().all()
