"""`torchweld explain`, which reads only a config."""

import json
import re
from pathlib import Path

import pytest
from support import packed
from support.checkpoints import LAYOUTS, edit_config, write
from support.graphs import in_layers
from support.models import save, tiny_decoder
from support.processes import torchweld_command

CONFIGS = Path(__file__).parents[2] / "benchmarks" / "configs"


def explained(*arguments):
    result = torchweld_command("explain", *arguments, "--json")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def test_a_table_and_a_gate(llama_folder):
    arguments = ("explain", llama_folder, "--quant", "fp8", "--require", "norm_quant=6", "--require")
    passing, failing = (torchweld_command(*arguments, f"act_quant={count}") for count in (3, 4))
    assert (passing.exit_code, failing.exit_code) == (0, 3)
    assert re.search(r"fused +3 +norm_quant +model\.layers\.\*\.input_layernorm", passing.stdout)
    assert "-> use a static scale" in passing.stdout
    assert failing.stdout == passing.stdout
    assert "failed: act_quant fused 3 times, but 4 are required" in failing.stderr


@pytest.mark.sweep(size=["8b"])
@pytest.mark.parametrize(("size", "layers"), [("8b", 32), ("70b", 80)])
def test_a_large_model_from_its_config_file(size, layers):
    report = explained(CONFIGS / f"llama-3.1-{size}.json", "--quant", "fp8", "--gpu", "H100")
    assert report["counts"] == in_layers(layers, "attention_quant", "rope_cache", "dependent_launch")
    assert report["missed"]
    for miss in report["missed"]:
        assert miss["module"].startswith("model.layers.")
        assert re.fullmatch(r".+\.py:\d+", miss["source"])
        assert miss["reason"]
        assert miss["suggestion"]


@pytest.mark.sweep(quant=["fp8"])
@pytest.mark.parametrize(
    ("gpu", "quant", "absent", "reason"),
    [
        ("a100", "fp8", {*in_layers(1), "attention_quant"}, "it has no FP8"),
        ("a100", "int8", set(), ""),
        ("l40s", "fp8", {"matmul", "matmul_group", "matmul_act"}, "timed on sm_90 only"),
    ],
)
def test_a_named_gpu_misses_what_it_has_no_kernel_for(gpu, quant, absent, reason, llama_folder):
    report = explained(llama_folder, "--quant", quant, "--gpu", gpu)
    everything = in_layers(3, "attention_quant", "rope_cache")
    assert report["counts"] == {name: count for name, count in everything.items() if name not in absent}
    assert {miss["fusion"] for miss in report["missed"] if reason in miss["reason"]} >= absent


@pytest.mark.sweep(layout=["ct_static_kv"])
@pytest.mark.parametrize(
    ("layout", "key", "pattern"),
    [("ct_static_kv", "ignore", r"re:.*1\.mlp\.down"), ("fp8_block", "ignored_layers", "layers.1.mlp.down_proj")],
)
def test_a_config_alone_gives_the_report_of_its_checkpoint(layout, key, pattern, tmp_path):
    write(tmp_path, tiny_decoder(num_hidden_layers=2), LAYOUTS[layout], ignore=("lm_head", "1.mlp.down_proj"))
    edit_config(tmp_path, lambda config: config["quantization_config"].update({key: [pattern]}))
    with_weights = explained(tmp_path, "--weights")
    (tmp_path / "model.safetensors").unlink()
    assert explained(tmp_path) == with_weights
    assert (with_weights["counts"]["norm_quant"], with_weights["counts"]["act_quant"]) == (4, 1)


@pytest.mark.full
@pytest.mark.parametrize("name", ["ct_nvfp4", "awq", "gptq_shuffled", "ct_mxfp4"])
def test_a_config_alone_gives_the_report_of_its_packed_checkpoint(name, tmp_path):
    packed.write(tmp_path, tiny_decoder(num_hidden_layers=2, intermediate_size=128), packed.PACKINGS[name])
    assert explained(tmp_path, "--gpu", "h100") == explained(tmp_path, "--gpu", "h100", "--weights")


def test_nvfp4_layers_fuse_and_their_activations_are_mentioned_once(tmp_path):
    config = tiny_decoder(num_hidden_layers=2).config
    config.quantization_config = packed.PACKINGS["modelopt_nvfp4"].config
    config.save_pretrained(tmp_path)
    report = explained(tmp_path, "--gpu", "h100")
    assert [report["counts"][name] for name in ("matmul", "matmul_group", "matmul_act")] == [14, 4, 2]
    assert json.dumps(report).count("NVFP4 activations in 14 layers, but runs with 16-bit") == 1


@pytest.mark.full
@pytest.mark.parametrize("flags", [[], ["--weights"]])
def test_a_gpu_without_fp8_units_runs_an_fp8_checkpoint_as_weights_only(flags, tmp_path):
    report = explained(write(tmp_path, tiny_decoder(num_hidden_layers=1), LAYOUTS["ct_token"]), "--gpu", "a100", *flags)
    assert "norm_quant" not in report["counts"]
    (reason,) = (miss["reason"] for miss in report["missed"] if "FP8" in miss["reason"])
    assert "16-bit activations, since the GPU has no FP8 units" in reason


def test_a_model_that_reads_values_needs_its_weights(tmp_path):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    save(tmp_path, tiny_decoder(num_hidden_layers=1, rope_parameters=rope))
    assert explained(tmp_path, "--quant", "fp8")["counts"]["norm_quant"] == 2
    result = torchweld_command("explain", tmp_path / "config.json")
    assert result.exit_code == 1
    assert "error: LlamaForCausalLM does not run without its weights" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--gpu", "h1000"], "choose from a100"),
        (["--require", "norm_quant"], "FUSION=COUNT"),
        (["--require", "norms=3"], "unknown fusion 'norms'"),
        (["--quant", "fp4"], "choose from fp8"),
    ],
)
def test_bad_input(arguments, message, llama_folder):
    result = torchweld_command("explain", llama_folder, *arguments)
    assert (result.exit_code, result.stdout) == (1, "")
    assert re.search(f"error: .*{message}", result.stderr)


@pytest.mark.parametrize(
    "field", [{"torch_dtype": "bf16"}, {"pad_token_id": 99999}, {"num_hidden_layers": 0}, {"num_attention_heads": 0}]
)
def test_a_bad_config_gets_a_message(field, tmp_path):
    (tmp_path / "bad.json").write_text(json.dumps({"model_type": "llama", "num_hidden_layers": 1, **field}))
    result = torchweld_command("explain", tmp_path / "bad.json")
    assert result.exit_code == 1
    assert re.search("error: .*(bad.json|num_hidden_layers)", result.stderr)
