import json

import pytest

from torchweld._tools.cli import prompts

TEXTS = ["Café?", "  two\u2028parts ", '"quoted"', "{braces}", '{"a": 1}']


def values(path, data, encoding=None):
    path.write_bytes(data)
    return [prompt.value for prompt in prompts.read(path, encoding)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("as_json", [False, True])
def test_a_file_reads_the_same_however_an_editor_saved_it(as_json, newline, encoding, tmp_path):
    lines = [json.dumps({"prompt": text, "id": 1}, ensure_ascii=False) if as_json else text for text in TEXTS]
    assert values(tmp_path / "prompts.txt", newline.join(["", *lines, " ", ""]).encode(encoding)) == TEXTS


def test_an_encoding_can_be_named(tmp_path):
    data = "one\nCafé".encode("cp1252")
    with pytest.raises(ValueError, match=r"line 2 is not utf-8.*--encoding"):
        values(tmp_path / "prompts.txt", data)
    assert values(tmp_path / "prompts.txt", data, "cp1252") == ["one", "Café"]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.txt", " \n", "is empty"),
        ("a.txt", '{"prompt": "a",}\n{"prompt": "b"}', "line 1 is not JSON"),
        ("a.jsonl", '"fine"\nplain', "line 2 is not JSON"),
        ("a.jsonl", '{"text": "a"}', "line 1 must be"),
        ("a.jsonl", '{"prompt": ["a", "b"]}', "line 1 must be"),
        ("a.jsonl", '{"prompt": "a", "messages": []}', "has both"),
    ],
)
def test_a_bad_file_is_an_error_that_names_the_line(name, text, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        values(tmp_path / name, text.encode())
