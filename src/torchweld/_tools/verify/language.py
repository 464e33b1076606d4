"""Compares a language model's logits with those of its unfused run."""

import torch
import torch.nn.functional as F
from torch import Tensor

from torchweld._tools.verify.results import Language, Scores

NO_TARGET = -100

# One rounding that falls the other way changes later codes, so a right model drifts about as far as the noise.
_MOST_TIMES_THE_NOISE = 4
_NEGLIGIBLE_KL = 1e-4
_FEWEST_TOKENS = 32  # with fewer, the noise itself is too uncertain to judge by
_GROSS_KL = 0.5
_AT_A_TIME = 256


def compare(unfused: Tensor, fused: Tensor, other_precision: Tensor | None, targets: Tensor) -> Language:
    """Logits are [tokens, vocabulary], and `targets` has the token that follows each, or NO_TARGET."""
    if not unfused.amax(-1).isfinite().all():
        raise FloatingPointError("the model's logits are not finite even without torchweld's fusions")
    scores = _scores(fused, unfused, targets)
    noise = None
    if other_precision is not None and other_precision.amax(-1).isfinite().all():
        noise = None if torch.equal(other_precision, unfused) else _scores(other_precision, unfused, targets)
    mismatch = ""
    if not fused.amax(-1).isfinite().all():
        mismatch = "the fused model's logits are not finite"
    elif noise is None or len(targets) < _FEWEST_TOKENS:
        most = max(_GROSS_KL, _MOST_TIMES_THE_NOISE * noise.kl if noise else 0)
        mismatch = f"the fused model's KL divergence is over {most:.2g}" if scores.kl > most else ""
    elif scores.kl > _MOST_TIMES_THE_NOISE * noise.kl + _NEGLIGIBLE_KL:
        mismatch = f"the fused model's KL divergence is over {_MOST_TIMES_THE_NOISE} times the noise"
    return Language(len(targets), _scores(unfused, unfused, targets), scores, noise, mismatch)


def _scores(logits: Tensor, unfused: Tensor, targets: Tensor) -> Scores:
    divergence = surprise = 0.0
    for *pair, wanted in zip(*(each.split(_AT_A_TIME) for each in (logits, unfused, targets)), strict=True):
        ours, theirs = (each.double().log_softmax(-1) for each in pair)
        divergence += float(torch.where(theirs > -torch.inf, theirs.exp() * (theirs - ours), 0).sum())
        surprise += float(F.nll_loss(ours, wanted, ignore_index=NO_TARGET, reduction="sum"))
    scored = int((targets != NO_TARGET).sum())
    perplexity = float(torch.tensor(surprise / scored, dtype=torch.float64, device="cpu").exp()) if scored else None
    return Scores(
        divergence / len(targets), float((logits.argmax(-1) == unfused.argmax(-1)).float().mean()), perplexity
    )
