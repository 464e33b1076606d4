"""What users pass as prompts, parsed into checked token ids."""

import contextlib
import itertools
import numbers
import operator
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torchweld._engine.messages import Conversation
from torchweld._engine.text import Tokenizer

Prompt = str | Sequence[int] | Mapping[str, Any]
PromptError = TypeError | ValueError

_BATCH_PROMPTS = 256
_BYTES = (bytes, bytearray, memoryview)  # they iterate as numbers, which would pass for token ids


@dataclass(frozen=True)
class Chat:
    """A prompt that the chat template writes. `options` are keywords of `Tokenizer.render`."""

    messages: Conversation
    options: Mapping[str, Any] = field(default_factory=dict)


class Input(NamedTuple):
    """A prompt that the model can continue."""

    text: str | None  # None if it came as token ids
    token_ids: list[int]


class _Text(NamedTuple):
    text: str
    add_special_tokens: bool


def as_prompts(prompts: Any) -> list[Any]:
    """One prompt or many, as a list of prompts."""
    items = _as_list(prompts)
    return [items] if items and isinstance(items[0], numbers.Integral) else items


def as_chats(messages: Any, **options: Any) -> list[Chat]:
    """One conversation or many, as a list of prompts. `options` are keywords of `Tokenizer.render`."""
    items = _as_list(messages)
    chats = [items] if items and isinstance(items[0], Mapping) and not isinstance(messages, Mapping) else items
    return [Chat(_unwrapped(chat), options) for chat in chats]


@contextlib.contextmanager
def naming(place: str) -> Iterator[None]:
    """Starts the message of an error about one prompt with `place`, such as "prompt 3"."""
    try:
        yield
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"{place}: {error}" if place else str(error)) from None


class InputParser(NamedTuple):
    """Parses prompts for one model."""

    tokenizer: Tokenizer
    vocabulary: int
    max_model_len: int

    def parse(self, prompts: Iterable[Any], places: Sequence[str] | None = None) -> list[Input]:
        """Raises for the first bad prompt, and names it by its entry in `places`, or else by its index."""
        inputs = []
        for index, each in enumerate(self.parse_each(prompts)):
            if not isinstance(each, Input):
                with naming(f"prompt {index}" if places is None else places[index]):
                    raise each
            inputs.append(each)
        return inputs

    def parse_each(self, prompts: Iterable[Any]) -> Iterator[Input | PromptError]:
        """Yields each prompt's input, or its error. Texts are encoded in batches."""
        remaining = iter(prompts)
        while batch := list(map(self._read, itertools.islice(remaining, _BATCH_PROMPTS))):
            texts = [each for each in batch if isinstance(each, _Text)]
            encoded = {
                adds: iter(self.tokenizer.encode_batch([text for text, own in texts if own == adds], adds))
                for adds in (False, True)
            }
            for each in batch:
                parsed = Input(each.text, next(encoded[each.add_special_tokens])) if isinstance(each, _Text) else each
                yield (self._fault(parsed.token_ids) or parsed) if isinstance(parsed, Input) else parsed

    def _read(self, prompt: Any) -> Input | _Text | PromptError:
        try:
            match prompt:
                case Chat(messages, options):
                    chat = self.tokenizer.render(messages, **options)
                    return self._text(chat, add_special_tokens=False) if isinstance(chat, str) else Input(None, chat)
                case {"prompt_token_ids": tokens, **rest} if not rest:
                    return Input(None, _token_ids(tokens))
                case {"prompt_token_ids": tokens, "prompt": str() | None as text, **rest} if not rest:
                    return Input(text, _token_ids(tokens))
                case {"prompt": value, **rest} if not rest:
                    prompt = value
                case Mapping():
                    raise TypeError(
                        'a dict prompt is {"prompt": text} or {"prompt_token_ids": [...]}, '
                        f"but this has the keys {reprlib.repr(list(prompt))}"
                    )
            return self._text(prompt) if isinstance(prompt, str) else Input(None, _token_ids(prompt))
        except (TypeError, ValueError) as error:
            return error

    def _text(self, text: str, add_special_tokens: bool = True) -> Input | _Text:
        if not text:  # a start token alone is no prompt
            return Input(text, [])
        self.tokenizer.check_text(text, self.max_model_len)
        return _Text(text, add_special_tokens)

    def _fault(self, tokens: list[int]) -> ValueError | None:
        limit = self.max_model_len
        if not tokens:
            return ValueError(f"the prompt is empty; it needs 1 to {limit - 1} tokens")
        if len(tokens) >= limit:
            return ValueError(f"the prompt is too long: {len(tokens)} tokens, but the limit is {limit} with the answer")
        for token in (min(tokens), max(tokens)):
            if not 0 <= token < self.vocabulary:
                return ValueError(f"token id {token} is outside the model's vocabulary of {self.vocabulary}")
        return None


def _token_ids(prompt: Any) -> list[int]:
    values = _unwrapped(prompt)
    if not isinstance(values, (str, Mapping, Set, *_BYTES)):
        with contextlib.suppress(TypeError):
            kinds = set(map(type, values := list(values)))
            if bool not in kinds:  # a mask
                return values if kinds == {int} else list(map(operator.index, values))
    advice = "; decode bytes first" * isinstance(prompt, _BYTES)
    raise TypeError(f"a prompt is a string or a list of token ids, not {reprlib.repr(prompt)}{advice}")


def _as_list(values: Any) -> list[Any]:
    if hasattr(values, "columns"):  # a data frame iterates as its columns' names
        raise TypeError(f"give one column of the {type(values).__name__} as the prompts")
    values = _unwrapped(values)
    is_one = isinstance(values, (str, Mapping, *_BYTES))
    if not (is_one or isinstance(values, Iterable) or hasattr(values, "__getitem__")):
        raise TypeError(f"give a prompt or a list of prompts, not {reprlib.repr(values)}")
    return [values] if is_one else list(values)


def _unwrapped(value: Any) -> Any:
    """A tensor, an array or a series as Python's values."""
    return value.tolist() if hasattr(value, "tolist") and not isinstance(value, _BYTES) else value
