"""A model's tokenizer and chat template."""

import contextlib
import functools
import reprlib
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jinja2
import tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerBase
from transformers.utils import is_mistral_common_available

from torchweld._checkpoint.files import Source
from torchweld._engine.messages import Conversation, arguments_in, normalize, shows_as_python, with_parsed_arguments

# The tokenizers library takes hundreds of bytes for each one of text, and aborts the process if it cannot get them.
MAX_TEXT_BYTES = 8 << 20
_BATCH_CHARACTERS = 1 << 18

_MISTRAL_FILE = "tekken.json"
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", _MISTRAL_FILE, "tokenizer_config.json")
_PROBE = "torchweld probe"


class Tokenizer:
    """A model's tokenizer, which may be absent. Any number of threads may use it at once."""

    def __init__(self, source: Source | PreTrainedTokenizerBase | None) -> None:
        self._name = source.name if isinstance(source, Source) else "the model"
        self._tokenizer: Any = source
        self._is_mistral = type(source).__name__ == "MistralCommonBackend"
        if isinstance(source, Source):
            # Without any of these, transformers would make up an empty tokenizer.
            found = next((file for file in _TOKENIZER_FILES if source.find(file)), None)
            # Mistral's own format is the last resort, so that installing mistral-common changes no other model's
            # prompts. transformers can read it without that package, but then loses the start and end tokens.
            self._is_mistral = found == _MISTRAL_FILE
            is_readable = found and (not self._is_mistral or is_mistral_common_available())
            self._tokenizer = _read_tokenizer(source, self._is_mistral) if is_readable else None
        backend = getattr(self._tokenizer, "backend_tokenizer", None)
        self.backend = backend if isinstance(backend, tokenizers.Tokenizer) else None
        self._size = len(self._tokenizer) if self._tokenizer is not None else 0
        self._special = _special_tokens(self._tokenizer, self.backend is not None)
        self._special_ids = frozenset(self._special.values())
        self._needs_parts: dict[str, bool] = {}  # by template
        self._lock = threading.Lock()  # transformers sets the backend's padding and truncation as it encodes

    @property
    def end_token(self) -> int | None:
        return getattr(self._tokenizer, "eos_token_id", None)

    @property
    def has_tokenizer(self) -> bool:
        return self._tokenizer is not None

    @property
    def has_chat_template(self) -> bool:
        return self.has_tokenizer and (self._is_mistral or bool(getattr(self._tokenizer, "chat_template", None)))

    @property
    def hf_tokenizer(self) -> Any:
        """transformers' own object, or None."""
        return self._tokenizer

    def require(self, purpose: str) -> Any:
        if self._tokenizer is None:
            advice = f"; install mistral-common to read its {_MISTRAL_FILE}" * self._is_mistral
            raise ValueError(f"{self._name} has no tokenizer, which {purpose} need{advice}")
        return self._tokenizer

    def special_tokens_among(self, texts: Iterable[str]) -> list[int]:
        return [self._special[text] for text in texts if text in self._special]

    def has_text(self, token: int, skip_special_tokens: bool = False) -> bool:
        """Whether `token` shows in decoded text. A model may have more tokens than its tokenizer."""
        if skip_special_tokens and token in self._special_ids:
            return False
        return token < self._size if self.backend is None else self.backend.id_to_token(token) is not None

    def check_text(self, text: str, max_tokens: int | None = None) -> None:
        """Raises if `text` cannot be encoded, or has far more than `max_tokens` tokens."""
        self.require("text prompts")
        try:
            is_too_long = len(text) > MAX_TEXT_BYTES or len(text.encode()) > MAX_TEXT_BYTES
        except UnicodeError as error:
            raise ValueError(f"the text is not valid Unicode: {error}") from None
        if is_too_long:
            raise ValueError(
                f"the text is too long: {len(text)} characters, but the limit is {MAX_TEXT_BYTES >> 20} MiB"
            )
        if max_tokens is None or len(text) <= _BATCH_CHARACTERS:
            return
        count = 0
        for start in range(0, len(text), _BATCH_CHARACTERS):
            count += len(self.encode(text[start : start + _BATCH_CHARACTERS], add_special_tokens=False))
            if count > 2 * max_tokens:  # the cuts add a few
                raise ValueError(f"the prompt is too long: over {count} tokens, but the limit is {max_tokens}")

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        self.check_text(text)
        return self.encode_batch([text], add_special_tokens)[0]

    def encode_batch(self, texts: Sequence[str], add_special_tokens: bool = True) -> list[list[int]]:
        """The tokens of texts that have passed `check_text`, encoded on all cores."""
        encoded = []
        for batch in _batches(texts):
            with self._lock:
                encoded += self.require("text prompts")(
                    batch, add_special_tokens=add_special_tokens, return_attention_mask=False, verbose=False
                )["input_ids"]
        return encoded

    def decode(self, tokens: list[int], skip_special_tokens: bool = True) -> str:
        """The text of tokens that pass `has_text`."""
        if self.backend is not None:
            return self.backend.decode(tokens, skip_special_tokens)
        if not tokens:
            return ""
        return self.require("texts").decode(
            tokens, skip_special_tokens=skip_special_tokens, clean_up_tokenization_spaces=False
        )

    def decode_token(self, token: int) -> str | None:
        """The text of one token within a text, so with its leading space. None if the tokenizer lacks it."""
        if not self.has_text(token):
            return None
        context = self._letter
        before, after = self.decode(context, False), self.decode([*context, token], False)
        return after[len(before) :] if after.startswith(before) else self.decode([token], False)

    @functools.cached_property
    def _letter(self) -> list[int]:
        return self.encode("a", add_special_tokens=False)

    def render(
        self,
        messages: Conversation,
        template_arguments: Mapping[str, Any] | None = None,
        *,
        tools: Sequence[Any] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
    ) -> str | list[int]:
        """A chat as the model's template writes it, with its own special tokens. `template_arguments` prevail.

        Mistral's own format has no text for its special tokens, so it gives token ids.
        """
        tokenizer = self.require("chats")
        if not self.has_chat_template:
            raise ValueError(f"{self._name} has no chat template")
        arguments = {
            "tools": tools or None,
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            **(template_arguments or {}),
        }
        if arguments["add_generation_prompt"] and arguments["continue_final_message"]:
            raise ValueError("continue_final_message=True needs add_generation_prompt=False")
        chat = normalize(messages)
        if self._is_mistral:
            self.check_text("".join(str(message["content"]) for message in chat))
            return self._apply(with_parsed_arguments(chat), arguments | {"tokenize": True, "return_dict": False})
        template = tokenizer.get_chat_template(arguments.pop("chat_template", None), arguments["tools"])
        if arguments["tools"] and "tools" not in template:
            raise ValueError(f"the chat template of {self._name} does not take tools; describe them in a message")
        arguments |= {"chat_template": template, "tokenize": False}
        text = self._write(chat, arguments)
        for index, message in enumerate(chat):
            if not isinstance(content := message["content"], str):
                blanked = [*chat[:index], {**message, "content": ""}, *chat[index + 1 :]]
                if shows_as_python(content, text, chat) or self._write(blanked, arguments) == text:
                    raise ValueError(
                        f'message {index}: "content" must be a string for this chat template, '
                        f"not {reprlib.repr(content)}; json.dumps makes one"
                    )
        return text

    def _write(self, chat: Conversation, arguments: Mapping[str, Any]) -> str:
        """Tool calls keep their arguments as text for a template that prints or concatenates them."""
        as_read = _with_parts(chat) if self._takes_only_parts(arguments["chat_template"]) else chat
        if any(isinstance(each, str) for each in arguments_in(chat)):
            parsed = with_parsed_arguments(as_read)
            with contextlib.suppress(ValueError):
                text = self._apply(parsed, arguments)
                if not any(shows_as_python(each, text, chat) for each in arguments_in(parsed)):
                    return text
            return self._apply(as_read, arguments)
        return self._apply(with_parsed_arguments(as_read), arguments)

    def _takes_only_parts(self, template: str) -> bool:
        """Some templates of multimodal models loop over the content, and so leave out a plain string."""
        if template not in self._needs_parts:
            chat = [{"role": "user", "content": _PROBE}]
            self._needs_parts[template] = not self._shows(template, chat) and self._shows(template, _with_parts(chat))
        return self._needs_parts[template]

    def _shows(self, template: str, chat: Conversation) -> bool:
        try:
            return _PROBE in self._apply(chat, {"chat_template": template, "tokenize": False})
        except ValueError:
            return False

    def _apply(self, chat: Conversation, arguments: Mapping[str, Any]) -> Any:
        try:
            return self.require("chats").apply_chat_template(chat, **arguments)
        except jinja2.TemplateSyntaxError as error:
            raise ValueError(f"the chat template of {self._name}, line {error.lineno}: {error.message}") from error
        except Exception as error:  # a template is a program, and may raise anything
            raise ValueError(f"the model's chat template refuses the messages: {error}") from error


def _read_tokenizer(source: Source, is_mistral: bool) -> Any:
    source.read_json("tokenizer_config.json")  # the one that people edit; transformers' error would not name it
    try:
        tokenizer = source.from_pretrained(AutoTokenizer, mistral_format=is_mistral)
    except Exception as error:  # the tokenizers library raises no narrower kind
        raise ValueError(f"the tokenizer of {source.name} cannot be read: {error!r}") from error
    has_template = is_mistral or getattr(tokenizer, "chat_template", None)
    if not has_template and (fields := source.read_json("chat_template.json")):
        tokenizer.chat_template = fields.get("chat_template")  # transformers reads this file only for a processor
    return tokenizer


def _special_tokens(tokenizer: Any, has_backend: bool) -> dict[str, int]:
    """The tokens that `skip_special_tokens` leaves out, by their text."""
    if has_backend:
        return {token.content: index for index, token in tokenizer.added_tokens_decoder.items() if token.special}
    return {tokenizer.convert_ids_to_tokens(index): index for index in getattr(tokenizer, "all_special_ids", ())}


def _with_parts(chat: Conversation) -> Conversation:
    return [
        {**each, "content": [{"type": "text", "text": each["content"]}]} if isinstance(each["content"], str) else each
        for each in chat
    ]


def _batches(texts: Sequence[str]) -> Iterator[list[str]]:
    batch, size = [], 0
    for text in texts:
        batch.append(text)
        if (size := size + len(text)) >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
