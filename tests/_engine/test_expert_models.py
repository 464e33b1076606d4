"""Mixtures of experts in `LLM`, `optimize`, `explain` and `verify`."""

import copy
import json

import pytest
import torch
from support import architectures
from support.interpreter import kernels_on_the_cpu
from support.live import padded, slow_paths
from support.mixtures import CONFIGS, EXPERTS, looped, mixture
from support.models import save
from support.processes import torchweld_command

import torchweld
from torchweld import optimize, quantize_
from torchweld._hf.experts import unquantized
from torchweld._kernels.experts.plan import ExpertsKernel


def experts_fused(report):
    return [each for each in report.fused if "chosen experts" in str(each)]


@pytest.mark.sweep
@pytest.mark.parametrize("quant", ["int8-weights", "int4"])
@pytest.mark.parametrize("kind", CONFIGS)
def test_llm_gives_the_tokens_of_a_plain_loop(kind, quant, device, tmp_path):
    # A GPU rounds a few scales otherwise than a CPU does, so both quantize on one device.
    expected = architectures.greedy_answers(quantize_(looped(original := mixture(kind).to(device)), quant))
    llm = architectures.engine(save(tmp_path, original), quant=quant, device=device, gpu_memory_utilization=0.1)
    assert architectures.answers(llm) == expected
    assert architectures.path_of(llm) == (architectures.PAGED, "")
    assert llm.report.counts["rope_cache"] == original.config.num_hidden_layers
    assert len(experts_fused(llm.report)) == 2


@pytest.mark.sweep(kind=["qwen3_moe"], quant=["fp8-block"])
@pytest.mark.parametrize("quant", ["fp8", "fp8-block", "int8"])
@pytest.mark.parametrize("kind", CONFIGS)
def test_llm_runs_experts_in_8_bits(kind, quant, tmp_path):
    expected = architectures.greedy_answers(quantize_(looped(original := mixture(kind)), quant))
    llm = architectures.engine(save(tmp_path, original), quant=quant, device="cpu")
    assert architectures.answers(llm) == expected
    assert len(experts_fused(llm.report)) == 2


@pytest.mark.sweep(kind=["qwen3_moe"])
@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe", "glm4_moe"])
def test_llm_runs_unquantized_experts_on_our_op(kind, device):
    expected = architectures.greedy_answers(model := mixture(kind))
    llm = architectures.engine(model.to(device), gpu_memory_utilization=0.1)
    assert architectures.answers(llm) == expected
    assert (len(experts_fused(llm.report)), llm.report.counts["router"]) == (2, 1)
    assert "torchweld" not in {each.config._experts_implementation for each in (model, model.get_submodule(EXPERTS))}


def test_unquantized_experts_in_another_layout_keep_their_code_with_a_remark():
    (remark,) = unquantized.remarks(mixture("gpt_oss"))
    assert (remark.module, "transposed or interleaved" in remark.reason) == (EXPERTS, True)
    assert not unquantized.remarks(mixture()) + unquantized.remarks(quantize_(mixture("gpt_oss"), "int4"))


def test_optimize(caplog, device):
    original, inputs = mixture("mixtral").to(device), padded([9, 3], device) | {"max_new_tokens": 5, "pad_token_id": 1}
    expected = quantize_(looped(original), "int8-weights").generate(**inputs)
    assert torch.equal(optimize(original, quant="int8-weights").generate(**inputs), expected)
    assert not slow_paths(caplog)


@pytest.mark.parametrize(("kind", "quant"), [("qwen3_moe", "fp8-block"), ("gpt_oss", "int4")])
def test_an_update_gives_the_codes_of_a_load(kind, quant):
    llm, new = architectures.engine(model := quantize_(mixture(kind), quant), backend=None), mixture(kind)
    expected = architectures.engine(quantize_(copy.deepcopy(new), quant), backend=None)
    addresses = [each.data_ptr() for each in model.state_dict().values()]
    llm.update_weights(new.named_parameters())
    assert architectures.answers(llm) == architectures.answers(expected)
    assert addresses == [each.data_ptr() for each in model.state_dict().values()]
    with pytest.raises(ValueError, match=f"{EXPERTS}.down_proj.*shape"):
        llm.update_weights([(f"{EXPERTS}.down_proj", torch.ones(3, 128, 128))])


def test_sleep_and_wake_up(device, tmp_path):
    llm = architectures.engine(save(tmp_path, mixture()), quant="int4", device=device, backend=None)
    before = architectures.answers(llm)
    llm.sleep()
    llm.wake_up()
    assert architectures.answers(llm) == before


def test_explain_needs_no_weights(tmp_path):
    mixture().config.save_pretrained(tmp_path)
    result = torchweld_command("explain", tmp_path, "--quant", "fp8-block", "--gpu", "h100", "--json")
    assert result.exit_code == 0, result.stderr
    fused = [each for each in json.loads(result.stdout)["fused"] if each["module"].startswith(EXPERTS)]
    assert sorted(each["fusion"] for each in fused) == ["matmul", "matmul", "matmul_act"]


@pytest.mark.parametrize("is_planted", [False, True])
def test_verify_holds_the_kernel_against_the_reference(is_planted, monkeypatch):
    def swapped(self, tensors, pairs, right=ExpertsKernel.__call__):
        right(self, [each.flip(0) if each.dtype == torch.int64 else each for each in tensors], pairs)

    if is_planted:
        monkeypatch.setattr(ExpertsKernel, "__call__", swapped)
    block = quantize_(mixture(num_experts=16).bfloat16(), "int8").model.layers[0].mlp
    with kernels_on_the_cpu():
        result = torchweld.verify(block, torch.randn(1, 2, 128).bfloat16())
    assert {"experts", "router"} <= {each.op for each in result.checks}
    assert result.passed != is_planted


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 70])
@pytest.mark.parametrize(("kind", "quant"), [("qwen3_moe", "fp8-block"), ("gpt_oss", "int4")])
def test_verify_passes_a_block_on_the_gpu(kind, quant, tokens):
    block = quantize_(mixture(kind).to("cuda", torch.bfloat16), quant).model.layers[0].mlp
    result = torchweld.verify(block, torch.randn(1, tokens, 128).to("cuda", torch.bfloat16))
    assert {"experts", "router"} <= {each.op for each in result.checks}
    assert result.passed, str(result)


@pytest.mark.hub
@pytest.mark.full
def test_a_real_mixture_answers_in_fp8(device):
    llm = torchweld.LLM("ibm-granite/granite-3.1-1b-a400m-instruct", quant="fp8", device=device, max_model_len=256)
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    (result,) = llm.chat(chat, torchweld.SamplingParams(temperature=0, max_tokens=12))
    assert "Paris" in result.outputs[0].text
    assert experts_fused(llm.report)
