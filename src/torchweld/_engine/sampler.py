"""Chooses and scores a token for each row of logits, and never waits for the GPU."""

import math
import struct
from array import array
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchweld._engine.logits_processors import process_, upload
from torchweld._engine.sampling import SamplingParams
from torchweld._ir.gpus import Needs
from torchweld._ops import family
from torchweld._reference import sampling as reference
from torchweld._reference.sampling import GREEDY_BELOW, NO_TOKEN, SETTINGS

# Peak scratch. Rows are copied or sorted an eighth of `most_rows` at a time, at up to 64 bytes a logit.
BYTES_PER_LOGIT = 8
_CHUNKS = 8
_SMALLEST_CHUNK = 8  # rows: fewer would save little memory for many launches
_ALIGNED_LOGITS = 16  # fill 64 bytes

_MASK = 2**64 - 1
_GOLDEN = 0x9E3779B97F4A7C15
_pack_settings = struct.Struct(f"{len(SETTINGS)}d").pack


def _mix(bits: int) -> int:
    """SplitMix64's output function."""
    bits &= _MASK
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB & _MASK
    return bits ^ bits >> 31


def uniform(seed: int, index: int) -> float:
    """The random number in [0, 1) for a sequence's `index`-th new token."""
    return (_mix(_mix(int(seed)) + (index + 1) * _GOLDEN) >> 11) * 2.0**-53


class Draw(NamedTuple):
    """What to do with one row of logits."""

    params: SamplingParams
    uniform: float = 0.0
    history: "array[int] | None" = None  # for penalties: the prompt, then the answer. The last may be a pending id
    prompt_length: int = 0
    banned: Sequence[int] = ()  # stop and end tokens, until min_tokens is reached
    target: int | None = None  # in a prompt, the token that follows: it is scored, and nothing is sampled


class Sampled(NamedTuple):
    tokens: list[int]
    logprobs: dict[int, list[tuple[int, float, int]]]  # by row: (token, logprob, rank) of its token, then the top k


class _Scores(NamedTuple):
    """Log-probabilities on their way to the host. Column 0 is for the row's own token."""

    rows: list[int]
    tokens: Tensor
    logprobs: Tensor
    ranks: Tensor  # of the rows' own tokens

    def entries(self) -> Iterator[tuple[int, list[tuple[int, float, int]]]]:
        lists = self.tokens.tolist(), self.logprobs.tolist(), self.ranks.tolist()
        for row, tokens, logprobs, rank in zip(self.rows, *lists, strict=True):
            yield row, list(zip(tokens, logprobs, (rank, *range(1, len(tokens))), strict=True))


class Sampler:
    """The host schedules a step before it knows the last one's tokens, and names them by pending ids.

    `table[t]` is `t` for a real token, and `table[vocabulary + r]` is what row `r` of the last call chose, or 0.
    """

    def __init__(self, vocabulary: int, most_rows: int, device: torch.device, batch_invariant: bool = False) -> None:
        self.table = torch.arange(vocabulary + most_rows, device=device)
        self._vocabulary, self._device = vocabulary, self.table.device
        self._chosen = self.table[vocabulary:].zero_()
        self._chunk = max(most_rows // _CHUNKS, _SMALLEST_CHUNK)
        self._kernel, self._is_invariant = None, batch_invariant
        if (gpu := family.gpu_for(self._device, Needs.KERNELS)) is not None:
            from torchweld._kernels.sampling.plan import SamplingKernel

            self._kernel = SamplingKernel(gpu)
        elif batch_invariant:
            self._chunk = 1

    @torch.inference_mode()
    def __call__(
        self, logits: Tensor, draws: Sequence[Draw], agree: Callable[[Tensor], Tensor] | None = None
    ) -> Callable[[], Sampled]:
        """Queues the work, and returns a function that waits for it. `agree` broadcasts the tokens in place."""
        if len(draws) != logits.shape[0] or len(draws) > self._chosen.shape[0]:
            raise ValueError(f"{len(draws)} draws for {len(logits)} rows, of at most {len(self._chosen)}")
        if not draws:
            return lambda: Sampled([], {})
        if logits.shape[1] > self._vocabulary:  # a token past it would read as a pending id
            logits = logits[:, : self._vocabulary]
        special = [
            row
            for row, (params, _, history, _, banned, target) in enumerate(draws)
            if history or banned or target is not None or params.logit_bias or params.allowed_token_ids
        ]
        is_final = not special and agree is None
        with torch.cuda.device_of(logits):
            tokens = self._sample(logits, draws, self._chosen if is_final else None)
            if not is_final:
                self._revise(tokens, logits, draws, special)
                if agree is not None:
                    agree(tokens)
                torch.clamp(tokens, min=0, out=self._chosen[: len(draws)])
            scores = list(self._score(logits, draws, tokens))
            on_host = _download(tokens)
            copied = torch.cuda.current_stream().record_event() if logits.is_cuda else None

        def wait() -> Sampled:
            if copied is not None:
                copied.synchronize()
            return Sampled(on_host.tolist(), dict(entry for each in scores for entry in each.entries()))

        return wait

    def warm_up(self, logits: Tensor, most_rows: int) -> None:
        """Launches each kernel on copies of one row of `logits`."""
        for params in (SamplingParams(temperature=0), SamplingParams(top_p=0.5)):
            for rows in (1, most_rows):
                self(logits.repeat(rows, 1), [Draw(params)] * rows)()

    def _sample(self, logits: Tensor, draws: Sequence[Draw], chosen: Tensor | None = None) -> Tensor:
        """Also writes the tokens to the start of `chosen`, with 0 for NO_TOKEN."""
        settings = None
        if any(draw.params.temperature >= GREEDY_BELOW and draw.target is None for draw in draws):
            packed = [_pack_settings(p.temperature, p.top_k, p.top_p, p.min_p, u) for p, u, _, _, _, _ in draws]
            settings = upload(array("d", b"".join(packed)), self._device).view(len(draws), -1)
        if self._kernel is not None:
            return self._kernel(logits, settings, chosen)
        if settings is None:
            tokens = reference.sample(logits, None)
        else:
            tokens = torch.cat(list(map(reference.sample, logits.split(self._chunk), settings.split(self._chunk))))
        if chosen is not None:
            chosen[: len(draws)] = tokens.clamp(min=0)
        return tokens

    def _revise(self, tokens: Tensor, logits: Tensor, draws: Sequence[Draw], rows: list[int]) -> None:
        """Replaces the tokens of rows that have a target or changed logits. The model's own must still be finite."""

        def replace(index: Tensor, new: Tensor) -> None:
            tokens.scatter_(0, index, new.masked_fill_(tokens.take(index) == NO_TOKEN, NO_TOKEN))

        if targets := {row: target for row in rows if (target := draws[row].target) is not None}:
            replace(*upload(array("q", [*targets, *targets.values()]), self._device).view(2, -1))
        for chunk, index, copy in self._copies(logits, [row for row in rows if row not in targets]):
            chunk_draws = [draws[row] for row in chunk]
            process_(copy, chunk_draws, self.table)
            replace(index, self._sample(copy, chunk_draws))

    def _score(self, logits: Tensor, draws: Sequence[Draw], tokens: Tensor) -> Iterator[_Scores]:
        """Rows are grouped by their k, on which the order of ties may depend."""
        groups: dict[int, list[int]] = {}
        for row, draw in enumerate(draws):
            if (count := draw.params.logprobs if draw.target is None else draw.params.prompt_logprobs) is not None:
                groups.setdefault(int(count), []).append(row)
        for count, rows in groups.items():
            for chunk, index, copy in self._copies(logits, rows):
                logprobs = _aligned_log_softmax(copy) if self._is_invariant else copy.log_softmax(1)
                own, most = tokens.take(index)[:, None], self._vocabulary if count < 0 else count
                own_logprob = logprobs.gather(1, own.clamp(min=0))
                ranks = (logprobs >= own_logprob).sum(1, dtype=torch.int32)
                top, likeliest = _stable_topk(logprobs, most) if self._is_invariant and most else logprobs.topk(most)
                results = torch.cat([own, likeliest], 1), torch.cat([own_logprob, top], 1), ranks
                yield _Scores(chunk, *map(_download, results))

    def _copies(self, logits: Tensor, rows: list[int]) -> Iterator[tuple[list[int], Tensor, Tensor]]:
        """Chunks of `rows`, each also on the device, with their logits in fp32 and as wide as the vocabulary."""
        for start in range(0, len(rows), self._chunk):
            chunk = rows[start : start + self._chunk]
            index = upload(array("q", chunk), self._device)
            copy = logits.index_select(0, index).float()
            if missing := self._vocabulary - copy.shape[1]:
                copy = torch.nn.functional.pad(copy, (0, missing), value=-math.inf)
            yield chunk, index, copy


def _aligned_log_softmax(logits: Tensor) -> Tensor:
    """PyTorch's kernel sums a row in an order that follows its address."""
    width = logits.shape[1]
    return torch.nn.functional.pad(logits, (0, -width % _ALIGNED_LOGITS), value=-math.inf).log_softmax(1)[:, :width]


def _stable_topk(logprobs: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Ties go to the lower token. `topk` has no rule for them, and chooses its kernel by the number of rows."""
    ranked, tokens = logprobs.sort(descending=True, stable=True)
    return ranked[:, :count], tokens[:, :count]


def _download(tensor: Tensor) -> Tensor:
    """Into pinned memory, which holds the values once the stream gets there."""
    return tensor.to("cpu", non_blocking=tensor.is_cuda)
