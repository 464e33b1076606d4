"""Choosing tokens, and knowing when to stop."""

import pytest
import torch

from torchweld import SamplingParams
from torchweld._checkpoint import files
from torchweld._engine.requests import Request
from torchweld._engine.sampling import NO_TOKEN, Sampler
from torchweld._engine.text import Tokenizer


@pytest.mark.parametrize(
    "field",
    [
        {"temperature": -1},
        {"temperature": torch.nan},
        {"temperature": "hot"},
        {"top_p": 0},
        {"top_k": -2},
        {"top_k": 0.5},
        {"seed": 2**64},
        {"max_tokens": 0},
        {"stop": ""},
        {"stop": [13]},
        {"stop_token_ids": "\n"},
    ],
)
def test_bad_sampling_params(field):
    with pytest.raises(ValueError, match=f"{next(iter(field))} must be"):
        SamplingParams(**field)


def test_each_row_follows_its_own_distribution(device):
    cases = [
        (SamplingParams(), [0.15, 0.5, 0.05, 0.3, 0]),
        (SamplingParams(top_p=0.7), [0, 0.5, 0, 0.3, 0]),
        (SamplingParams(top_k=3), [0.15, 0.5, 0, 0.3, 0]),
        (SamplingParams(top_k=2, top_p=0.6), [0, 1, 0, 0, 0]),
        (SamplingParams(temperature=0.5), [0.15**2, 0.5**2, 0.05**2, 0.3**2, 0]),
        (SamplingParams(temperature=1e-60), [0, 1, 0, 0, 0]),
        (SamplingParams(temperature=0), [0, 1, 0, 0, 0]),
    ]
    count = 4000
    logits = torch.tensor([0.15, 0.5, 0.05, 0.3, 0], device=device).log().expand(count * len(cases), -1)
    tokens = Sampler([params for params, _ in cases] * count, 1, logits.device)(logits, 0).view(count, -1)
    for column, (_, weights) in zip(tokens.t(), cases, strict=True):
        shares = (column.bincount(minlength=5) / count).tolist()
        assert shares == pytest.approx([weight / sum(weights) for weight in weights], abs=0.025)
        assert [share == 0 for share in shares] == [weight == 0 for weight in weights]


@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_that_are_not_finite_give_no_token(temperature, device):
    logits = torch.tensor([[1, torch.nan, 2], [torch.inf, 0, 0], [-torch.inf] * 3, [0, 99, 0]], device=device)
    tokens = Sampler([SamplingParams(temperature=temperature)] * 4, 1, logits.device)(logits, 0)
    assert tokens.tolist() == [NO_TOKEN] * 3 + [1]


@pytest.mark.parametrize(
    ("stop", "text", "tokens", "reason"),
    [
        (None, "naïve 日本語 🙂 end", 26, "length"),
        ("語 🙂", "naïve 日本", 22, "stop"),
        (["end", "本語", "日本語"], "naïve ", 17, "stop"),
        ("na", "", 2, "stop"),
        ("e 日", "naïv", 11, "stop"),
        ("<bot>", "naïve", 7, "stop"),
        ("én", "naïve 日本語 🙂 end", 26, "length"),
    ],
    ids=["none", "over tokens", "earliest", "first", "around a special token", "special token", "begun in the prompt"],
)
def test_streamed_text_splits_no_character_and_shows_nothing_of_a_stop_string(stop, text, tokens, reason, llama_folder):
    tokenizer = Tokenizer(files.resolve(llama_folder))
    answer = tokenizer.encode("naïve<bot> 日本語 🙂 end")
    request = Request(tokenizer.encode("🙂🙂é"), SamplingParams(stop=stop), len(answer), set(), tokenizer)
    while request.finish_reason is None:
        assert text.startswith(request.text)
        request.accept(answer[len(request.tokens)])
    assert (request.text, len(request.tokens), request.finish_reason) == (text, tokens, reason)


@pytest.mark.parametrize("vocabulary", [7, 260, 128256])
def test_greedy_takes_the_first_of_the_likeliest_and_no_token_where_logits_are_not_finite(vocabulary, device):
    logits = torch.randint(-99, 99, (6, vocabulary), device=device).bfloat16()
    expected = [row.index(max(row)) for row in logits.tolist()[:3]]
    logits[3, 5], logits[4, -1], logits[5] = torch.nan, torch.inf, -torch.inf
    sampler = Sampler([SamplingParams(temperature=0)] * 6, 1, logits.device)
    assert sampler(logits, 0).tolist() == [*expected, NO_TOKEN, NO_TOKEN, NO_TOKEN]
