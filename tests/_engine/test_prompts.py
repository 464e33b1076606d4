import copy
import importlib.util
import json
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from support import vocabularies
from support.models import byte_tokenizer, save, tiny_decoder

from torchweld import LLM, SamplingParams

ONE = SamplingParams(temperature=0, max_tokens=1)
TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}<user>{{ m.name }}{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function.arguments | tojson }}{% endfor %};{% endfor %}"
    "{% if add_generation_prompt %}<bot>{% endif %}"
)


def eager(folder, tokenizer, model=None):
    return LLM(save(folder, model or tiny_decoder(num_hidden_layers=1), tokenizer), device="cpu", backend=None)


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    return eager(tmp_path_factory.mktemp("prompts"), byte_tokenizer(TEMPLATE))


def user(content, **fields):
    return [{"role": "user", "content": content, **fields}]


def rendered(llm, messages, **options):
    return llm.chat(messages, ONE, **options)[0].prompt


def test_byte_fallback_decodes_from_the_start_of_a_character(tmp_path):
    model = tiny_decoder(num_hidden_layers=1, vocab_size=267).requires_grad_(False)
    chain = list("吗門前".encode()[2:])
    for weight in (model.model.layers[0].self_attn.o_proj, model.model.layers[0].mlp.down_proj, model.lm_head):
        weight.weight.zero_()
    model.model.embed_tokens.weight[chain[:-1]] = model.lm_head.weight[chain[1:]] = torch.eye(6, 64)
    llm = eager(tmp_path, vocabularies.byte_fallback(), model)
    params = [SamplingParams(temperature=0, max_tokens=6, stop=stop) for stop in (None, "前")]
    results = llm.generate(["你好吗"] * 3, [*params, SamplingParams(temperature=0, max_tokens=4)])
    assert [result.outputs[0].text for result in results] == ["門前", "門", "門\ufffd"]


def test_text_parts_are_joined(llm):
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    assert rendered(llm, user(parts)) == "<user>one\ntwo;<bot>"


@pytest.mark.parametrize("missing", [None, float("nan")])
def test_null_and_nan_do_not_become_words(missing, llm):
    assert rendered(llm, user("Hi", name=missing, tool_calls=missing)) == "<user>Hi;<bot>"
    call = {"type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
    messages = [{"role": "assistant", "content": missing, "tool_calls": [call]}]
    assert rendered(llm, messages) == '<user>{"a": 1};<bot>'
    assert call["function"]["arguments"] == '{"a": 1}'


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        (user(None), "must be a string or a list of text parts, not None"),
        (user(float("nan")), "not nan"),
        (user(b"hi"), "not b'hi'"),
        (user({"a": 1}), "not {'a': 1}"),
        (user([{"type": "text", "text": None}]), "a part of the content must be"),
        (user([{"type": "image_url", "image_url": {"url": "cat.png"}}]), "only text is supported.*image_url"),
        (user("Hi", role=None), '"role" must be a string'),
    ],
)
def test_content_that_is_not_text_is_refused(messages, message, llm):
    with pytest.raises(ValueError, match=f"prompt 1: message 0: .*{message}"):
        llm.chat([user("fine"), messages], ONE)


@pytest.mark.parametrize("printed", ["text", "'' + text", "text if text is string else text | tojson"])
def test_a_template_that_wants_arguments_as_text_gets_them_so(printed, llm):
    template = "{% set text = messages[0].tool_calls[0].function.arguments %}{{ " + printed + " }}"
    for arguments in ('{"a": true}', '{"cut": '):
        messages = user("", tool_calls=[{"function": {"name": "add", "arguments": arguments}}])
        assert rendered(llm, messages, chat_template_kwargs={"chat_template": template}) == arguments


@pytest.mark.parametrize("content", [42, 0.5, {"rain": True}, [{"type": "city"}], ["a", "b"]], ids=str)
def test_a_tools_result_reaches_a_template_that_writes_it(content, llm):
    def written(printed):
        template = "{% set value = messages[0].content %}>{{ " + printed + " }}"
        return rendered(llm, [{"role": "tool", "content": content}], chat_template_kwargs={"chat_template": template})

    assert written("value | tojson") == ">" + json.dumps(content)
    assert rendered(llm, user(42)) == "<user>42;<bot>"
    with pytest.raises(ValueError, match="must be a string for this chat template"):
        written("value if value is string else ''")


def test_chat_options(llm):
    assert rendered(llm, user("Hi"), tools=[{"name": "add"}]) == '[{"name": "add"}]<user>Hi;<bot>'
    assert rendered(llm, user("Hi"), add_generation_prompt=False) == "<user>Hi;"
    assert rendered(llm, user("Hi"), chat_template_kwargs={"add_generation_prompt": False}) == "<user>Hi;"
    assert rendered(llm, user("Hi"), add_generation_prompt=False, continue_final_message=True) == "<user>Hi"
    with pytest.raises(ValueError, match="needs add_generation_prompt=False"):
        rendered(llm, user("Hi"), continue_final_message=True)


@pytest.mark.parametrize(
    "template",
    ["<user>{{ messages[0].content }}", "<user>{% for part in messages[0].content %}{{ part.text }}{% endfor %}"],
    ids=["string", "only parts"],
)
def test_a_template_in_chat_template_json(template, tmp_path):
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": template}), "utf-8-sig")
    llm = eager(tmp_path, byte_tokenizer(None))
    assert rendered(llm, user("Hi")) == "<user>Hi"
    with pytest.raises(ValueError, match="does not take tools"):
        rendered(llm, user("Hi"), tools=[{"name": "add"}])


def test_a_syntax_error_in_a_template_names_its_line(tmp_path):
    with pytest.raises(ValueError, match=r"chat template of .*, line 2: "):
        rendered(eager(tmp_path, byte_tokenizer("fine\n{% for %}")), user("Hi"))


def test_installing_mistral_common_changes_nothing(tmp_path, monkeypatch):
    """AutoTokenizer picks mistral-common's class, which is stood in for, wherever it is allowed to."""
    load = transformers.AutoTokenizer.from_pretrained

    class MistralCommonBackend:
        def added_tokens_decoder(self):
            raise NotImplementedError

    def choose(name, **options):
        return load(name, **options) if options.get("mistral_format") is False else MistralCommonBackend()

    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", choose)
    llm = eager(tmp_path, byte_tokenizer(), tiny_decoder("mistral", num_hidden_layers=1))
    assert rendered(llm, user("Hi")) == "<user>Hi<bot>"


def test_mistrals_own_format_is_read_by_mistral_common_or_not_at_all(tmp_path):
    save(tmp_path, tiny_decoder("mistral", num_hidden_layers=1, vocab_size=131072))
    if (package := importlib.util.find_spec("mistral_common")) is None:
        (tmp_path / "tekken.json").write_text("{}")
        with pytest.raises(ValueError, match="install mistral-common"):
            LLM(tmp_path, device="cpu", backend=None).generate("Hi")
        return
    shutil.copy(Path(package.origin).parent / "data/tekken_240911.json", tmp_path / "tekken.json")
    llm = LLM(tmp_path, device="cpu", backend=None)
    tokenizer = llm.get_tokenizer()
    start, opening, closing = tokenizer.convert_tokens_to_ids(["<s>", "[INST]", "[/INST]"])
    text = tokenizer.encode("Hi", add_special_tokens=False)
    assert llm.generate("Hi", ONE)[0].prompt_token_ids == [start, *text]
    assert llm.chat(user("Hi"), ONE)[0].prompt_token_ids == [start, opening, *text, closing]


def test_every_form_of_a_prompt_gives_the_same_tokens(llm):
    tokens = llm.get_tokenizer().encode("Hi")
    texts = ["Hi", {"prompt": "Hi"}, {"prompt": "Hi", "prompt_token_ids": tokens}]
    ids = [tokens, tuple(tokens), np.array(tokens), torch.tensor(tokens), {"prompt_token_ids": torch.tensor(tokens)}]
    expected = [("Hi", tokens)] * len(texts) + [(None, tokens)] * len(ids)
    for results in (llm.generate(texts + ids, ONE), [llm.generate(each, ONE)[0] for each in texts + ids]):
        assert [(result.prompt, result.prompt_token_ids) for result in results] == expected
    for many in (np.array(["Hi", "Hi"]), np.array([tokens] * 2), iter(["Hi", tokens])):
        assert [result.prompt_token_ids for result in llm.generate(many, ONE)] == [tokens] * 2


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


@pytest.mark.parametrize(
    "prompt",
    [b"hi", bytearray(b"hi"), memoryview(b"hi"), {1, 2}, {1: 2}, [True], torch.ones(2).bool(), None, float("nan")],
    ids=lambda prompt: type(prompt).__name__,
)
def test_what_is_no_prompt_is_a_type_error_with_its_index(prompt, llm):
    with pytest.raises(TypeError, match=r"prompt 1: a (dict )?prompt is"):
        llm.generate(["fine", prompt], ONE)


def test_no_part_of_a_prompt_is_dropped(llm):
    class DataFrame(list):
        columns = ("prompt",)

    with pytest.raises(TypeError, match="give one column of the DataFrame"):
        llm.generate(DataFrame(["prompt"]), ONE)
    with pytest.raises(TypeError, match=r"prompt 0: .*multi_modal_data"):
        llm.generate({"prompt": "Hi", "multi_modal_data": {}}, ONE)


def test_deep_nesting_is_refused(llm):
    for call in (llm.generate, llm.chat):
        with pytest.raises((TypeError, ValueError), match=r"prompt 0: a (prompt|chat) is"):
            call([nested(2000)])


@pytest.mark.parametrize(("size", "message"), [(12_000_000, "the limit is 8 MiB"), (600_000, r"over \d+ tokens")])
def test_a_huge_prompt_is_refused_before_it_is_encoded(size, message, llm, monkeypatch):
    encode = transformers.PreTrainedTokenizerFast._encode_plus

    def bounded(self, text, *arguments, **options):
        assert len("".join(text)) < 300_000
        return encode(self, text, *arguments, **options)

    monkeypatch.setattr(transformers.PreTrainedTokenizerFast, "_encode_plus", bounded)
    with pytest.raises(ValueError, match=f"prompt 1: .*too long.*{message}"):
        llm.generate(["fine", "x" * size], ONE)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickle.dumps])
def test_an_llm_refuses_to_be_copied(duplicate, llm):
    with pytest.raises(TypeError, match="an LLM cannot be copied or pickled"):
        duplicate(llm)


def test_threads_parse_at_once_and_a_bad_prompt_spoils_no_other(llm):
    from torchweld._engine.inputs import Chat

    parser, encode = llm._engine.processor.parser, byte_tokenizer().encode

    def parse(number):
        first, bad, last = parser.parse_each([f"é{number}", b"", Chat(user(str(number)))])
        return first.token_ids, type(bad), last.token_ids

    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(parse, range(100)))
    assert results == [(encode(f"é{n}"), TypeError, encode(f"<user>{n};<bot>")) for n in range(100)]
