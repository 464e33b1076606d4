"""OpenAI's batch format: a request's body as our keywords, and an answer as a response."""

import itertools
import reprlib
import time
from collections.abc import Mapping
from typing import Any

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
DEFAULTS: dict[str, dict[str, Any]] = {
    CHAT: {"temperature": 1.0, "max_tokens": None},
    COMPLETIONS: {"temperature": 1.0, "max_tokens": 16},
}
LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for -inf, which JSON lacks

_SAMPLING = (
    *("temperature", "top_p", "max_tokens", "n", "seed", "stop", "presence_penalty", "frequency_penalty", "logit_bias"),
    # vLLM's additions
    *("top_k", "min_p", "min_tokens", "repetition_penalty", "stop_token_ids", "ignore_eos", "allowed_token_ids"),
    *("skip_special_tokens", "include_stop_str_in_output"),
)
# These never change an answer.
_IGNORED = (
    *("model", "user", "metadata", "store", "service_tier", "safety_identifier", "prediction"),
    *("prompt_cache_key", "prompt_cache_retention", "stream_options"),
)
# These change nothing at this value.
_NEUTRAL = {
    "stream": False,
    "echo": False,
    "best_of": 1,
    "suffix": "",
    "response_format": {"type": "text"},
    "modalities": ["text"],
    "tool_choice": "auto",
    "parallel_tool_calls": True,
}

_Fields = dict[str, Any]


def parse(request: Mapping[str, Any]) -> tuple[str, _Fields, _Fields, _Fields]:
    """A request's endpoint, its prompt, and its keywords of `SamplingParams` and of `Tokenizer.render`."""
    url = request.get("url")
    if request.get("custom_id") is None:
        raise ValueError('has no "custom_id"')
    if url not in (CHAT, COMPLETIONS):
        raise ValueError(f'has the "url" {reprlib.repr(url)}, but only {CHAT} and {COMPLETIONS} are supported')
    if request.get("method") not in ("POST", None):
        raise ValueError('has a "method" other than POST')
    if not isinstance(request["body"], dict):
        raise ValueError('has a "body" that is not an object')
    body = {key: value for key, value in request["body"].items() if value is not None and key not in _IGNORED}
    sampling = {key: body.pop(key) for key in _SAMPLING if key in body}
    prompt, own_sampling, template = _take_chat(body) if url == CHAT else _take_completion(body)
    for key, value in body.items():
        if key not in _NEUTRAL or value != _NEUTRAL[key]:
            raise ValueError(f"has {reprlib.repr(key)}: {reprlib.repr(value)} in its body, which is not supported")
    return url, prompt, sampling | own_sampling, template


def _take_chat(body: _Fields) -> tuple[_Fields, _Fields, _Fields]:
    if (messages := _take(body, "messages", list)) is None:
        raise ValueError('has no "messages" in its body')
    sampling = {"max_tokens": body.pop("max_completion_tokens")} if "max_completion_tokens" in body else {}
    top = _take(body, "top_logprobs", int)
    if _take(body, "logprobs", bool):
        sampling["logprobs"] = top or 0
    elif top:
        raise ValueError('has "top_logprobs" without "logprobs": true')
    template = {
        "tools": body.pop("tools", None),
        "add_generation_prompt": _take(body, "add_generation_prompt", bool),
        "continue_final_message": _take(body, "continue_final_message", bool),
        "template_arguments": _take(body, "chat_template_kwargs", dict),
    }
    if body.get("tool_choice") == "none":
        del body["tool_choice"], template["tools"]
    return {"messages": messages}, sampling, template


def _take_completion(body: _Fields) -> tuple[_Fields, _Fields, _Fields]:
    match prompt := body.pop("prompt", None):
        case None:
            raise ValueError('has no "prompt" in its body')
        case [str() | list() as only]:
            prompt = only
        case [str() | list(), *_]:
            raise ValueError("has several prompts; give each a line of its own")
    return {"prompt": prompt}, {"logprobs": _take(body, "logprobs", int)}, {}


def _take(body: _Fields, key: str, kind: type) -> Any:
    if (value := body.pop(key, None)) is not None and type(value) is not kind:
        raise ValueError(f'has "{key}": {reprlib.repr(value)}, which must be of type {kind.__name__}')
    return value


def response(url: str, request_id: str, model: str, output: Any, top_logprobs: int | None) -> _Fields:
    """The "response" of an output line, for a `RequestOutput`."""
    is_chat = url == CHAT
    choices = []
    for each in output.outputs:
        text = {"message": {"role": "assistant", "content": each.text}} if is_chat else {"text": each.text}
        logprobs = None
        if top_logprobs is not None:
            logprobs = _chat_logprobs(each.logprobs, top_logprobs) if is_chat else _completion_logprobs(each.logprobs)
        choices.append({"index": each.index, **text, "logprobs": logprobs, "finish_reason": each.finish_reason})
    asked, answered = len(output.prompt_token_ids), sum(len(each.token_ids) for each in output.outputs)
    body = {
        "id": request_id,
        "object": "chat.completion" if is_chat else "text_completion",
        "created": int(time.time()),
        "model": model,
        "choices": choices,
        "usage": {"prompt_tokens": asked, "completion_tokens": answered, "total_tokens": asked + answered},
    }
    return {"status_code": 200, "request_id": request_id, "body": body}


def _tokens(position: Mapping[int, Any]) -> list[tuple[str, float]]:
    """The text and log-probability of each token at one position, the chosen one first."""
    return [
        (f"token_id:{token}" if each.decoded_token is None else each.decoded_token, max(each.logprob, LEAST_LOGPROB))
        for token, each in position.items()
    ]


def _chat_logprobs(positions: list[Mapping[int, Any]], top: int) -> _Fields:
    def entry(text: str, logprob: float) -> _Fields:
        is_whole = "\N{REPLACEMENT CHARACTER}" not in text  # else it is a part of a character, whose bytes are lost
        return {"token": text, "logprob": logprob, "bytes": list(text.encode()) if is_whole else None}

    content = []
    for tokens in map(_tokens, positions):
        likeliest = sorted(tokens, key=lambda token: -token[1])[: None if top < 0 else top]
        content.append(entry(*tokens[0]) | {"top_logprobs": list(itertools.starmap(entry, likeliest))})
    return {"content": content}


def _completion_logprobs(positions: list[Mapping[int, Any]]) -> _Fields:
    tokens = list(map(_tokens, positions))
    texts = [each[0][0] for each in tokens]
    return {
        "tokens": texts,
        "token_logprobs": [each[0][1] for each in tokens],
        "top_logprobs": [dict(reversed(each)) for each in tokens],  # of two tokens with one text, the first stays
        "text_offset": list(itertools.accumulate(map(len, texts), initial=0))[:-1],
    }
