"""Incremental decoding: an answer's text as its tokens arrive, up to a stop string."""

import itertools
from collections.abc import Sequence

from tokenizers.decoders import DecodeStream

from torchweld._engine.text import Tokenizer

_REPLACEMENT = "\N{REPLACEMENT CHARACTER}"  # what the bytes of an unfinished character decode to
_UNFINISHED_TOKENS = 3  # an unfinished character has at most three bytes
_CONTEXT_TOKENS = 8
_MAX_PENDING_TOKENS = 32


class Detokenizer:
    """The text that one answer adds to its prompt, at a constant cost for each token."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        stop: Sequence[str] = (),
        skip_special_tokens: bool = True,
        include_stop_str_in_output: bool = False,
    ) -> None:
        self._decoder = _IncrementalDecoder(tokenizer, prompt, skip_special_tokens)
        self._stop, self._includes_stop = stop, include_stop_str_in_output
        self._tail_length = max(map(len, stop), default=1) - 1
        self._pieces: list[str] = []
        self._tail = ""  # the end of the text, in which a stop string may have begun
        self._is_finished = False
        self.stop_string: str | None = None  # the one that ended the text

    def append(self, token: int, may_stop: bool = True) -> bool:
        """Adds a token, and says whether it completes a stop string. Tokens after that are ignored."""
        if self._is_finished or not (piece := self._decoder.step(token)):
            return False
        text = self._tail + piece
        if may_stop and self._stop:
            starts = ((text.find(stop, max(len(self._tail) - len(stop) + 1, 0)), stop) for stop in self._stop)
            if found := [each for each in starts if each[0] >= 0]:
                start, stop = min(found)
                self.stop_string = stop
                self._end_with(text[:start] + stop * self._includes_stop)
                return True
        settled = max(len(text) - self._tail_length, 0)
        self._pieces.append(text[:settled])
        self._tail = text[settled:]
        return False

    @property
    def text(self) -> str:
        """The text so far that no later token can change."""
        self._pieces = ["".join(self._pieces)]
        tail = self._tail
        if not self._includes_stop:
            begun = (start for start in range(len(tail)) if any(stop.startswith(tail[start:]) for stop in self._stop))
            tail = tail[: next(begun, None)]
        return self._pieces[0] + tail

    def finish(self) -> str:
        """The final text. A character that the answer left unfinished becomes U+FFFD."""
        if not self._is_finished:
            self._end_with(self._tail + self._decoder.flush())
        return self.text

    def _end_with(self, text: str) -> None:
        self._pieces.append(text)
        self._tail, self._is_finished = "", True


class _IncrementalDecoder:
    """Turns tokens into whole characters.

    `DecodeStream` takes the tokens that are whole characters. It hides the text of any other until a character ends,
    and cannot go on after a stray byte, so those are decoded in a short window, as are all tokens without a backend.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], skip_special_tokens: bool) -> None:
        self._tokenizer, self._skips_special = tokenizer, skip_special_tokens
        earlier = reversed(prompt if tokenizer.has_tokenizer else ())
        shown = (token for token in earlier if tokenizer.has_text(token, skip_special_tokens))
        # Decoded without the tokens before it, a token may lose its leading space.
        self._context = list(itertools.islice(shown, _CONTEXT_TOKENS))[::-1]
        self._pending: list[int] = []  # the tokens since the text last ended in a whole character
        self._sent = 0  # characters of theirs that were returned
        self._stream: DecodeStream | None = None
        self._is_primed = False

    def step(self, token: int) -> str:
        """The characters that `token` completes."""
        if not self._tokenizer.has_text(token, self._skips_special):
            return ""
        if not self._is_primed:
            self._prime(self._context)
        if piece := self._stream_step(token):
            self._context = [token]
            return piece
        self._stream = None
        self._pending.append(token)
        text = self._pending_text()
        whole = text.rstrip(_REPLACEMENT)
        piece, self._sent = whole[self._sent :], max(self._sent, len(whole))
        if text and text == whole:
            self._prime(self._context + self._pending)
        elif len(self._pending) > _MAX_PENDING_TOKENS:
            piece += self._shorten_pending(len(text) - self._sent)
        return piece

    def flush(self) -> str:
        """What `step` has held back."""
        return self._pending_text()[self._sent :] if self._pending else ""

    def _stream_step(self, token: int) -> str | None:
        if self._stream is None or (backend := self._tokenizer.backend) is None:
            return None
        try:
            return self._stream.step(backend, token)
        except Exception:  # the token changes earlier text; the library raises no narrower kind
            return None

    def _prime(self, tokens: list[int]) -> None:
        """Starts anew after `tokens`, on a character's first byte: byte fallback loses a whole run to a stray one."""
        self._pending, self._sent, self._is_primed = [], 0, True
        if last := self._last_character(tokens):
            self._context, self._stream = last, DecodeStream(last, self._skips_special)
        else:
            counts = (count for count in range(1, _UNFINISHED_TOKENS) if self._last_character(tokens[:-count]))
            self._context = tokens[-next(counts, _UNFINISHED_TOKENS) :]

    def _last_character(self, tokens: list[int]) -> list[int]:
        """The fewest last tokens whose text ends in a whole character, or none."""
        for count in range(1, min(len(tokens), _CONTEXT_TOKENS) + 1):
            if self._decode(tokens[-count:])[-1:] not in ("", _REPLACEMENT):
                return tokens[-count:]
        return []

    def _pending_text(self) -> str:
        before, after = self._decode(self._context), self._decode(self._context + self._pending)
        for prefix in (before, before.rstrip(_REPLACEMENT)):  # the answer may finish the prompt's last character
            if after.startswith(prefix):
                return after[len(prefix) :]
        return self._decode(self._pending)

    def _shorten_pending(self, unsent: int) -> str:
        """Keeps only the tokens that may yet become a character, and returns the U+FFFDs of the others."""
        self._context, self._pending = [], self._pending[-_UNFINISHED_TOKENS:]
        text = self._decode(self._pending)
        kept = min(len(text) - len(text.rstrip(_REPLACEMENT)), max(unsent, 0))
        self._sent = len(text) - kept
        return _REPLACEMENT * (unsent - kept)

    def _decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, self._skips_special)
