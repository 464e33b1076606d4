"""One prompt on its way to an answer: its tokens, its text, and why it ended."""

from collections.abc import Set

from torchweld._models.sampling import SamplingParams
from torchweld._models.text import Codec

_UNFINISHED_CHARACTER = "\N{REPLACEMENT CHARACTER}"
_CONTEXT_TOKENS = 4  # decoded before a stop string, so that its first character comes out as in the whole text


class Request:
    def __init__(
        self, prompt: list[int], params: SamplingParams, room: int, end_tokens: Set[int], codec: Codec
    ) -> None:
        """`room` is the most tokens that can follow the prompt."""
        self.prompt, self.params = prompt, params
        self.most_tokens = min(params.max_tokens, room)
        self.tokens: list[int] = []
        self.finish_reason: str | None = None
        self._codec = codec
        self._stop_strings = tuple(params.stop or ())
        self._stop_tokens = {
            *(params.stop_token_ids or ()),
            *(() if params.ignore_eos else end_tokens),
            *codec.special_tokens_among(self._stop_strings),  # they never show in the text
        }
        self._shown: list[int] = []
        # A token that shows is at least a byte.
        self._window = max((len(text.encode()) for text in self._stop_strings), default=0) + _CONTEXT_TOKENS

    def accept(self, token: int) -> None:
        self.tokens.append(token)
        if token in self._stop_tokens:
            self.finish_reason = "stop"
            return
        if not self._codec.is_special(token):
            self._shown.append(token)
        if self._stop_strings and self._has_stop_string():
            self.finish_reason = "stop"
        elif len(self.tokens) == self.most_tokens:
            self.finish_reason = "length"

    def _has_stop_string(self) -> bool:
        """Only the end is decoded, so that a step's cost does not grow with the answer."""
        earlier = self.prompt if len(self._shown) <= self._window else []
        end = self._codec.continuation(earlier, self._shown[-self._window :])
        return any(text in end for text in self._stop_strings)

    @property
    def text(self) -> str:
        """Up to the stop token or string. Until the end, it leaves out what more tokens could still change."""
        text = self._codec.continuation(self.prompt, self._shown)
        if self.finish_reason is not None:
            return text[: min((text.index(stop) for stop in self._stop_strings if stop in text), default=None)]
        text = text.rstrip(_UNFINISHED_CHARACTER)
        return text[: max(len(text) - max(map(len, self._stop_strings), default=1) + 1, 0)]
