"""Chat messages, from OpenAI's format to the one that chat templates read."""

import json
import numbers
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

Conversation = Sequence[Mapping[str, Any]]

_TEXT_PARTS = ("text", "input_text", "output_text")


def normalize(messages: Conversation) -> list[dict[str, Any]]:
    """Copies of `messages` with text parts joined. A number, a dict and a tool's list stay, for `tojson`."""
    if not (_is_list(messages) and messages and all(isinstance(each, Mapping) for each in messages)):
        raise ValueError(f'a chat is a list of {{"role": ..., "content": ...}} messages, not {reprlib.repr(messages)}')
    normalized = []
    for index, message in enumerate(messages):
        try:
            normalized.append(_message(message))
        except ValueError as error:
            raise ValueError(f"message {index}: {error}") from None
    return normalized


def _message(message: Mapping[str, Any]) -> dict[str, Any]:
    fields = {key: value for key, value in message.items() if not _is_missing(value)}
    if not isinstance(fields.get("role"), str):
        raise ValueError(f'"role" must be a string, not {reprlib.repr(message.get("role"))}')
    if calls := fields.pop("tool_calls", None):
        if not (_is_list(calls) and all(isinstance(call, Mapping) for call in calls)):
            raise ValueError(f'"tool_calls" must be a list of objects, not {reprlib.repr(calls)}')
        fields = {"content": "", **fields, "tool_calls": list(calls)}
    content: Any = fields.get("content", message.get("content"))
    if _is_list(content) and (fields["role"] != "tool" or any(map(_is_part, content))):
        content = "\n".join(map(_part_text, content))
    if _is_missing(content) or not (isinstance(content, str | numbers.Real | Mapping) or _is_list(content)):
        raise ValueError(f'"content" must be a string or a list of text parts, not {reprlib.repr(content)}')
    return fields | {"content": content}


def _is_part(item: Any) -> bool:
    return isinstance(item, Mapping) and item.get("type") in (*_TEXT_PARTS, "image", "image_url")


def _part_text(part: Any) -> str:
    match part:
        case str(text):
            return text
        case {"type": kind, "text": str(text)} if kind in _TEXT_PARTS:
            return text
        case {"type": str(kind)} if kind not in _TEXT_PARTS:
            raise ValueError(f"only text is supported, but a part of the content has the type {reprlib.repr(kind)}")
    raise ValueError(f'a part of the content must be {{"type": "text", "text": a string}}, not {reprlib.repr(part)}')


def with_parsed_arguments(chat: Conversation) -> Conversation:
    """OpenAI writes a call's arguments as JSON text, which most templates would quote a second time."""
    return [
        {**each, "tool_calls": list(map(_tool_call, each["tool_calls"]))} if "tool_calls" in each else each
        for each in chat
    ]


def arguments_in(chat: Conversation) -> list[Any]:
    """Of all its tool calls."""
    functions = [call.get("function") for message in chat for call in message.get("tool_calls", ())]
    return [function.get("arguments") for function in functions if isinstance(function, Mapping)]


def shows_as_python(value: Any, text: str, chat: Conversation) -> bool:
    """Whether `text`, which a template made of `chat`, has Python's spelling of `value` where JSON's differs."""
    spelled = str(value)
    quoted = sum(each["content"].count(spelled) for each in chat if isinstance(each["content"], str))
    return isinstance(value, Mapping | list) and text.count(spelled) > quoted and not _is_json(spelled)


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except ValueError:
        return False
    return True


def _tool_call(call: Mapping[str, Any]) -> Mapping[str, Any]:
    function = call.get("function")
    if not isinstance(function, Mapping):
        return call
    arguments = function.get("arguments") or {}
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):  # a model wrote them, and the chat shows what it wrote
        return call
    return {**call, "function": {**function, "arguments": arguments}}


def _is_list(value: object) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray)


def _is_missing(value: object) -> bool:
    """None, or the NaN that pandas puts in its place."""
    return value is None or (isinstance(value, float) and value != value)
