"""Runs a step for any causal model: each sequence by itself, with the model's own code and cache."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor
from transformers import PreTrainedModel

from torchweld._compat.generation import Decoding
from torchweld._engine.packed import dummy_chunk
from torchweld._engine.scheduler import Chunk


class _State:
    def __init__(self, decoding: Decoding, tokens: Tensor) -> None:
        self.decoding, self.tokens = decoding, tokens  # [1, all that have come]
        self.computed = 0


class OwnCaches:
    """Stands where the paged cache does. Pages hold nothing here, but a sequence is known by its first."""

    def __init__(self) -> None:
        self.states: dict[int, _State] = {}
        self.page_count = 0

    def reserve(self, count: int) -> None:
        self.page_count = count

    def keep_only(self, first_pages: Collection[int]) -> None:
        self.states = {page: state for page, state in self.states.items() if page in first_pages}

    def release(self) -> None:
        self.states, self.page_count = {}, 0

    def clear_null_page(self) -> None:
        """Sequences share no memory."""


class GeneralSteps:
    """The model gets only the calls that `generate` makes: a whole prompt, and then one token at a time.

    Many recurrent layers cannot go on from their state by several tokens. So a prompt's chunks wait until one needs
    logits, and then all that have come are computed from the start.
    """

    def __init__(self, model: PreTrainedModel, caches: OwnCaches, length: int, token_table: Tensor) -> None:
        self._model, self._caches, self._length, self._token_table = model, caches, length, token_table

    def __call__(self, chunks: Sequence[Chunk]) -> Tensor:
        """The logits that `chunks` ask for."""
        ids = torch.tensor([token for chunk in chunks for token in chunk.tokens], device=self._token_table.device)
        tokens = self._token_table[ids][None].split([len(chunk.tokens) for chunk in chunks], 1)
        logits = [self._run(chunk, own) for chunk, own in zip(chunks, tokens, strict=True)]
        return torch.cat([each for each in logits if each is not None] or [torch.empty(0, 0)])

    def _run(self, chunk: Chunk, tokens: Tensor) -> Tensor | None:
        if chunk.start == 0:
            state = self._caches.states[chunk.block_table[0]] = _State(Decoding(self._model, self._length), tokens)
        else:
            state = self._caches.states[chunk.block_table[0]]
            state.tokens = torch.cat([state.tokens, tokens], 1)
        if not chunk.logits:
            return None
        follows, state.computed = 0 < state.computed == state.tokens.shape[1] - 1, state.tokens.shape[1]
        return state.decoding.decode(state.tokens) if follows else state.decoding.prefill(state.tokens, chunk.logits)

    def trace(self) -> None:
        """Nothing is compiled."""

    def run_common(self) -> None:
        """A model's own cache has no fixed address."""

    def try_out(self) -> None:
        """So that a model that cannot generate from tokens alone fails now, and by name."""
        first = dummy_chunk(1, 1)
        try:
            for chunk in (first, first._replace(start=1))[: self._length - 1]:
                self([chunk])
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise ValueError(
                f"LLM cannot run {type(self._model).__name__}: it does not generate from tokens alone ({error!r:.200})"
            ) from error
        finally:
            self._caches.keep_only(())
