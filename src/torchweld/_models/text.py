"""Between text and tokens."""

from collections.abc import Iterable, Iterator, Sequence

from transformers import AutoTokenizer
from transformers.utils import cached_file

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "vocab.json")
_UNFINISHED_CHARACTER = "\N{REPLACEMENT CHARACTER}"


class Codec:
    """A model's tokenizer, which may be absent."""

    def __init__(self, name: str) -> None:
        self._name = name
        # Without any of these, transformers would make up an empty tokenizer.
        present = any(_has_file(name, file) for file in _TOKENIZER_FILES)
        self._tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False) if present else None

    @property
    def end_token(self) -> int | None:
        return getattr(self._tokenizer, "eos_token_id", None)

    @property
    def has_chat_template(self) -> bool:
        return bool(getattr(self._tokenizer, "chat_template", None))

    def encode(self, text: str, as_chat: bool = False) -> list[int]:
        if self._tokenizer is None:
            raise ValueError(f"{self._name} has no tokenizer, so prompts must be token ids")
        if as_chat:
            message = {"role": "user", "content": text}
            text = self._tokenizer.apply_chat_template([message], add_generation_prompt=True, tokenize=False)
        return self._tokenizer.encode(text, add_special_tokens=not as_chat, verbose=False)

    def continuation(self, prompt: Sequence[int], tokens: Sequence[int]) -> str:
        """The text that `tokens` add. Decoded alone, they would lose a leading space in some tokenizers."""
        context = list(prompt[-8:])
        before, after = self._decode(context), self._decode([*context, *tokens])
        return after.removeprefix(before) if after.startswith(before) else self._decode(list(tokens))

    def stream(self, prompt: Sequence[int], tokens: Iterable[int]) -> Iterator[str]:
        """A piece of text for each token, and a last one. A character split over tokens waits until it is whole."""
        seen: list[int] = []
        sent = 0
        for token in tokens:
            seen.append(token)
            whole = self.continuation(prompt, seen).rstrip(_UNFINISHED_CHARACTER)
            yield whole[sent:]
            sent = max(sent, len(whole))
        yield self.continuation(prompt, seen)[sent:]

    def _decode(self, tokens: list[int]) -> str:
        if self._tokenizer is None:
            return ""
        return self._tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)


def _has_file(name: str, file: str) -> bool:
    return cached_file(name, file, _raise_exceptions_for_missing_entries=False) is not None
