"""However a seeded workload is scheduled, each request gets the tokens and scores that transformers gives it alone."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.engines import MIXED, around, check_against_transformers, held_pages, original, random_tokens

from torchweld import SamplingParams

LENGTH = 96
MODELS = {
    "full attention": ("llama", {"num_hidden_layers": 2}, ()),
    "window": ("mistral", {"num_hidden_layers": 2, "sliding_window": 20}, ()),
    "mixed layers": ("gemma3_text", MIXED, ()),
    "own attention": ("llama", {"num_hidden_layers": 2, "head_dim": 20}, ()),
    "own attention with windows": ("gemma3_text", MIXED, ["attention"]),
}


def draw_request(rng, stems):
    stem = rng.choice(stems)[: rng.choice([0, 16, 32, 32, rng.randrange(50)])]
    prompt = stem + random_tokens(rng, rng.choice([1, 1, rng.randint(1, 12)]))
    n = rng.choice([1, 1, 1, 3])
    return prompt, SamplingParams(
        temperature=float(n > 1),
        n=n,
        seed=rng.getrandbits(64),
        max_tokens=rng.choice([1, rng.randint(2, 30)]),
        stop_token_ids=random_tokens(rng, rng.choice([0, 20])),
        logprobs=rng.choice([0, 2] if n > 1 else [None, 0, 2]),
        prompt_logprobs=rng.choice([None, None, None, 1]),
    )


def hurrying(llm, rng):
    """Admission leaves room for answers to grow, so few are ever preempted. This preempts at random too."""
    scheduler = llm._engine._core._scheduler
    schedule = scheduler.schedule

    def preempt_and_schedule():
        if len(running := scheduler.running) > 1 and not running[-1].is_ended and rng.random() < 0.2:
            scheduler._preempt(running.pop())
        return schedule()

    scheduler.schedule = preempt_and_schedule


@pytest.mark.sweep
@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("chunk", [5, 16, 37, 512])
@pytest.mark.parametrize("name", MODELS)
def test_each_request_gets_what_transformers_gives_it_alone(name, chunk, threads):
    (kind, config, disable), rng = MODELS[name], random.Random(f"{name} {chunk} {threads}")
    model, pages = original(kind, **config), rng.randint(12, 20) * (2 if name == "mixed layers" else 1)
    llm = around(model, pages, disable=disable, max_model_len=LENGTH, max_num_batched_tokens=chunk)
    hurrying(llm, random.Random(rng.random()))
    stems = [random_tokens(rng, 50) for _ in range(2)]
    calls = [list(map(list, zip(*(draw_request(rng, stems) for _ in range(7)), strict=True))) for _ in range(3)]
    with ThreadPoolExecutor(threads) as pool:
        results = list(pool.map(lambda call: llm.generate(*call, use_tqdm=False), calls))
    for (prompts, params), own in zip(calls, results, strict=True):
        assert [result.prompt_token_ids for result in own] == prompts
        check_against_transformers(model, own, params)
    assert llm.stats.preemptions > 0
    assert llm.stats.cached_tokens > 0
    assert held_pages(llm) == 0
