"""What `batch_invariant=True` covers: checks of a model, of its compiled graphs, and at last of its bits."""

import functools
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers import PreTrainedModel

from torchweld._compiler import report
from torchweld._compiler.backend import entry
from torchweld._compiler.passes import batch_invariant
from torchweld._engine import memory
from torchweld._engine.limits import Limits
from torchweld._engine.packed import dummy_chunk
from torchweld._engine.scheduler import Chunk
from torchweld._hf.attention import latent
from torchweld._hf.attention.probe import AttentionSupport
from torchweld._hf.compiled_layers import Backend
from torchweld._hf.decoder import Decoder
from torchweld._ir.gpus import Needs
from torchweld._ir.paging import NULL_PAGE, pages_for
from torchweld._ops import family

_TRIAL_TOKENS = 100  # more than one step of attention
_TOKEN_STRIDE = 7919  # a prime, which spreads the trial's tokens over the vocabulary


def has_kernels(device: torch.device) -> bool:
    return family.gpu_for(device, Needs.KERNELS) is not None


def choose_backend(backend: Any, disabled: frozenset[str], device: torch.device) -> Backend:
    """For a device that has kernels."""
    if backend != "torchweld" or "matmul" in disabled:
        asked = "disable=['matmul']" if backend == "torchweld" else f"backend={backend!r}"
        raise ValueError(f"batch_invariant=True needs torchweld's matmuls, which {asked} leaves out")
    return functools.partial(entry.for_invariant_engine, disabled=disabled, is_cpu=device.type == "cpu")


def refuse(model: PreTrainedModel, reason: str) -> NoReturn:
    raise ValueError(f"batch_invariant=True does not cover {type(model).__name__}: {reason}")


def check_model(model: PreTrainedModel, parts: Decoder, support: AttentionSupport) -> None:
    if parts.states:
        refuse(model, "it has recurrent state")
    if not support.windows:
        refuse(model, support.remarks[0].reason)
    if latent.modules(model):
        refuse(model, "it has latent attention")
    if reason := memory.why_alone(model, parts):
        refuse(model, reason)


def check_limits(model: PreTrainedModel, limits: Limits) -> None:
    if (most := limits.shared_length) < limits.length:
        refuse(model, f"LongRoPE changes its frequencies past {most} tokens; set max_model_len to that or less")


def check_graphs(model: PreTrainedModel, missed: Iterable[report.Remark]) -> None:
    for each in missed:
        if each.fusion == batch_invariant.NAME:
            place = " at ".join(filter(None, (each.module, report.file_and_line(each.source))))
            refuse(model, f"in {place}, {each.reason}")


def check_bits(
    model: PreTrainedModel, run: Callable[[Sequence[Chunk]], Tensor], limits: Limits, reserve: Callable[[int], None]
) -> None:
    """Holds the logits of a prompt's token against those of the same token, decoded in steps of every size.

    The kernels' tiles still vary with the size, and only the hardware can show that this changes no bit.
    """
    count = min(_TRIAL_TOKENS, limits.length)
    reserve(pages := pages_for(count) * len(limits.windows))
    tokens = array("q", [(index + 1) * _TOKEN_STRIDE % limits.vocabulary for index in range(count)])
    block_table = array("i", range(NULL_PAGE + 1, NULL_PAGE + 1 + pages))
    # In its prompt, a token in the middle also has later slots to hide.
    middle, last = count // 2, count - 1
    expected = run([Chunk(tokens, 0, block_table, count - middle)]).contiguous().view(torch.uint8).clone()
    for size, position in [(1, middle), *((size, last) for size in _sizes(limits.step_tokens))]:
        logits = run([*_others(size - 1, limits), Chunk(tokens[position : position + 1], position, block_table, 1)])
        if not torch.equal(logits[-1].contiguous().view(torch.uint8), expected[position - middle]):
            refuse(model, f"on {model.device}, a token's logits in a step of {size} differ from those in its prompt")


def _sizes(most: int) -> list[int]:
    return [*(1 << power for power in range((most - 1).bit_length())), most]


def _others(tokens: int, limits: Limits) -> Iterator[Chunk]:
    """As many decode tokens as a step may have, and prompts for the rest."""
    groups, decodes = len(limits.windows), min(tokens, limits.sequences - 1)
    yield from [dummy_chunk(1, groups)] * decodes
    for done in range(decodes, tokens, limits.length):
        yield dummy_chunk(min(tokens - done, limits.length), groups, logits=0)
