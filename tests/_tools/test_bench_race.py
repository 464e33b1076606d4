"""That the race gives both engines the same work, and keeps what it measured. No test asserts a time."""

import functools
import json
import os
import select
import shlex
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support import fake_vllm
from support.mixtures import mixture
from support.tables import cells
from typer.testing import CliRunner

from torchweld._tools.bench import race, routing, vllm_child, vllm_peer, workloads
from torchweld._tools.bench.models import QUANTS, load_quantized
from torchweld._tools.cli import app, bench

CONFIG = str(Path(__file__).parents[2] / "benchmarks/configs/llama-3.1-8b.json")
SETUP = race.Setup(CONFIG, kv_gb=20, layers=2)


class FakeLLM:
    def __init__(self):
        self.calls = []
        self.stats = SimpleNamespace(prompt_tokens=0, cached_tokens=0, computed_tokens=0, steps=0, preemptions=0)

    def reset_prefix_cache(self):
        self.calls.append({"called": "reset_prefix_cache"})

    def generate(self, prompts, params, use_tqdm):
        self.calls.append({"prompts": prompts})
        self.stats.prompt_tokens += sum(map(len, prompts))
        return [SimpleNamespace(outputs=[SimpleNamespace(token_ids=[0] * each.max_tokens)]) for each in params]


@pytest.fixture
def python(tmp_path):
    """A wrapper script, as for a vLLM that is only unpacked. An empty torch is quick to import."""
    (site := tmp_path / "site").mkdir()
    shutil.copy(fake_vllm.__file__, site / "vllm.py")
    (site / "torch.py").write_text("__version__ = '0.1'")
    wrapper = tmp_path / "python"
    wrapper.write_text(f'#!/bin/sh\nPYTHONPATH={shlex.quote(str(site))} {shlex.quote(sys.executable)} "$@"\n')
    wrapper.chmod(0o755)
    return str(wrapper)


def heard(folder):
    return [json.loads(line) for line in (folder / "vllm.log").read_text().splitlines() if line.startswith("{")]


def saved(folder):
    return json.loads((folder / "race.json").read_text())


@pytest.mark.parametrize(
    ("name", "calls", "tokens_in", "tokens_out", "figure"),
    [
        ("decode_16", 7, 7 * 16 * 1024, 16 * 440, 2),
        ("decode_256", 7, 7 * 256 * 128, 256 * 440, 2),
        ("prefill_16k", 9, 9 * 16384, 9, 1002),
        ("mixed", 1, 214_308, 227_720, 227_720 / 3.048),
        ("short", 1, 127_589, 8000, 2000 / 1.008),
        ("shared_prefix", 1, 300 * 2050, 300 * 32, 300 / 1.064),
    ],
)
def test_a_workload_is_pinned_and_repeats_no_prompt(name, calls, tokens_in, tokens_out, figure):
    seen = []

    def generate(prompts, counts, sampling):
        seen.append((prompts, counts))
        return 1 + 0.002 * max(counts), counts

    assert workloads.WORKLOADS[name].measure(workloads.Client("an engine", generate, 500)) == pytest.approx(figure)
    prompts = [tuple(prompt) for batch, _ in seen for prompt in batch]
    assert (len(seen), sum(map(len, prompts)), sum(sum(counts) for _, counts in seen)) == (calls, tokens_in, tokens_out)
    assert len(set(prompts)) == len(prompts)
    assert max(map(max, prompts)) == 499


def test_a_short_answer_is_an_error():
    with pytest.raises(ValueError, match="other lengths"):
        workloads.Client("an engine", lambda *_: (1.0, [3]), 500).seconds([[1]], [4])


def test_names_are_repeated_joined_or_all():
    assert workloads.choose(["short,mixed", "short"]) == ["short", "mixed"]
    assert workloads.choose(["all", "mixed"]) == list(workloads.WORKLOADS)


def test_both_engines_get_the_same_calls(python, tmp_path):
    llm, at_callback = FakeLLM(), []
    with SETUP.start_vllm(python, tmp_path) as vllm:
        table = race.run(llm, SETUP, ["prefill_2k,short"], tmp_path, vllm, lambda: at_callback.extend(heard(tmp_path)))
    start, redraw, *calls = heard(tmp_path)
    assert (calls, redraw) == (llm.calls, {"called": "redraw_weights"})
    assert calls.count({"called": "reset_prefix_cache"}) == 2
    assert at_callback == [start, redraw, calls[0]]
    assert start["options"].items() >= {"max_model_len": 16400, "kv_cache_memory_bytes": 20 * 10**9}.items()
    config = start["config"]
    assert (config["architectures"], config["num_hidden_layers"]) == (["LlamaForCausalLM"], 2)
    assert (config["dtype"], config["quantization_config"]["format"]) == ("bfloat16", "float-quantized")
    assert not start["has_torchweld"]
    prefill, short = (measured := saved(tmp_path))["workloads"].values()
    assert (measured["versions"]["vLLM"]["vllm"], prefill["stats"]["prompt_tokens"]) == ("0.0.fake", 9 * 2048)
    assert prefill["ratio"] == prefill["vLLM"] / prefill["torchweld"]
    assert short["ratio"] == short["torchweld"] / short["vLLM"]
    assert ["short", "requests/s", *(f"{short[key]:.2f}" for key in ("torchweld", "vLLM", "ratio"))] in cells(table)


def test_a_failed_start_shows_its_log_and_times_nothing(python, tmp_path):
    with SETUP.start_vllm(python, tmp_path, fault="start") as vllm, pytest.raises(ChildProcessError, match="no room"):
        race.run(FakeLLM(), SETUP, ["short"], tmp_path, vllm)
    assert not (tmp_path / "race.json").exists()


def test_a_crash_keeps_the_figures_before_it(python, tmp_path):
    with SETUP.start_vllm(python, tmp_path, fault=16384) as vllm, pytest.raises(ChildProcessError, match="a kernel"):
        race.run(FakeLLM(), SETUP, ["prefill_2k", "prefill_16k"], tmp_path, vllm)
    assert [("torchweld" in row, "vLLM" in row) for row in saved(tmp_path)["workloads"].values()] == [
        (True, True),
        (True, False),
    ]


@pytest.mark.parametrize("killed", [False, True])
def test_vllm_and_its_processes_end_with_the_parent(python, tmp_path, monkeypatch, killed):
    if killed:  # a killed parent sends no signal, and its pipes close
        monkeypatch.setattr(os, "killpg", lambda *_: None)
    with SETUP.start_vllm(python, tmp_path) as vllm:
        vllm.versions()
        processes = [os.pidfd_open(pid) for pid in heard(tmp_path)[0]["pids"]]
    for process in processes:
        assert select.select([process], [], [], 60)[0]
        os.close(process)


def test_dummy_weights_are_drawn_again():
    dtypes = {"a.weight": torch.float8_e4m3fn, "b.weight": torch.int8, "lm_head.weight": torch.bfloat16}
    dtypes |= dict.fromkeys(["a.weight_scale", "a.input_scale", "norm.weight"], torch.float32)
    weights = {name: torch.zeros(8, 8, dtype=dtype) for name, dtype in dtypes.items()}
    model = SimpleNamespace(named_parameters=weights.items, modules=list)
    vllm_child.Redraw.redraw_weights(SimpleNamespace(get_model=lambda: model))
    assert all(0 < weight.float().abs().max() <= 448 for weight in weights.values())


def test_vllm_has_every_scheme():
    assert set(vllm_peer.QUANTIZATION_CONFIGS) == set(QUANTS) - {"none"}


@pytest.mark.parametrize("with_vllm", [False, True])
def test_the_command_times_only_its_workloads(llama_folder, python, tmp_path, monkeypatch, with_vllm):
    given = {}
    monkeypatch.setattr(bench, "_start", lambda output: {})
    monkeypatch.setattr(race.LLM, "_around", lambda *_, **options: given.update(options) or FakeLLM())
    arguments = ["--random-weights", "--workload", "short", "--kv", "0.5", "--output", str(tmp_path / "out")]
    peer = ["--vllm", python] if with_vllm else []
    result = CliRunner().invoke(app, ["bench", "model", str(llama_folder), *arguments, *peer], catch_exceptions=False)
    assert cells(result.stdout)[0] == ["workload", "unit", "torchweld", *(["vLLM", "ratio"] if with_vllm else [])]
    assert (list(saved(tmp_path / "out")["workloads"]), given["kv_cache_memory_bytes"]) == (["short"], 5 * 10**8)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--workload", "mixed,long"], "no workload 'long'"),
        (["--kv", "20"], "need --workload"),
        (["--workload", "all", "--kv", "0"], "above 0"),
        (["--workload", "all", "--vllm", "./no/python"], "is not a program"),
    ],
)
def test_the_command_explains_bad_flags(arguments, message):
    result = CliRunner().invoke(app, ["bench", "model", CONFIG, *arguments])
    assert (result.exit_code, message in result.stderr) == (1, True)


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_mxfp4_experts_are_drawn_again(is_wrapped):
    layer, codes, scales = torch.nn.Module(), torch.zeros(2, 8, 8, dtype=torch.int32).mT, torch.zeros(2, 8).byte()
    layer.quant_method = type("GptOssMxfp4MoEMethod", (), {})()
    layer.w2_weight, layer.w2_weight_scale = codes, scales
    if is_wrapped:
        layer.w2_weight, wrapped = (SimpleNamespace(storage=SimpleNamespace(data=each)) for each in (codes, scales))
        layer.w2_weight_scale, layer.quant_method.w2_precision_config = None, SimpleNamespace(weight_scale=wrapped)
    vllm_child.Redraw.redraw_weights(SimpleNamespace(get_model=lambda: layer))
    assert (codes.unique().numel(), scales.unique().tolist()) == (128, [120])


@pytest.mark.parametrize(
    ("kind", "quant", "expected"),
    [
        ("qwen3_moe", "fp8-block", {"modules_to_not_convert": ["lm_head", "model.layers.0.mlp.gate"]}),
        ("gpt_oss", "int4", {"ignore": ["lm_head", "model.layers.0.mlp.router"]}),
        ("gpt_oss", "mxfp4", {"quant_method": "mxfp4"}),
    ],
)
def test_vllm_leaves_routers_unquantized(kind, quant, expected, tmp_path):
    mixture(kind).config.to_json_file(file := tmp_path / "tiny.json")
    assert vllm_peer.quantization_config(quant, race.Setup(str(file), layers=1).routers).items() >= expected.items()
    assert vllm_peer.quantization_config(quant, SETUP.routers) == vllm_peer.QUANTIZATION_CONFIGS[quant]


def test_the_experts_that_each_engine_touches_are_counted(tmp_path, monkeypatch):
    """Our router is rigged to choose by the sign of one number. vLLM's chooses by the token."""
    for module in (workloads, routing):
        monkeypatch.setattr(module, "MANY_TOKENS", 11)
    monkeypatch.setattr(workloads, "PROMPT_TOKENS", 5)
    monkeypatch.setitem(workloads.WORKLOADS, "decode_1", workloads.Workload(lambda _: 2.0, "ms a step", 1))
    monkeypatch.setitem(workloads.WORKLOADS, "decode_16", workloads.Workload(lambda _: 4.0, "ms a step", 8))
    monkeypatch.setattr(workloads.Client, "seconds", lambda *_: 1.0)
    monkeypatch.setattr(race.model_benchmark, "copy_bandwidth", lambda: 1e9)
    mixture(num_experts=8).config.to_json_file(file := tmp_path / "tiny.json")
    model = load_quantized(str(file), "int8", True, 1, torch.device("cpu"))
    model.model.layers[0].mlp.gate.weight.zero_()[:4, 0] = torch.tensor([2.0, 1, -1, -2])
    llm = race.LLM._around(model, None, [], max_model_len=64)

    served = fake_vllm.Routed(vllm_child.Redraw)
    peer = SimpleNamespace(versions=lambda: {"vllm": "0"}, generate=None, reset_prefix_cache=list)
    peer.choices = functools.partial(vllm_child.choices, served, served.answers)
    table = race.run(llm, race.Setup(str(file)), ["decode_1", "decode_16"], tmp_path, peer)
    one, many = (row["routing"] for row in saved(tmp_path)["workloads"].values())
    assert [one[name]["experts"] for name in ("torchweld", "vLLM")] == [2, 2]
    assert (3 < many["torchweld"]["experts"] <= 4, many["vLLM"]["experts"]) == (True, 8)
    expert_bytes = 3 * (128 * 128 + 4 * 128)
    more = many["vLLM"]["share_of_limit"] - many["torchweld"]["share_of_limit"]
    assert more * 4e6 == pytest.approx((8 - many["torchweld"]["experts"]) * expert_bytes, abs=1)
    assert ["decode_16", "vLLM", "8.00", f"{many['vLLM']['share_of_limit']:.0%}"] in cells(table)
    assert not vars(served.layer).keys() & {"_apply_quant_method"}


def test_a_hybrid_runs_as_many_sequences_in_both_engines(monkeypatch, tmp_path):
    monkeypatch.setattr(vllm_peer, "start", lambda python, config, log, **options: (config, options))
    setup = race.Setup(CONFIG.replace("llama-3.1-8b", "qwen3.5-9b"), layers=4)
    config, options = setup.start_vllm("python", tmp_path)
    assert options == setup.options | {"language_model_only": True, "gdn_prefill_backend": "triton"}
    assert (setup.options["max_num_seqs"], "max_num_seqs" in SETUP.options) == (64, False)
    assert config["text_config"]["layer_types"] == ["linear_attention"] * 3 + ["full_attention"]


def test_a_shorter_mixture_keeps_its_first_dense_layer():
    setup = race.Setup(CONFIG.replace("llama-3.1-8b", "glm-4.7-flash"), layers=3)
    assert setup.config.mlp_layer_types == ["dense", "sparse", "sparse"]
    assert setup.routers == ["model.layers.1.mlp.gate", "model.layers.2.mlp.gate"]
