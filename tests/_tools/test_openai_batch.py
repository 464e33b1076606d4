import json

import pytest

from torchweld._tools.cli import prompts
from torchweld._tools.cli.openai_batch import CHAT, COMPLETIONS

MESSAGES = [{"role": "user", "content": "Hi"}]
TOOLS = [{"type": "function", "function": {"name": "f"}}]


def read(url, body, **outer):
    prompt = {"messages": MESSAGES} if url == CHAT else {"prompt": "Hi"}
    line = {"custom_id": "a", "method": "POST", "url": url, "body": prompt | body} | outer
    return prompts._from_line("line 1", json.dumps(line))


@pytest.mark.parametrize(
    ("url", "body", "sampling", "template"),
    [
        (CHAT, {"model": "gpt", "user": "u", "stream": False, "response_format": {"type": "text"}, "n": None}, {}, {}),
        (CHAT, {"max_tokens": 1, "max_completion_tokens": 2, "top_k": 3}, {"max_tokens": 2, "top_k": 3}, {}),
        (CHAT, {"logprobs": True}, {"logprobs": 0}, {}),
        (CHAT, {"logprobs": False, "top_logprobs": 0}, {}, {}),
        (CHAT, {"tools": TOOLS, "tool_choice": "auto"}, {}, {"tools": TOOLS}),
        (CHAT, {"tools": TOOLS, "tool_choice": "none"}, {}, {}),
        (CHAT, {"chat_template_kwargs": {"a": 1}}, {}, {"template_arguments": {"a": 1}}),
        (COMPLETIONS, {"prompt": ["Hi"], "logprobs": 0, "echo": False, "best_of": 1}, {"logprobs": 0}, {}),
    ],
)
def test_a_body_becomes_our_keywords(url, body, sampling, template):
    record = read(url, body)
    assert (record.value, record.sampling, record.template) == (MESSAGES if url == CHAT else "Hi", sampling, template)


@pytest.mark.parametrize(
    ("url", "body", "outer", "message"),
    [
        (CHAT, {"response_format": {"type": "json_object"}}, {}, "'response_format': .* not supported"),
        (CHAT, {"tools": TOOLS, "tool_choice": "required"}, {}, "'tool_choice': 'required'"),
        (CHAT, {"temprature": 0}, {}, "'temprature'"),
        (CHAT, {"top_logprobs": 2}, {}, 'without "logprobs"'),
        (CHAT, {"logprobs": 2}, {}, "must be of type bool"),
        (CHAT, {"messages": None}, {}, 'no "messages"'),
        (CHAT, {}, {"custom_id": None}, 'no "custom_id"'),
        (CHAT, {}, {"method": "GET"}, "other than POST"),
        (COMPLETIONS, {"echo": True}, {}, "'echo': True"),
        (COMPLETIONS, {"prompt": ["a", "b"]}, {}, "several prompts"),
        ("/v1/embeddings", {}, {}, "only /v1/chat/completions and /v1/completions"),
    ],
)
def test_what_cannot_be_honoured_is_the_error_of_its_line(url, body, outer, message):
    with pytest.raises(ValueError, match=f"^line 1 has.*{message}"):
        list(prompts.checked([read(url, body, **outer)]))


def test_a_record_with_a_prompt_may_have_columns_named_url_and_body():
    record = read("a page", {}, prompt="Hello")
    assert (record.value, record.url) == ("Hello", None)
