"""Calls that share one `LLM`: threads, streams, interrupts and errors."""

import dataclasses
import functools
import gc
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.engines import GREEDY, PROMPTS, around, check_against_transformers, held_pages, original

from torchweld import LLM, SamplingParams
from torchweld._engine.requests import Answer
from torchweld._engine.sampler import Sampler

SCORED = dataclasses.replace(GREEDY, logprobs=1, prompt_logprobs=0)
SHORT = [prompt[:40] for prompt in PROMPTS]
ENDLESS = dataclasses.replace(GREEDY, max_tokens=None)


@pytest.fixture(scope="module")
def model():
    return original(num_hidden_layers=2)


def test_a_stream_grows_a_token_at_a_time_to_what_generate_returns(llama_folder):
    llm, seen = LLM(llama_folder, device="cpu", backend=None), {0: [], 1: []}
    params = [GREEDY, dataclasses.replace(GREEDY, max_tokens=4)]
    for output in llm.stream(["One", "Two"], params):
        seen[output.index].append(output)
    for outputs, whole in zip(seen.values(), llm.generate(["One", "Two"], params), strict=True):
        tokens = whole.outputs[0].token_ids
        assert [each.outputs[0].token_ids for each in outputs] == [tokens[: end + 1] for end in range(len(tokens))]
        assert all(whole.outputs[0].text.startswith(each.outputs[0].text) for each in outputs)
        assert {(each.finished, each.outputs[0].finish_reason) for each in outputs[:-1]} == {(False, None)}
        assert outputs[-1] == whole


def test_a_stream_checks_its_prompts_before_it_is_read(model):
    with pytest.raises(ValueError, match="prompt 1: the prompt is empty"):
        around(model).stream([[1], []])


@pytest.mark.parametrize("is_dropped", [False, True], ids=["closed", "dropped"])
def test_ending_a_stream_frees_its_pages_and_stops_its_work(is_dropped, model):
    llm = around(model, max_num_seqs=2)
    stream = llm.stream(SHORT, ENDLESS)
    next(stream)
    assert held_pages(llm) > 0
    if is_dropped:
        del stream
    else:
        stream.close()
    assert held_pages(llm) == 0
    before = llm.stats.computed_tokens
    check_against_transformers(model, llm.generate([8], SCORED), SCORED)
    assert llm.stats.computed_tokens - before == 10


def test_a_stream_that_nobody_reads_runs_in_the_steps_of_other_calls(model):
    llm = around(model)
    stream = llm.stream([1, 2], SCORED)
    next(stream)
    check_against_transformers(model, llm.generate([3], SCORED), SCORED)
    check_against_transformers(model, list(stream), SCORED)
    assert llm.stats.steps == 12


def test_steps_give_the_collector_nothing_to_do(model, request):
    request.addfinalizer(functools.partial(gc.set_threshold, *gc.get_threshold()))
    gc.set_threshold(700)  # Python's own, which conftest.py raises
    stream = around(model, max_num_seqs=250).stream([[token] for token in range(250)], ENDLESS)
    next(itertools.islice(stream, 500, None))
    before = gc.get_stats()[0]["collections"]
    next(itertools.islice(stream, 250 * 20, None))
    assert gc.get_stats()[0]["collections"] - before < 10  # or else there is one in each of the 20 steps


@pytest.mark.parametrize("is_enabled", [True, False])
def test_a_step_that_fails_leaves_the_collector_as_it_was(is_enabled, model, monkeypatch, request):
    llm = around(model)
    monkeypatch.setattr(Sampler, "__call__", lambda *_: 1 / 0)
    request.addfinalizer(gc.enable)
    if not is_enabled:
        gc.disable()
    with pytest.raises(ZeroDivisionError):
        llm.generate([1], GREEDY)
    assert gc.isenabled() == is_enabled


def test_threads_share_their_steps(model):
    llm, barrier, params = around(model), threading.Barrier(len(SHORT)), dataclasses.replace(SCORED, max_tokens=40)

    def call(prompt):
        stream = llm.stream(prompt, params)
        first = next(stream)
        barrier.wait()
        return [first, *stream][-1]

    with ThreadPoolExecutor(len(SHORT)) as pool:
        results = list(pool.map(call, SHORT))
    check_against_transformers(model, results, params)
    assert [result.prompt_token_ids for result in results] == SHORT
    assert llm.stats.steps < 3 * 40


@pytest.mark.sweep
@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
@pytest.mark.parametrize("count", [0, 1, 4])
@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("place", ["forward", "sampler", "accept"])
def test_an_interrupt_or_an_error_ends_only_its_own_call(place, when, count, error, model, monkeypatch):
    """The other thread is half-way when it strikes, and takes over."""
    llm, calls = around(model, max_num_batched_tokens=24), itertools.count()
    has_begun, has_failed = threading.Event(), threading.Event()
    owner, name = {
        "forward": (llm._engine.executor.model.model.layers[1].mlp, "forward"),
        "sampler": (Sampler, "__call__"),
        "accept": (Answer, "accept"),
    }[place]
    function, victim = getattr(owner, name), threading.current_thread()

    def failing(*arguments):
        fails = threading.current_thread() is victim and next(calls) == count
        result = None if fails and when == "before" else function(*arguments)
        if fails:
            raise error("planted")
        return result

    def other_call():
        stream = llm.stream(SHORT, params)
        outputs = [next(stream)]
        has_begun.set()
        has_failed.wait()
        return [output for output in outputs + list(stream) if output.finished]

    monkeypatch.setattr(owner, name, failing)
    params = [dataclasses.replace(SCORED, max_tokens=most) for most in (2, 3, 10, 10, 1, 10)]
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(other_call)
        try:
            assert has_begun.wait(60)
            with pytest.raises(error, match="planted"):
                llm.generate(SHORT[2:], ENDLESS)
        finally:
            has_failed.set()
    check_against_transformers(model, sorted(other.result(), key=lambda output: output.index), params)
    assert held_pages(llm) == 0
    check_against_transformers(model, llm.generate(SHORT[3], SCORED), SCORED)


def test_logits_that_are_not_finite_fail_only_their_own_call():
    model = original(num_hidden_layers=1)
    model.model.embed_tokens.weight[259] = float("nan")
    llm = around(model)
    stream = llm.stream(SHORT[2], SCORED)
    next(stream)
    with pytest.raises(FloatingPointError, match="prompt 1: "):
        llm.generate([[1], [*SHORT[2], 259]], SamplingParams(n=2))
    check_against_transformers(model, list(stream)[-1:], SCORED)
    assert held_pages(llm) == 0
