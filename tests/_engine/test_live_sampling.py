"""The sampling of an optimized model's `generate`, against transformers' own."""

import functools
import math

import pytest
import torch
from transformers import LogitsProcessorList, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from torchweld._engine.live import sampling


def rows_with_ties(device):
    scores = torch.randn(12, 5003) * 3
    scores[2:8] = (scores[2:8] * 2).round() / 2
    scores[8], scores[9, 3:], scores[10, 1:] = 0.25, -math.inf, -math.inf
    scores[11] = scores[11].clamp(max=4)
    return scores.to(device)


@pytest.mark.parametrize("top_k", [1, 7, 50, 6000])
@pytest.mark.parametrize("top_p", [0.0, 0.317, 0.953])
def test_top_p_after_top_k_keeps_the_tokens_that_transformers_keeps(top_k, top_p, device, monkeypatch):
    if device == "cpu":  # to order ties as a GPU does
        monkeypatch.setattr(torch, "sort", functools.partial(torch.sort, stable=True))
    theirs = LogitsProcessorList([TemperatureLogitsWarper(0.8), TopKLogitsWarper(top_k), TopPLogitsWarper(top_p)])
    ours, scores = sampling.quickened(theirs), rows_with_ties(device)
    assert len(ours) == 2
    assert torch.equal(ours(None, scores), theirs(None, scores))


def test_other_warpers_stay_as_they_are():
    class Own(TopPLogitsWarper):
        pass

    for last in (Own(0.5), TopPLogitsWarper(0.5, filter_value=-9.0), TopPLogitsWarper(0.5, min_tokens_to_keep=3)):
        theirs = LogitsProcessorList([TopKLogitsWarper(5), last])
        assert sampling.quickened(theirs) == theirs


def test_a_seed_draws_what_multinomial_draws(device):
    scores = rows_with_ties(device)
    scores[8] = 1e9
    torch.manual_seed(3)
    theirs = [torch.multinomial(scores.softmax(-1), 1)[:, 0].tolist() for _ in range(20)]
    torch.manual_seed(3)
    assert [sampling.draw(scores)[0].tolist() for _ in range(20)] == theirs


def test_a_row_with_no_distribution_is_marked(device):
    scores = torch.randn(4, 100, device=device)
    scores[0, 5], scores[1, 7], scores[2] = math.nan, math.inf, -math.inf
    process = sampling.quickened([TopKLogitsWarper(5), TopPLogitsWarper(0.9)])
    for each in (scores, process(None, scores)):
        assert sampling.draw(each)[1].tolist() == [False, False, False, True]
