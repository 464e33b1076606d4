"""One prompt on its way to an answer: its tokens, its text, and why it ended."""

from collections.abc import Sequence, Set
from typing import Any, NamedTuple

from transformers.utils.logging import tqdm

from torchweld._engine.detokenizer import Detokenizer
from torchweld._engine.inputs import Input, InputParser
from torchweld._engine.sampling import SamplingParams
from torchweld._engine.text import Tokenizer


class Request:
    def __init__(
        self, prompt: list[int], params: SamplingParams, room: int, end_tokens: Set[int], tokenizer: Tokenizer
    ) -> None:
        """`room` is the most tokens that can follow the prompt."""
        self.prompt, self.params = prompt, params
        self.most_tokens = min(params.max_tokens, room)
        self.tokens: list[int] = []
        self.finish_reason: str | None = None
        self._stop_strings = tuple(params.stop or ())
        self._stop_tokens = {
            *(params.stop_token_ids or ()),
            *(() if params.ignore_eos else end_tokens),
            *tokenizer.special_tokens_among(self._stop_strings),  # they never show in the text
        }
        self._detokenizer = Detokenizer(tokenizer, prompt, self._stop_strings)

    @property
    def stops(self) -> tuple[list[int], list[str]]:
        return sorted(map(int, self._stop_tokens)), sorted(self._stop_strings)

    def accept(self, token: int) -> int:
        """Returns how many of its `most_tokens` this settles."""
        self.tokens.append(token)
        if token in self._stop_tokens or self._detokenizer.append(token):
            self.finish_reason = "stop"
        elif len(self.tokens) == self.most_tokens:
            self.finish_reason = "length"
        return 1 if self.finish_reason is None else 1 + self.most_tokens - len(self.tokens)

    @property
    def text(self) -> str:
        """Up to the stop token or string. Until the end, it leaves out what more tokens could still change."""
        return self._detokenizer.text if self.finish_reason is None else self._detokenizer.finish()


class InputProcessor(NamedTuple):
    """Turns prompts into requests for one model."""

    tokenizer: Tokenizer
    vocabulary: int
    end_tokens: Set[int]
    length: int  # of a prompt with its answer, at most

    @property
    def parser(self) -> InputParser:
        return InputParser(self.tokenizer, self.vocabulary, self.length)

    def request(self, prompt: Input | Sequence[int], params: SamplingParams) -> Request:
        """Raises unless the model can continue `prompt` as `params` ask."""
        tokens = (prompt if isinstance(prompt, Input) else self.parser.parse([prompt], [""])[0]).token_ids
        for token in params.stop_token_ids or ():
            if not 0 <= token < self.vocabulary:
                raise ValueError(f"token id {token} is outside the model's vocabulary of {self.vocabulary}")
        if params.stop:
            self.tokenizer.require("stop strings")
        return Request(tokens, params, self.length - len(tokens), self.end_tokens, self.tokenizer)


def progress_bar(requests: Sequence[Request], is_shown: bool) -> Any:
    total = sum(request.most_tokens for request in requests)
    return tqdm(total=total, desc="Generating", unit="token", disable=not (is_shown and requests))
