"""`SamplingParams`, and the tokens and log-probabilities that the sampler gives for them."""

import dataclasses
import inspect
import math
import pickle
from array import array
from collections import Counter

import pytest
import torch

from torchweld import SamplingParams
from torchweld._engine.keywords import CHAT_KEYWORDS, naming_vllm_keywords
from torchweld._engine.sampler import NO_TOKEN, Draw, Sampler, uniform
from torchweld._engine.sampling import check_vocabulary, has_penalties

GREEDY = SamplingParams(temperature=0)


def greedy(**fields):
    return SamplingParams(temperature=0, **fields)


def sample(logits, draws, vocabulary=None):
    return Sampler(vocabulary or logits.shape[1], len(draws), logits.device)(logits, draws)()


@pytest.mark.parametrize(
    "field",
    [
        {"temperature": -1},
        {"temperature": torch.nan},
        {"temperature": "hot"},
        {"top_p": 0},
        {"top_k": -2},
        {"top_k": 0.5},
        {"min_p": 1.1},
        {"seed": 2**64},
        {"n": 0},
        {"n": 2, "temperature": 0},
        {"max_tokens": 0},
        {"min_tokens": -1},
        {"min_tokens": 5, "max_tokens": 4},
        {"logprobs": -2},
        {"prompt_logprobs": 1.5},
        {"repetition_penalty": 0},
        {"presence_penalty": 2.5},
        {"frequency_penalty": torch.nan},
        {"stop": ""},
        {"stop": [13]},
        {"stop_token_ids": "\n"},
        {"allowed_token_ids": []},
        {"allowed_token_ids": [-1]},
        {"logit_bias": [1]},
        {"logit_bias": {"yes": 1}},
        {"logit_bias": {1: math.inf}},
    ],
    ids=str,
)
def test_bad_sampling_params(field):
    with pytest.raises(ValueError, match=f"{next(iter(field))} must be"):
        SamplingParams(**field)


def test_stop_strings_need_text():
    with pytest.raises(ValueError, match="detokenize=True"):
        SamplingParams(stop="x", detokenize=False)


def test_params_are_values():
    bias = {"3": 1, 4: -math.inf}
    params = SamplingParams(logit_bias=bias, allowed_token_ids=[3, 4], max_tokens=None, min_tokens=999)
    bias.clear()
    assert (params.logit_bias, params.allowed_token_ids) == ({3: 1, 4: -math.inf}, (3, 4))
    assert len({params, pickle.loads(pickle.dumps(params)), dataclasses.replace(params)}) == 1
    assert params != dataclasses.replace(params, logit_bias={3: 2})


def test_a_seed_of_minus_one_is_fixed_and_warns_at_the_caller():
    with pytest.warns(UserWarning, match="vLLM reads it as none") as caught:
        assert SamplingParams(seed=-1).seed == -1
    assert caught[0].filename == __file__


def test_a_keyword_of_vllm_that_we_lack_is_named():
    @naming_vllm_keywords(CHAT_KEYWORDS)
    def chat(messages, *, tools=None):
        return tools

    assert chat([], tools=1) == 1
    assert list(inspect.signature(chat).parameters) == ["messages", "tools"]
    assert "min_p" in inspect.signature(SamplingParams).parameters
    with pytest.raises(TypeError, match=r"vLLM's .*chat\(\) takes lora_request="):
        chat([], lora_request=None)
    with pytest.raises(TypeError, match=r"vLLM's SamplingParams\(\) takes bad_words=, but torchweld's does not"):
        SamplingParams(bad_words=["x"])
    with pytest.raises(TypeError, match="unexpected keyword argument 'temprature'"):
        SamplingParams(temprature=1)


@pytest.mark.parametrize(
    "field",
    [
        {"stop_token_ids": [9]},
        {"logit_bias": {9: 1}},
        {"allowed_token_ids": [0, 9]},
        {"logprobs": 10},
        {"prompt_logprobs": 10},
    ],
    ids=str,
)
def test_params_must_fit_the_vocabulary(field):
    check_vocabulary(SamplingParams(**field), 10)
    with pytest.raises(ValueError, match="the model's vocabulary of 9"):
        check_vocabulary(SamplingParams(**field), 9)


def exact_distribution(logits, params, prompt=(), answer=()):
    """From the definitions, in Python's floats."""
    values, counts = logits.tolist(), Counter(answer)
    for token, bias in (params.logit_bias or {}).items():
        values[token] += bias
    for token in {*prompt, *answer}:
        values[token] *= params.repetition_penalty ** (-1 if values[token] > 0 else 1)
        values[token] -= params.frequency_penalty * counts[token] + params.presence_penalty * (token in counts)
    kept = sorted(params.allowed_token_ids or range(len(values)), key=lambda token: -values[token])
    weights = {token: math.exp((values[token] - values[kept[0]]) / params.temperature) for token in kept}
    kept = [token for token in kept if weights[token] >= params.min_p]
    if 0 < params.top_k < len(kept):
        kept = [token for token in kept if values[token] >= values[kept[params.top_k - 1]]]
    wanted, reached = params.top_p * sum(weights[token] for token in kept), 0.0
    result, last = [0.0] * len(values), None
    for token in kept:
        if reached >= wanted and values[token] != last:
            break
        result[token], last, reached = weights[token], values[token], reached + weights[token]
    return torch.tensor(result, dtype=torch.float64) / reached


def assert_follows(outcomes, probabilities):
    """Pearson's chi-squared test at the 0.0001 level. Outcomes are pooled, rarest first, to expect 20 or more."""
    seen = torch.tensor(outcomes).bincount(minlength=len(probabilities))
    assert not seen[probabilities == 0].any()
    expected, order = (probabilities * len(outcomes)).sort()
    pools = [[0.0, 0]]
    for share, count in zip(expected.tolist(), seen[order].tolist(), strict=True):
        if pools[-1][0] >= 20:
            pools.append([0.0, 0])
        pools[-1][0] += share
        pools[-1][1] += count
    statistic = sum((count - share) ** 2 / share for share, count in pools)
    assert len(pools) > 2
    assert torch.special.gammaincc(torch.tensor((len(pools) - 1) / 2), torch.tensor(statistic / 2)) > 1e-4


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"temperature": 0.5},
        {"top_k": 7},
        {"top_p": 0.7},
        {"min_p": 0.2},
        {"temperature": 1.5, "top_k": 12, "top_p": 0.8},
        {"temperature": 0.7, "min_p": 0.05, "top_k": 30, "top_p": 0.9},
        {"repetition_penalty": 1.8},
        {"presence_penalty": 1.0},
        {"frequency_penalty": -0.5},
        {"repetition_penalty": 1.5, "presence_penalty": -0.5, "frequency_penalty": 0.4, "top_p": 0.9},
        {"allowed_token_ids": range(0, 40, 2), "logit_bias": {2: 2, 3: 9}, "repetition_penalty": 2, "top_k": 9},
    ],
    ids=str,
)
def test_frequencies_follow_the_exact_distribution(fields, device):
    params, count = SamplingParams(**fields), 8000
    logits = torch.randn(40).bfloat16()
    logits[-1] = -math.inf
    prompt, answer = [*range(10), 39], [2, 8, 8, 8, *range(12, 22), 12]
    history = array("q", prompt + answer) if has_penalties(params) else None
    draws = [Draw(params, uniform(1, index), history, len(prompt)) for index in range(count)]
    tokens = sample(logits.to(device).expand(count, -1), draws).tokens
    assert_follows(tokens, exact_distribution(logits, params, prompt, answer))


@pytest.mark.gpu
@pytest.mark.parametrize("fields", [{}, {"temperature": 0.8, "top_p": 0.95}, {"top_k": 50, "min_p": 0.01}], ids=str)
def test_frequencies_at_llamas_vocabulary(fields):
    params, count = SamplingParams(**fields), 20000
    logits = (torch.randn(128256) * 3).bfloat16()
    tokens = sample(logits.cuda().expand(count, -1), [Draw(params, uniform(seed, 0)) for seed in range(count)]).tokens
    assert_follows(tokens, exact_distribution(logits, params))


def test_a_seed_uses_all_64_bits():
    assert len({uniform(seed, 0) for seed in (5, *(5 ^ 1 << bit for bit in range(64)))}) == 65
    assert uniform(-1, 3) == uniform(2**64 - 1, 3)


@pytest.mark.parametrize(("seed", "lag"), [(5, 1), (6, 0), (6, 1), (5 + 2**32, 0)])
def test_random_numbers_are_uniform_and_unrelated(seed, lag):
    cells = [int(uniform(5, index + lag) * 8) * 8 + int(uniform(seed, index) * 8) for index in range(0, 8000, 2)]
    assert_follows(cells, torch.full([64], 1 / 64))


@pytest.mark.parametrize("params", [GREEDY, SamplingParams(top_k=1), SamplingParams(temperature=1e-60)])
@pytest.mark.parametrize("vocabulary", [7, 260, 128256])
def test_greedy_takes_the_first_of_the_likeliest(vocabulary, params, device):
    logits = torch.randint(-3, 3, (3, vocabulary), device=device).bfloat16()
    assert sample(logits, [Draw(params, 0.99)] * 3).tokens == [row.index(max(row)) for row in logits.tolist()]


@pytest.mark.parametrize(
    "draw",
    [
        Draw(GREEDY),
        Draw(SamplingParams(top_k=2, top_p=0.5, logprobs=1), 0.5),
        Draw(SamplingParams(allowed_token_ids=[1])),
        Draw(SamplingParams(prompt_logprobs=1), target=1),
    ],
)
def test_logits_that_are_not_finite_give_no_token(draw, device):
    logits = torch.tensor([[math.nan, 1, 2], [math.inf, 0, 0], [-math.inf] * 3, [0, 99, -math.inf]], device=device)
    sampler = Sampler(3, 4, logits.device)
    assert sampler(logits, [draw] * 4)().tokens == [NO_TOKEN] * 3 + [1]
    assert sampler.table.tolist() == [0, 1, 2, 0, 0, 0, 1]


def test_each_row_has_its_own_masks_and_the_logits_stay(device):
    cases = [
        (Draw(GREEDY), 3),
        (Draw(GREEDY, banned=[3, 2, 3, 77]), 1),
        (Draw(greedy(allowed_token_ids=[0, 2])), 2),
        (Draw(greedy(allowed_token_ids=[0, 2]), banned=[2]), 0),
        (Draw(greedy(allowed_token_ids=[0, 2]), banned=[0, 2]), 2),
        (Draw(greedy(allowed_token_ids=[1], logit_bias={0: 1e300, 1: -math.inf})), 1),
        (Draw(greedy(logit_bias={0: 1e300})), 0),
        (Draw(greedy(logit_bias={3: -math.inf})), 2),
        (Draw(greedy(repetition_penalty=1e-300), history=array("q", [1]), prompt_length=1), 1),
        (Draw(greedy(presence_penalty=2), history=array("q", [3]), prompt_length=1), 3),
        (Draw(greedy(allowed_token_ids=[1]), target=0), 0),
    ]
    logits = torch.arange(4.0, device=device).repeat(len(cases), 1)
    assert sample(logits, [draw for draw, _ in cases]).tokens == [token for _, token in cases]
    assert logits.tolist() == [[0, 1, 2, 3]] * len(cases)


def test_logprobs_are_the_models_own(device):
    logits = torch.tensor([1, 3, 0, 2, 0], dtype=torch.bfloat16, device=device).expand(5, -1)
    draws = [
        Draw(SamplingParams(temperature=0.3, allowed_token_ids=[0], logit_bias={0: 5}, logprobs=2)),
        Draw(greedy(prompt_logprobs=1)),
        Draw(greedy(logprobs=0)),
        Draw(SamplingParams(logprobs=3, prompt_logprobs=1), target=2),
        Draw(greedy(logprobs=-1)),
    ]
    tokens, logprobs = pickle.loads(pickle.dumps(sample(logits, pickle.loads(pickle.dumps(draws)))))
    assert tokens == [0, 1, 1, 2, 1]
    ranks = {row: [(token, rank) for token, _, rank in entries] for row, entries in logprobs.items()}
    assert sorted(token for token, _ in ranks.pop(4)[1:]) == [0, 1, 2, 3, 4]
    assert ranks == {0: [(0, 3), (1, 1), (3, 2)], 2: [(1, 1)], 3: [(2, 5), (1, 1)]}
    exact = logits[0].double().log_softmax(0).tolist()
    for token, logprob, _ in (entry for entries in logprobs.values() for entry in entries):
        assert logprob == pytest.approx(exact[token], abs=1e-6)


def test_pending_ids_are_the_last_calls_tokens(device):
    logits = torch.tensor([[0, 1, 1.5], [1.5, 1, 0]], device=device)
    sampler = Sampler(3, 2, logits.device)
    first = sampler(logits, [Draw(GREEDY)] * 2)
    assert sampler.table.tolist() == [0, 1, 2, 2, 0]
    draws = [Draw(greedy(presence_penalty=1), history=array("q", [1, 3 + row]), prompt_length=1) for row in (1, 0)]
    second = sampler(logits.flip(0), draws)
    logits.zero_()
    assert (first().tokens, second().tokens) == ([2, 0], [1, 1])
    assert sampler.table.tolist() == [0, 1, 2, 1, 1]


def test_ranks_agree_before_the_table_and_the_scores(device):
    logits = torch.tensor([[0.0, 1, 2]], device=device)
    sampler = Sampler(3, 1, logits.device)
    tokens, logprobs = sampler(logits, [Draw(greedy(logprobs=0))], lambda tokens: tokens.fill_(1))()
    assert (tokens, sampler.table[3].item(), logprobs[0][0][::2]) == ([1], 1, (1, 2))


def test_a_head_of_another_width_than_the_vocabulary(device):
    logits = torch.arange(4.0, device=device).expand(2, -1)
    assert sample(logits, [Draw(GREEDY)] * 2, vocabulary=3).tokens == [2, 2]
    params = greedy(logit_bias={5: 99}, presence_penalty=2, prompt_logprobs=0)
    draws = [Draw(params, history=array("q", [5, 3]), banned=[4]), Draw(params, target=5)]
    assert sample(logits, draws, vocabulary=6) == ([2, 5], {1: [(5, -math.inf, 6)]})


@pytest.mark.gpu
def test_a_call_does_not_wait_for_the_gpu():
    logits = torch.randn(3, 128256, device="cuda").bfloat16()
    params = SamplingParams(top_p=0.9, logit_bias={1: 1}, allowed_token_ids=[1, 2], presence_penalty=1, logprobs=5)
    draws = [Draw(GREEDY), Draw(params, 0.5, array("q", [1, 2]), 1, [1]), Draw(greedy(prompt_logprobs=-1), target=7)]
    sampler = Sampler(128256, 3, logits.device)
    torch.cuda.set_sync_debug_mode("error")
    try:
        wait = sampler(logits, draws)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert wait().tokens == [logits[0].argmax().item(), 2, 7]
