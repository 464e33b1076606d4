"""Choosing a token from each row of logits."""

import torch
from torch import Tensor

NO_TOKEN = -1  # the row's logits are not finite: any NaN or +inf, or all -inf
GREEDY_BELOW = 1e-5  # a temperature, as in vLLM
SETTINGS = ("temperature", "top_k", "top_p", "min_p", "uniform")  # of a row, in fp64


def sample(logits: Tensor, settings: Tensor | None) -> Tensor:
    """A token, or NO_TOKEN, for each row. `settings` is [rows, SETTINGS], or None if all rows are greedy."""
    best, tokens = logits.max(1)
    if settings is not None:
        is_greedy = (settings[:, 0] < GREEDY_BELOW) | (settings[:, 1] == 1)
        tokens = tokens.where(is_greedy, _draw(logits, best[:, None], *settings.split(1, 1)))
    return tokens.where(best.isfinite(), NO_TOKEN)


def _draw(
    logits: Tensor, best: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor, uniform: Tensor
) -> Tensor:
    """Inverts the cumulative distribution in token order. Ties at a threshold are kept."""
    width = logits.shape[1]
    ranked = logits.sort(descending=True).values
    kth = ranked.gather(1, top_k.where(top_k > 0, width).clamp(max=width).long() - 1)

    def weights(values: Tensor, least: Tensor) -> Tensor:
        scaled = (values - best.double()).div_(temperature).exp_()
        return scaled.masked_fill_((scaled < min_p) | (values < least), 0)

    totals = weights(ranked, kth).cumsum_(1)
    last_kept = torch.searchsorted(totals, top_p * totals[:, -1:]).clamp_(max=width - 1)  # only NaN searches past it
    totals = weights(logits, ranked.gather(1, last_kept).where(top_p < 1, kth)).cumsum_(1)
    return torch.searchsorted(totals, uniform * totals[:, -1:], right=True)[:, 0].clamp_(max=width - 1)
