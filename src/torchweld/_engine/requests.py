"""One prompt on its way to an answer: its tokens, its text, and why it ended."""

import operator
from collections.abc import Sequence, Set
from typing import Any, NamedTuple

from transformers.utils.logging import tqdm

from torchweld._engine.sampling import SamplingParams
from torchweld._engine.text import Tokenizer

_UNFINISHED_CHARACTER = "\N{REPLACEMENT CHARACTER}"
_CONTEXT_TOKENS = 4  # decoded before a stop string, so that its first character comes out as in the whole text


class Request:
    def __init__(
        self, prompt: list[int], params: SamplingParams, room: int, end_tokens: Set[int], tokenizer: Tokenizer
    ) -> None:
        """`room` is the most tokens that can follow the prompt."""
        self.prompt, self.params = prompt, params
        self.most_tokens = min(params.max_tokens, room)
        self.tokens: list[int] = []
        self.finish_reason: str | None = None
        self._tokenizer = tokenizer
        self._stop_strings = tuple(params.stop or ())
        self._stop_tokens = {
            *(params.stop_token_ids or ()),
            *(() if params.ignore_eos else end_tokens),
            *tokenizer.special_tokens_among(self._stop_strings),  # they never show in the text
        }
        self._shown: list[int] = []
        # A token that shows is at least a byte.
        self._window = max((len(text.encode()) for text in self._stop_strings), default=0) + _CONTEXT_TOKENS

    @property
    def stops(self) -> tuple[list[int], list[str]]:
        return sorted(map(int, self._stop_tokens)), sorted(self._stop_strings)

    def accept(self, token: int) -> int:
        """Returns how many of its `most_tokens` this settles."""
        self.tokens.append(token)
        is_stop = token in self._stop_tokens
        if not (is_stop or self._tokenizer.is_special(token)):
            self._shown.append(token)
        if is_stop or (self._stop_strings and self._has_stop_string()):
            self.finish_reason = "stop"
        elif len(self.tokens) == self.most_tokens:
            self.finish_reason = "length"
        return 1 if self.finish_reason is None else 1 + self.most_tokens - len(self.tokens)

    def _has_stop_string(self) -> bool:
        """Only the end is decoded, so that a step's cost does not grow with the answer."""
        earlier = self.prompt if len(self._shown) <= self._window else []
        end = self._tokenizer.continuation(earlier, self._shown[-self._window :])
        return any(text in end for text in self._stop_strings)

    @property
    def text(self) -> str:
        """Up to the stop token or string. Until the end, it leaves out what more tokens could still change."""
        text = self._tokenizer.continuation(self.prompt, self._shown)
        if self.finish_reason is not None:
            return text[: min((text.index(stop) for stop in self._stop_strings if stop in text), default=None)]
        text = text.rstrip(_UNFINISHED_CHARACTER)
        return text[: max(len(text) - max(map(len, self._stop_strings), default=1) + 1, 0)]


class InputProcessor(NamedTuple):
    """Turns prompts into requests for one model."""

    tokenizer: Tokenizer
    vocabulary: int
    end_tokens: Set[int]
    length: int  # of a prompt with its answer, at most

    def request(self, prompt: str | Sequence[int], params: SamplingParams, is_rendered_chat: bool = False) -> Request:
        """Raises unless the model can continue `prompt`."""
        if isinstance(prompt, str):
            tokens = self.tokenizer.encode(prompt, add_special_tokens=not is_rendered_chat) if prompt else []
        else:
            try:
                tokens = list(map(operator.index, prompt))
            except TypeError:
                raise TypeError(f"a prompt is a string or a list of token ids, not {prompt!r:.80}") from None
        limit = self.length
        if not tokens:
            raise ValueError(f"the prompt is empty; it needs 1 to {limit - 1} tokens")
        if len(tokens) >= limit:
            raise ValueError(f"the prompt is too long: {len(tokens)} tokens, but the limit is {limit} with the answer")
        for token in (min(tokens), max(tokens), *(params.stop_token_ids or ())):
            if not 0 <= token < self.vocabulary:
                raise ValueError(f"token id {token} is outside the model's vocabulary of {self.vocabulary}")
        if params.stop:
            self.tokenizer.require("stop strings")
        return Request(tokens, params, limit - len(tokens), self.end_tokens, self.tokenizer)


def progress_bar(requests: Sequence[Request], is_shown: bool) -> Any:
    total = sum(request.most_tokens for request in requests)
    return tqdm(total=total, desc="Generating", unit="token", disable=not (is_shown and requests))
