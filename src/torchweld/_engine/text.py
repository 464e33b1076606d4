"""Between text and tokens."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jinja2
from transformers import AutoTokenizer

from torchweld._checkpoint.files import Source

Conversation = Sequence[Mapping[str, Any]]

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "vocab.json")


class Tokenizer:
    """A model's tokenizer, which may be absent."""

    def __init__(self, source: Source | None) -> None:
        self._name = source.name if source else "the model"
        # Without any of these, transformers would make up an empty tokenizer.
        present = source is not None and any(source.find(file) for file in _TOKENIZER_FILES)
        self._tokenizer = _read_tokenizer(source) if source and present else None
        added = getattr(self._tokenizer, "added_tokens_decoder", {})
        self._special = {index: token.content for index, token in added.items() if token.special}

    @property
    def end_token(self) -> int | None:
        return getattr(self._tokenizer, "eos_token_id", None)

    @property
    def has_tokenizer(self) -> bool:
        return self._tokenizer is not None

    @property
    def has_chat_template(self) -> bool:
        return bool(getattr(self._tokenizer, "chat_template", None))

    def require(self, purpose: str) -> Any:
        if self._tokenizer is None:
            raise ValueError(f"{self._name} has no tokenizer, which {purpose} need")
        return self._tokenizer

    def is_special(self, token: int) -> bool:
        return token in self._special

    def special_tokens_among(self, texts: Iterable[str]) -> list[int]:
        return [token for text in texts for token, content in self._special.items() if content == text]

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeError as error:
            raise ValueError(f"the text is not valid Unicode: {error}") from None
        return self.require("text prompts").encode(text, add_special_tokens=add_special_tokens, verbose=False)

    def render(self, messages: Conversation, template_arguments: Mapping[str, Any] | None = None) -> str:
        """The text with which the model's chat template asks for the next answer. It has its own special tokens."""
        tokenizer = self.require("chats")
        if not self.has_chat_template:
            raise ValueError(f"{self._name} has no chat template")
        is_list = isinstance(messages, Sequence) and not isinstance(messages, str)
        if not (is_list and messages and all(map(_is_message, messages))):
            raise ValueError(f'a chat is a list of {{"role": ..., "content": ...}} messages, not {messages!r:.80}')
        arguments = {"add_generation_prompt": True, **(template_arguments or {}), "tokenize": False}
        try:
            return tokenizer.apply_chat_template(list(messages), **arguments)
        except (jinja2.TemplateError, TypeError) as error:
            raise ValueError(f"the model's chat template refuses the messages: {error}") from error

    def continuation(self, prompt: Sequence[int], tokens: Sequence[int]) -> str:
        """The text that `tokens` add. Decoded alone, they would lose a leading space in some tokenizers."""
        context = list(prompt[-8:])
        before, after = self._decode(context), self._decode([*context, *tokens])
        return after.removeprefix(before) if after.startswith(before) else self._decode(list(tokens))

    def _decode(self, tokens: list[int]) -> str:
        if self._tokenizer is None:
            return ""
        return self._tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)


def _read_tokenizer(source: Source) -> Any:
    source.read_json("tokenizer_config.json")  # the one that people edit; transformers' error would not name it
    try:
        return source.from_pretrained(AutoTokenizer)
    except Exception as error:  # the tokenizers library raises no narrower kind
        raise ValueError(f"the tokenizer of {source.name} cannot be read: {error!r}") from error


def _is_message(message: object) -> bool:
    return isinstance(message, Mapping) and "role" in message and ("content" in message or "tool_calls" in message)
