"""Models whose last layers attend to an earlier layer's cache, and whose layers differ in their head size."""

import pytest
import torch
from support.architectures import OWN_ATTENTION, PAGED, PROMPTS, answers, engine, greedy_answers, path_of, tiny
from support.models import save
from support.processes import torchweld_command
from transformers import DynamicCache

import torchweld


@pytest.mark.sweep(kind=["gemma4_text"], backend=[None])
@pytest.mark.parametrize("backend", [None, "torchweld"])
@pytest.mark.parametrize("kind", ["gemma4_text", "gemma3n_text"])
def test_llm_keeps_pages_only_for_the_layers_that_write(kind, backend, device):
    expected = greedy_answers(model := tiny(kind).to(device))
    llm = engine(model, backend=backend)
    assert (path_of(llm)[0], answers(llm), answers(llm)) == (PAGED, expected, expected)
    assert (len(llm._engine.executor.cache.layers), llm.stats.cached_tokens > 0) == (
        4 - model.config.num_kv_shared_layers,
        True,
    )


@pytest.mark.full
def test_load_and_optimize_give_transformers_tokens(device, tmp_path):
    expected = greedy_answers(model := tiny("gemma4_text").to(device))
    assert greedy_answers(torchweld.load(save(tmp_path, model), device=device)) == expected
    tokens = torch.tensor(PROMPTS[1:2], device=device)
    logits = model(tokens).logits
    assert greedy_answers(torchweld.optimize(model)) == expected
    torch.testing.assert_close(model(tokens).logits, logits, atol=1e-4, rtol=0)


@pytest.mark.full
@pytest.mark.parametrize("command", ["explain", "verify"])
def test_the_commands(command, tmp_path):
    result = torchweld_command(command, save(tmp_path, tiny("gemma4_text")), "--quant", "fp8")
    assert (result.exit_code, "Gemma4ForCausalLM" in result.stdout) == (0, False), result.output


def test_the_layers_that_share_an_fp8_cache_read_its_codes(device, monkeypatch):
    llm = engine(model := tiny("gemma4_text").to(device), backend=None, kv_cache_dtype="fp8")

    def rounded(cache, keys, values, *args, update=DynamicCache.update, **kwargs):
        return update(cache, *(each.to(torch.float8_e4m3fn).float() for each in (keys, values)), *args, **kwargs)

    monkeypatch.setattr(DynamicCache, "update", rounded)
    assert llm._engine.executor.cache.layers[0].keys.itemsize == 1
    assert [each[:2] for each in answers(llm)] == [each[:2] for each in greedy_answers(model)]


@pytest.mark.full
def test_they_may_keep_their_own_attention():
    llm = engine(model := tiny("gemma4_text"), backend=None, disable=["attention"])
    assert (path_of(llm), answers(llm)) == ((OWN_ATTENTION, "attention is disabled"), greedy_answers(model))
