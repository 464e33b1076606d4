"""Models that keep more than plain keys and values run under the scheduler, with their own caches."""

import pytest
import torch
from support import architectures
from support.architectures import GENERAL, PAGED, PROMPTS, answers, engine, greedy_answers, path_of, tiny
from support.checks import typical_error
from support.engines import check_against_transformers
from support.models import save
from support.processes import torchweld_command

from torchweld import LLM, SamplingParams, load, quantize_
from torchweld._ops.weight_only import WeightOnlyLinear

SAMPLE = ["olmo_hybrid", "diffllama", "gpt_oss", "mpt", "rwkv"]


@pytest.mark.parametrize(
    "kind",
    [*SAMPLE, *(pytest.param(each, marks=pytest.mark.full) for each in ("mamba", "zamba2"))],
)
def test_mixed_batches_give_transformers_tokens(kind, device):
    """`make models` does this for every architecture, and compiles."""
    model = tiny(kind).to(device)
    expected = greedy_answers(model)
    assert len({token for answer in expected for token in answer}) > len(PROMPTS)
    assert answers(engine(model, backend=None)) == expected


def test_a_mask_that_no_layer_takes_does_not_cost_the_tuned_path():
    llm = engine(model := tiny("qwen2_moe"), backend=None)
    assert path_of(llm) == (PAGED, "")
    assert answers(llm) == greedy_answers(model)


def test_samples_scores_and_stops():
    llm = engine(model := tiny("mamba"))
    params = [
        SamplingParams(n=3, seed=1, max_tokens=6, logprobs=2, prompt_logprobs=1, stop_token_ids=list(range(60))),
        SamplingParams(temperature=0, max_tokens=3, prompt_logprobs=0),
    ]
    check_against_transformers(model, llm.generate([PROMPTS[1], PROMPTS[1][:25]], params, use_tqdm=False), params)
    assert llm.stats.cached_tokens == 0
    assert path_of(llm)[0] == GENERAL
    assert [each.module for each in llm.report.missed] == [f"backbone.layers.{n}" for n in range(architectures.LAYERS)]


def test_state_does_not_outlive_its_request_or_its_weights():
    llm = engine(model := tiny("mamba"))
    stream = llm.stream(PROMPTS, SamplingParams(temperature=0, max_tokens=8))
    next(stream), stream.close()
    assert answers(llm) == greedy_answers(model)
    assert not llm._engine.executor.cache.states

    stream = llm.stream(PROMPTS[1], SamplingParams(temperature=0, max_tokens=8))
    first = next(stream).outputs[0].token_ids
    llm.update_weights((name, -each) for name, each in model.named_parameters() if "out_proj" in name)
    *_, last = stream
    expected = model.generate(torch.tensor([PROMPTS[1] + first]), max_new_tokens=7)[0, -8:].tolist()
    assert last.outputs[0].token_ids == expected


def test_the_models_generation_config_does_not_decode_for_it(tmp_path):
    expected = greedy_answers(model := tiny("mamba"))
    model.generation_config.update(num_beams=2, max_new_tokens=2, use_cache=False, repetition_penalty=3.0)
    assert answers(LLM(save(tmp_path, model), device="cpu")) == expected


@pytest.mark.sweep(kind=["mamba", "zamba2"])
@pytest.mark.parametrize("kind", ["qwen3_5_text", "mamba", "zamba2"])
def test_hybrids_are_quantized(kind, tmp_path):
    """Mamba multiplies by a linear layer's weight itself, and Zamba's layers share theirs."""
    tokens, folder = torch.tensor(PROMPTS[1:2]), save(tmp_path, model := tiny(kind))
    loaded, weights_only = (load(folder, quant, device="cpu") for quant in ("int8", "int8-weights"))
    assert typical_error(loaded(tokens).logits, quantize_(tiny(kind), "int8")(tokens).logits) < 1e-5
    for name, layer in weights_only.named_modules():
        if isinstance(layer, WeightOnlyLinear):
            weight = model.get_submodule(name).weight
            assert (layer.weight - weight).abs().max() <= weight.abs().max() / 127
            weight.copy_(layer.weight)
    assert typical_error(weights_only(tokens).logits, model(tokens).logits) < 1e-5
    assert answers(LLM(folder, "int8", device="cpu")) == greedy_answers(loaded)


def test_what_needs_our_cache_is_refused_by_name(tmp_path):
    model = tiny("mamba")
    for arguments in ({"enable_prefix_caching": True}, {"kv_cache_dtype": "fp8"}):
        with pytest.raises(ValueError, match=f"{next(iter(arguments))}.* needs torchweld's"):
            LLM(model, **arguments)
    explained, verified = (torchweld_command(each, save(tmp_path, model)) for each in ("explain", "verify"))
    assert (explained.exit_code, verified.exit_code) == (0, 1)
    assert "general path" in " ".join(explained.stdout.split())
    assert "verify does not cover" in verified.stderr
