"""Prefills a prompt at a rounded length, so that a CUDA graph serves every prompt of about that length.

Without one, the host takes longer to launch a layer than the GPU takes to run it, even for thousands of tokens.
"""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from torchweld._engine import cuda_graph
from torchweld._engine.batches import Forward, Step
from torchweld._engine.batching import SLOT_ALIGNMENT, round_up
from torchweld._hf.cache import BatchCache, LayerCache, RaggedLayerCache

_LENGTH_STEP = 128  # a matmul's tile
LONGEST_RECORDED = 4096
_WIDEST = torch.int64


def _rounded(length: int) -> int:
    is_short = length < _LENGTH_STEP
    return max(1 << (length - 1).bit_length(), SLOT_ALIGNMENT) if is_short else round_up(length, _LENGTH_STEP)


def _as_input(prompt: Sequence[int]) -> Tensor:
    """The last token's position, and then the tokens."""
    return torch.tensor([len(prompt) - 1, *prompt], device="cpu")


def _step(staged: Tensor, length: int, layers: Sequence[RaggedLayerCache]) -> Step:
    """The last token repeats at its own position, so the padding is as finite as it is, and RoPE sees no later one."""
    last, slots = staged[:1], torch.arange(length, device=staged.device)
    positions = slots.minimum(last)
    is_token = torch.ones(1, layers[0].get_max_length(), dtype=torch.bool, device=staged.device)
    cache = BatchCache(layers=list[LayerCache](layers)).set_slots(slots=slots, start=0)
    return Step(staged[1:][positions][None], positions[None], is_token, cache, last)


def _first_slots(cached: Tensor, count: int) -> Tensor:
    """PyTorch copies strided tensors element by element, so wide elements are faster."""
    slots = cached[:, :, :count]
    return slots if slots.shape[3] * slots.itemsize % _WIDEST.itemsize else slots.view(_WIDEST)


class _Stage:
    """The input, the cache and the memory that recordings share. The longest comes first, so the others fit in."""

    def __init__(self, length: int, like: Sequence[RaggedLayerCache]) -> None:
        def empty(cached: Tensor) -> Tensor:
            return cached.new_empty(1, cached.shape[1], length, cached.shape[3])

        self.length = length
        self._layers = [RaggedLayerCache(empty(each.keys), empty(each.values), each.window) for each in like]
        self._staged_input = torch.zeros(1 + length, dtype=torch.long, device=like[0].keys.device)
        self._recordings: dict[int, cuda_graph.Recording | None] = {}

    def replay(
        self, prompt: Sequence[int], length: int, layers: Sequence[RaggedLayerCache], forward: Forward
    ) -> Tensor | None:
        """None if the forward cannot be recorded."""
        self._staged_input[: 1 + len(prompt)].copy_(_as_input(prompt), non_blocking=True)
        if length not in self._recordings:
            self._recordings[length] = cuda_graph.record(
                lambda: forward(_step(self._staged_input, length, self._layers)),
                self._staged_input.device,
                beside=next(filter(None, self._recordings.values()), None),
            )
        if (recording := self._recordings[length]) is None:
            return None
        logits = recording.replay().clone()
        for own, staged in zip(layers, self._layers, strict=True):
            _first_slots(own.keys, len(prompt)).copy_(_first_slots(staged.keys, len(prompt)))
            _first_slots(own.values, len(prompt)).copy_(_first_slots(staged.values, len(prompt)))
        return logits


class RoundedPrefill:
    """For causal attention, which keeps the padding from the prompt. A replay has the numbers of a plain run."""

    def __init__(self) -> None:
        self._seen: Counter[int] = Counter()
        self._stage: _Stage | None = None

    def __call__(
        self, forward: Forward, may_record: bool, prompt: Sequence[int], layers: Sequence[RaggedLayerCache]
    ) -> Tensor:
        """Fills `layers`, and returns the logits after the prompt. A length is recorded when it comes again."""
        length = min(_rounded(len(prompt)), layers[0].get_max_length())
        self._seen[length] += 1
        if may_record and self._seen[length] > 1 and length <= LONGEST_RECORDED:
            if self._stage is None or self._stage.length < length:
                self._stage = None  # frees the old one first
                self._stage = _Stage(length, layers)
            if (logits := self._stage.replay(prompt, length, layers, forward)) is not None:
                return logits
        return forward(_step(_as_input(prompt).to(layers[0].keys.device), length, layers)).clone()
