"""Models whose attention has sinks, in `LLM`, `load`, `optimize` and `verify`."""

import copy
import json

import pytest
import torch
from support import architectures
from support.architectures import PAGED, answers, engine, greedy_answers, path_of
from support.checks import relative_error
from support.interpreter import kernels_on_the_cpu
from support.live import padded, slow_paths
from support.mixtures import mixture
from support.models import save
from support.processes import torchweld_command

import torchweld
from torchweld import ops
from torchweld._kernels.attention import plan
from torchweld._ops import functional


def gpt_oss(**overrides):
    """With the real one's head size and YaRN, and layers with and without a window."""
    model = mixture("gpt_oss", **{"head_dim": 64, "num_hidden_layers": 2, "initializer_range": 0.1} | overrides)
    assert (model.config.rope_parameters["rope_type"], len(set(model.config.layer_types))) == ("yarn", 2)
    for layer in model.model.layers:
        layer.self_attn.sinks.normal_(2, 2)
    return model


@pytest.mark.full
def test_llm_takes_the_tuned_path_and_fuses_rope(device, tmp_path):
    expected = greedy_answers(model := gpt_oss())
    llm = engine(save(tmp_path, model), device=device, gpu_memory_utilization=0.1)
    assert answers(llm) == expected
    assert (path_of(llm), llm.report.counts["rope_cache"]) == ((PAGED, ""), 2)
    for layer in model.model.layers:
        layer.self_attn.sinks.fill_(-30)
    llm.update_weights(model.named_parameters())
    assert answers(llm) == greedy_answers(model) != expected


@pytest.mark.full
@pytest.mark.parametrize("kind", ["granite_swa", "granitemoe_swa"])
def test_other_architectures_with_sinks(kind):
    llm = engine(model := architectures.tiny(kind), backend=None)
    assert (path_of(llm), answers(llm)) == ((PAGED, ""), greedy_answers(model))


@pytest.mark.full
def test_with_an_fp8_cache_a_fused_quantization_changes_no_token(tmp_path):
    options = {"quant": "fp8", "kv_cache_dtype": "fp8", "device": "cpu"}
    fused = engine(save(tmp_path, gpt_oss()), **options)
    unfused = engine(tmp_path, disable=["attention_quant"], **options)
    assert answers(fused) == answers(unfused)
    assert [each.report.counts["attention_quant"] for each in (fused, unfused)] == [2, 0]
    assert ["static FP8" in each.reason for each in fused.report.fused if each.fusion == "rope_cache"] == [True] * 2


def test_a_loaded_model_gives_eager_attentions_numbers_weights_and_gradients(device, tmp_path):
    model, inputs = torchweld.load(save(tmp_path, gpt_oss()), device=device), padded([12, 7], device)
    assert model.config._attn_implementation == "torchweld"
    sinks, short = model.model.layers[0].self_attn.sinks, inputs["input_ids"][:1, :5]

    def results():
        weights = [model(**each, output_attentions=True).attentions[0] for each in (inputs, {"input_ids": short})]
        plain = model(**inputs).logits, model(short).logits, *weights
        (gradient,) = torch.autograd.grad(model(**inputs).logits[:, -1].square().sum(), sinks)
        return model.generate(**inputs, max_new_tokens=4, pad_token_id=1), *map(torch.detach, plain), gradient

    sinks.requires_grad_()
    tokens, *ours = results()
    model.set_attn_implementation("eager")
    expected_tokens, *theirs = results()
    assert torch.equal(tokens, expected_tokens)
    assert max(map(relative_error, ours, theirs)) < 1e-4


@pytest.mark.full
def test_float64_and_dropout_keep_the_sinks(tmp_path):
    model = torchweld.load(save(tmp_path, gpt_oss(attention_dropout=0.5)), device="cpu").train()
    model.set_experts_implementation("eager")

    def logits():
        torch.manual_seed(1)
        return model(**padded([12, 7])).logits

    ours = logits(), (model.double().eval(), logits())[1]
    model.set_attn_implementation("eager")
    theirs = logits(), (model.float().train(), logits())[1]
    assert max(map(relative_error, ours, theirs[::-1])) < 1e-5


def test_a_config_that_asks_for_weights_keeps_eager_attention(tmp_path):
    model = torchweld.load(save(tmp_path, gpt_oss(output_attentions=True)), device="cpu")
    assert [each.shape for each in model(torch.ones(1, 3).long()).attentions] == [(1, 4, 3, 3)] * 2


@pytest.mark.full
def test_optimize(caplog):
    original, inputs = gpt_oss(), padded([12, 3])
    fast, call = torchweld.optimize(copy.deepcopy(original)), {"max_new_tokens": 5, "pad_token_id": 1}
    assert torch.equal(fast.generate(**inputs, **call), original.generate(**inputs, **call))
    assert relative_error(fast(**inputs).logits, original(**inputs).logits) < 1e-4
    assert type(fast._torchweld_optimized._runner._steps).__name__ == "PackedSteps"
    assert not slow_paths(caplog)


@pytest.mark.full
def test_the_verify_command_checks_attention_and_rope(device, tmp_path):
    flags = "--quant", "fp8", "--dtype", "bfloat16", "--device", device, "--tokens", 64, "--json"
    result = torchweld_command("verify", save(tmp_path, gpt_oss()), *flags)
    ran = [check["op"] for check in json.loads(result.stdout)["checks"]]
    assert (result.exit_code, ran.count("attention_quant"), ran.count("rope_cache")) == (0, 2, 2)


@pytest.mark.parametrize("is_planted", [False, True])
def test_verify_notices_a_kernel_that_drops_the_sinks(is_planted, monkeypatch):
    def without_sinks(self, shape, right=plan.Kernels._operands):
        return right(self, shape)._replace(sinks=None)

    def attention(q, k, sinks):
        (rows,) = functional.attention((q, k, k, None, None, None, None, sinks), None, None, True, None, None)
        return ops.quantize(rows, ops.Quant(torch.int8, group_size=32))

    if is_planted:
        monkeypatch.setattr(plan.Kernels, "_operands", without_sinks)
    with kernels_on_the_cpu():
        result = torchweld.verify(attention, torch.randn(1, 2, 9, 32), torch.randn(1, 1, 9, 32), torch.randn(2))
    assert ([each.op for each in result.checks], result.passed) == (["attention_quant"], not is_planted)
