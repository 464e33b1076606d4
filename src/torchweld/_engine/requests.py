"""One prompt on its way to its answers: their tokens, their text, and why they ended."""

import random
from array import array
from collections.abc import Sequence, Set
from dataclasses import dataclass

import torch

from torchweld._engine import sampler, sampling
from torchweld._engine.detokenizer import Detokenizer
from torchweld._engine.inputs import Input, InputParser
from torchweld._engine.outputs import Completion, Logprob, RequestOutput
from torchweld._engine.sampler import Draw
from torchweld._engine.sampling import SamplingParams
from torchweld._engine.text import Tokenizer

Scores = Sequence[tuple[int, float, int]]  # tokens with their log-probabilities and ranks, the row's own first


class Answer:
    """One of a request's `n` samples. It holds no reference to the request, so both are freed at once."""

    def __init__(self, request: "Request", index: int) -> None:
        self.index, self._params, self._prompt_length = index, request.params, len(request.prompt)
        self._most_tokens, self._stop_tokens, self._seed = (
            request.most_tokens,
            request.stop_tokens,
            request.seed + index,
        )
        self.tokens: list[int] = []
        self.logprobs: list[dict[int, Logprob]] = []
        self.finish_reason: str | None = None
        params, self._detokenizer = request.params, None
        self._has_penalties = sampling.has_penalties(params)
        is_plain = params.temperature == 0 and not (self._has_penalties or params.min_tokens)
        self._every_draw = Draw(params) if is_plain else None
        if params.detokenize and request.tokenizer.has_tokenizer:
            shown = params.skip_special_tokens, params.include_stop_str_in_output
            self._detokenizer = Detokenizer(request.tokenizer, request.prompt, params.stop or (), *shown)

    def draw(self, tokens: "array[int]") -> Draw:
        """How to choose the last of `tokens`, which begin with the prompt."""
        if self._every_draw is not None:
            return self._every_draw
        params, count = self._params, len(tokens) - 1 - self._prompt_length
        banned = tuple(self._stop_tokens) if count < params.min_tokens else ()
        history = tokens[:-1] if self._has_penalties else None
        return Draw(params, sampler.uniform(self._seed, count), history, self._prompt_length, banned)

    def accept(self, token: int) -> None:
        self.tokens.append(token)
        may_stop, text = len(self.tokens) > self._params.min_tokens, self._detokenizer
        if token in self._stop_tokens and may_stop:
            if text and self._params.include_stop_str_in_output:
                text.append(token, may_stop=False)
            self.finish_reason = "stop"
        elif text and text.append(token, may_stop):
            self.finish_reason = "stop"
        elif len(self.tokens) == self._most_tokens:
            self.finish_reason = "length"

    def completion(self) -> Completion:
        """Until the end, its text leaves out what more tokens could still change."""
        text = ""
        if self._detokenizer is not None:
            text = self._detokenizer.finish() if self.finish_reason else self._detokenizer.text
        if self._params.logprobs is None:
            return Completion(self.tokens.copy(), text, self.finish_reason, self.index)
        total = sum(scores[token].logprob for scores, token in zip(self.logprobs, self.tokens, strict=False))
        return Completion(self.tokens.copy(), text, self.finish_reason, self.index, self.logprobs.copy(), total)


class Request:
    def __init__(
        self,
        prompt: Input,
        params: SamplingParams,
        room: int,
        end_tokens: Set[int],
        tokenizer: Tokenizer,
        seed: int = 0,
    ) -> None:
        """`room` is the most tokens that can follow the prompt."""
        (self.prompt_text, self.prompt), self.params, self.tokenizer, self.seed = prompt, params, tokenizer, seed
        self.most_tokens = min(params.max_tokens or room, room)
        self.stop_tokens: Set[int] = frozenset() if params.ignore_eos else end_tokens
        if params.stop or params.stop_token_ids:
            special = tokenizer.special_tokens_among(params.stop or ())  # they may never show in the text
            self.stop_tokens = {*self.stop_tokens, *map(int, params.stop_token_ids or ()), *special}
        self.prompt_logprobs: list[dict[int, Logprob] | None] | None = (
            None if params.prompt_logprobs is None else [None]
        )
        self.answers = [Answer(self, index) for index in range(params.n)]
        self.error: Exception | None = None

    @property
    def finished(self) -> bool:
        return self.error is not None or all(answer.finish_reason for answer in self.answers)

    def logprobs_of(self, scores: Scores) -> dict[int, Logprob]:
        decodes = self.params.detokenize and self.tokenizer.has_tokenizer
        return {
            token: Logprob(logprob, rank, self.tokenizer.decode_token(token) if decodes else None)
            for token, logprob, rank in scores
        }

    def repair(self) -> None:
        """Works out the answers from their tokens again, since an interrupt may have come in the middle of one."""
        for index, old in enumerate(self.answers):
            new = Answer(self, index)
            new.logprobs = old.logprobs[: len(old.tokens)]
            for token in old.tokens:
                new.accept(token)
            self.answers[index] = new

    def output(self, index: int = 0) -> RequestOutput:
        """As it stands now."""
        completions = [answer.completion() for answer in self.answers]
        scores = self.prompt_logprobs and self.prompt_logprobs.copy()
        return RequestOutput(self.prompt_text, self.prompt, completions, scores, self.finished, index)


@dataclass(frozen=True)
class InputProcessor:
    """Turns prompts into requests for one model."""

    tokenizer: Tokenizer
    vocabulary: int
    end_tokens: Set[int]
    length: int  # of a prompt with its answer, at most
    seeds: random.Random | None = None  # for requests that have none; PyTorch's generator if None

    @property
    def parser(self) -> InputParser:
        return InputParser(self.tokenizer, self.vocabulary, self.length)

    def request(self, prompt: Input | Sequence[int], params: SamplingParams) -> Request:
        """Raises unless the model can continue `prompt` as `params` ask."""
        parsed = prompt if isinstance(prompt, Input) else self.parser.parse([prompt], [""])[0]
        sampling.check_vocabulary(params, self.vocabulary)
        if params.stop:
            self.tokenizer.require("stop strings")
        room = self.length - len(parsed.token_ids)
        return Request(parsed, params, room, self.end_tokens, self.tokenizer, self._seed(params))

    def _seed(self, params: SamplingParams) -> int:
        if params.seed is not None or params.temperature == 0:
            return int(params.seed or 0)
        return self.seeds.getrandbits(62) if self.seeds else int(torch.randint(1 << 62, (), device="cpu"))
