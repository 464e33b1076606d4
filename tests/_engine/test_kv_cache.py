"""The paged cache, through `LLM`: small pools, reused prefixes, windows, growth, and what stale pages hold."""

import dataclasses
import random

import pytest
import torch
import transformers
from support.checks import relative_error
from support.engines import (
    GREEDY,
    MIXED,
    around,
    cache_tensors,
    check_against_transformers,
    fill,
    held_pages,
    original,
    random_tokens,
    token_ids,
)

from torchweld import SamplingParams
from torchweld._compat.hf import cache_keyword
from torchweld._engine import limits

SCORED = dataclasses.replace(GREEDY, logprobs=1)
LONG = list(range(1, 71))
both_attentions = pytest.mark.parametrize("disable", [[], ["attention"]], ids=["packed", "own attention"])


@pytest.fixture(scope="module")
def model():
    return original(num_hidden_layers=2)


def test_a_request_that_can_never_fit_is_an_error_or_ends_at_the_length(model):
    llm = around(model, pages=4)
    with pytest.raises(ValueError, match=r"prompt 0: .*70 tokens, but the limit is 64"):
        llm.generate([LONG, LONG[:5]])
    results = llm.generate([LONG[:60], LONG[:5]], dataclasses.replace(GREEDY, max_tokens=20))
    check_against_transformers(model, results, [dataclasses.replace(GREEDY, max_tokens=count) for count in (4, 20)])
    with pytest.raises(ValueError, match="a cache of only 64 tokens"):
        around(model, pages=4, max_model_len=65)


@both_attentions
def test_the_unused_end_of_a_page_changes_no_bit(disable, device):
    llm = around(original(num_hidden_layers=1).to(device), pages=4, disable=disable, enable_prefix_caching=False)
    results = []
    for value in (0, torch.nan, 1e4):
        fill(llm, value)
        results.append(llm.generate([LONG[:17], LONG[:3]], SCORED))
    assert results == results[:1] * 3


def test_a_prompt_that_is_cancelled_before_its_step_leaves_no_page_to_hit(model):
    llm = around(model, pages=16, max_num_seqs=1)
    fill(llm, torch.nan)
    stream = llm.stream([[9], LONG], GREEDY)
    assert next(stream).index == 0
    stream.close()
    check_against_transformers(model, llm.generate(LONG, SCORED), SCORED)
    assert llm.stats.cached_tokens == 0


def test_a_step_that_fails_leaves_no_page_to_hit(model, monkeypatch):
    llm = around(model, pages=16)
    fill(llm, torch.nan)
    with monkeypatch.context() as patch:
        patch.setattr(llm._engine.executor, "_logits", lambda step: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            llm.generate(LONG)
    check_against_transformers(model, llm.generate(LONG, SCORED), SCORED)
    assert llm.stats.cached_tokens == 0


@pytest.mark.parametrize("caches", [True, False])
@pytest.mark.parametrize("length", [16, 17, 18])
def test_prompt_logprobs_survive_a_preemption_after_each_chunk(length, caches, model):
    llm = around(model, max_num_batched_tokens=8, enable_prefix_caching=caches)
    scheduler, seen = llm._engine._core._scheduler, set()
    schedule = scheduler.schedule

    def preempt_and_schedule():
        if scheduler.running and 0 < (computed := scheduler.running[0].computed) <= length and computed not in seen:
            seen.add(computed)
            scheduler._preempt(scheduler.running.pop())
        return schedule()

    scheduler.schedule = preempt_and_schedule
    params = dataclasses.replace(SCORED, prompt_logprobs=2, max_tokens=3)
    check_against_transformers(model, llm.generate(LONG[:length], params), params)
    assert seen >= {8, 16, length}


def test_a_pool_that_runs_out_preempts_and_changes_no_token():
    model, params = original(num_hidden_layers=1), dataclasses.replace(SCORED, max_tokens=380)
    llm = around(model, pages=40)
    check_against_transformers(model, llm.generate([[1], [2]], params), params)
    assert llm.stats.preemptions > 0
    assert held_pages(llm) == 0


@both_attentions
def test_a_page_can_be_shared_in_the_step_that_writes_it(disable, model):
    llm = around(model, pages=16, disable=disable)
    fill(llm, torch.nan)
    check_against_transformers(model, llm.generate([LONG[:40], LONG[:33], LONG[:20]], SCORED), SCORED)
    assert (llm.stats.cached_tokens, llm.stats.steps) == (32 + 16, 10)


def test_stats_count_what_the_prefix_cache_saves_until_it_is_reset(model):
    llm = around(model)
    expected, first = token_ids(llm, [LONG]), llm.stats
    assert token_ids(llm, [LONG]) == expected
    assert dataclasses.astuple(first) == (70, 0, 79, 10, 0)
    assert dataclasses.astuple(llm.stats) == (140, 64, 79 + 15, 20, 0)
    assert llm.reset_prefix_cache() is True
    assert token_ids(llm, [LONG]) == expected
    assert dataclasses.astuple(llm.stats) == (210, 64, 79 + 15 + 79, 30, 0)


def test_without_the_prefix_cache_only_the_samples_of_one_prompt_share_pages(model):
    llm = around(model, enable_prefix_caching=False)
    token_ids(llm, [LONG, LONG])
    assert (llm.stats.cached_tokens, llm.stats.computed_tokens) == (0, 2 * 79)
    params = SamplingParams(n=3, max_tokens=2, logprobs=0)
    check_against_transformers(model, llm.generate(LONG, params), params)
    assert (llm.stats.cached_tokens, llm.stats.computed_tokens) == (0, 2 * 79 + 64 + 3 * 7)


def test_many_sequences_with_a_long_shared_prefix_equal_transformers():
    model, rng = original(num_hidden_layers=1), random.Random(0)
    llm, prefix, params = around(model), random_tokens(rng, 270), dataclasses.replace(SCORED, max_tokens=3)
    prompts = [prefix * (index % 10 > 0) + random_tokens(rng, rng.randint(1, 20)) for index in range(40)]
    check_against_transformers(model, llm.generate(prompts, params), params)
    assert llm.stats.cached_tokens == 35 * 256


@pytest.mark.parametrize(
    ("kind", "config", "most"), [("mistral", {"sliding_window": 20}, 3), ("gemma3_text", MIXED, 2 * 3 + 14)]
)
def test_a_window_gives_back_the_pages_that_it_has_passed(kind, config, most):
    model, params = original(kind, **config), dataclasses.replace(SCORED, max_tokens=20)
    outputs = list(around(model, pages=most, max_model_len=220).stream(list(range(200)), params))
    check_against_transformers(model, outputs[-1:], params)


def test_the_cache_grows_with_running_sequences_intact(device, monkeypatch):
    monkeypatch.setattr(limits, "_FIRST_TOKENS", 16)
    model, params = original(num_hidden_layers=1).to(device), dataclasses.replace(SCORED, max_tokens=40)
    llm, sizes, last = around(model, max_num_seqs=3), [], {}
    for output in llm.stream([LONG[:3], LONG[:9], LONG[5:7]], params):
        sizes.append(len(cache_tensors(llm)[0]))
        last[output.index] = output
    check_against_transformers(model, list(last.values()), params)
    assert len(set(sizes)) >= 3
    assert llm.stats.preemptions == 0


def test_a_cache_that_cannot_grow_goes_on_in_the_pages_that_it_has(model, monkeypatch):
    monkeypatch.setattr(limits, "_FIRST_TOKENS", 16)
    llm, params = around(model, max_model_len=64, max_num_seqs=4), dataclasses.replace(SCORED, max_tokens=30)

    def refuse(count):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(llm._engine.executor.cache, "reserve", refuse)
    check_against_transformers(model, llm.generate([[1], [2], [3, 4, 5, 6]], params), params)
    assert llm._engine.limits.pages == 4


def test_an_fp8_cache_needs_no_stored_scales(model):
    params = dataclasses.replace(GREEDY, max_tokens=1, prompt_logprobs=0)
    llm = around(model, kv_cache_dtype="fp8")
    (result,) = llm.generate(LONG, params)
    assert {tensor.itemsize for tensor in cache_tensors(llm)} == {1}

    class Rounding(transformers.DynamicCache):
        def update(self, keys, values, *rest, **keywords):
            return super().update(*(each.to(torch.float8_e4m3fn).float() for each in (keys, values)), *rest, **keywords)

    logits = model(torch.tensor([LONG]), **{cache_keyword(model): Rounding()}).logits[0, :-1]
    expected = logits.log_softmax(-1)[range(69), LONG[1:]]
    actual = [entry[token].logprob for entry, token in zip(result.prompt_logprobs[1:], LONG[1:], strict=True)]
    assert relative_error(torch.tensor(actual), expected) < 1e-4


def test_a_model_may_view_its_keys_across_rows_and_heads():
    model = original("gpt_neox_japanese", num_hidden_layers=1)
    check_against_transformers(model, around(model).generate([[5], [7, 200, 31]], GREEDY), GREEDY)
