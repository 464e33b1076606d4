import csv
import io
import json

import pytest

from torchweld._tools.cli import prompts

TEXTS = ["Café?", "  two\u2028parts ", '"quoted"', "{braces}", '{"a": 1}']


def values(path, data, encoding=None):
    path.write_bytes(data)
    return [prompt.value for prompt in prompts.checked(prompts.records(path, encoding))]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("as_json", [False, True])
def test_a_file_reads_the_same_however_an_editor_saved_it(as_json, newline, encoding, tmp_path):
    lines = [json.dumps({"prompt": text, "id": 1}, ensure_ascii=False) if as_json else text for text in TEXTS]
    assert values(tmp_path / "prompts.txt", newline.join(["", *lines, " ", ""]).encode(encoding)) == TEXTS


@pytest.mark.parametrize(("encoding", "named"), [("utf-8-sig", None), ("utf-16", None), ("utf-16-le", "utf-16")])
def test_a_chunk_may_end_inside_a_character_or_a_newline(encoding, named, tmp_path, monkeypatch):
    monkeypatch.setattr(prompts, "_CHUNK_BYTES", 5)
    assert values(tmp_path / "prompts.txt", "\r\n".join(TEXTS * 5).encode(encoding), named) == TEXTS * 5
    with pytest.raises(ValueError, match="line 9 is not utf-8"):
        values(tmp_path / "prompts.txt", b"ab\n" * 8 + b"\xff")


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
        ("a.jsonl", '{"prompt": "a", "sampling_params": 1}', '"sampling_params" that are not an object'),
        (
            "a.jsonl",
            '{"custom_id": "a", "url": "/v1/chat/completions", "body": {"messages": [], "tools": ["search"]}}',
            '"tools" that are not a list of objects',
        ),
    ],
)
def test_a_bad_file_is_an_error_that_names_the_line(name, text, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        values(tmp_path / name, text.encode())


ROWS = ["Café, please?", 'Say "hi"\nin two lines', "[INST] a; b"]


def table(delimiter=",", header=("id", "prompt")):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(
        [header, *([index, row] for index, row in enumerate(ROWS)), ["", ""]]
    )
    return text.getvalue()


def piped(data, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(data)))
    return [prompt.value for prompt in prompts.checked(prompts.records(None, None))]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", json.dumps(ROWS)),
        ("b.json", json.dumps([{"id": 1, "prompt": row, "messages": None} for row in ROWS], indent=2)),
        ("a.csv", table()),
        ("b.csv", table(";", ("ID", " Prompt"))),
        ("a.tsv", table("\t")),
    ],
    ids=["strings", "objects", "commas", "semicolons", "tabs"],
)
def test_arrays_and_tables_are_read_from_a_file_or_a_pipe(name, text, encoding, tmp_path, monkeypatch):
    assert values(tmp_path / name, text.encode(encoding)) == ROWS
    assert piped(text.encode(encoding), monkeypatch) == ROWS


@pytest.mark.parametrize("text", ["[INST] Hi [/INST]\n[1] is a note", "Hi\nfast, prompt, quick\nBye", '{"a": 1}\nHi'])
def test_plain_lines_stay_plain(text, monkeypatch):
    assert piped(text.encode(), monkeypatch) == text.split("\n")


@pytest.mark.parametrize("text", ["[[Paris]] is where?\nHi", '["b", "a"]: sort this', "['a'] is what in Python?"])
def test_a_first_prompt_may_begin_with_brackets(text, monkeypatch):
    assert piped(text.encode(), monkeypatch) == text.split("\n")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.txt", '[\n"a",\n"b"\n"c"]', "is not JSON: .* line 4"),
        ("a.txt", "['a', 'b']", "is not JSON: .* line 1"),
        ("a.txt", "{'prompt': 'a'}", "line 1 is not JSON"),
        ("a.txt", '["a", null]', "item 2 must be"),
        ("a.txt", '[{"prompt": NaN}]', "item 1 must be"),
        ("a.txt", '{\n"prompts": ["a"]\n}', "a.txt must be"),
        ("a.txt", '```json\n["a"]\n```', "is not JSON: .* line 1"),
        ("a.txt", "[]", "is empty"),
        ("a.txt", "Title\nid,prompt\n1,a", "line 2 may be a prompt or the header"),
        ("a.csv", "prompt,Prompt\na,b", "more than one"),
        ("a.csv", 'id,prompt\n1,"a\nb"\n2,Hello, world', "line 4 has a cell count of 3"),
        ("a.csv", "id,prompt\n1,", "line 2 has no prompt"),
        ("a.csv", 'id,prompt\n1,"a\n2,b', "line 2 is not CSV"),
        pytest.param("a.txt", "[" * 2000, "nests more than 100|is not JSON", id="brackets"),
        pytest.param("a.jsonl", '"a"\n' + "[" * 200_000, "line 2 nests more than 100", id="brackets in a line"),
        pytest.param("a.jsonl", '{"messages": ' + "[" * 200 + "]" * 200 + "}", "nests more than 100", id="deep"),
        pytest.param("a.jsonl", '{"prompt": [' + "1" * 5000 + "]}", "line 1 is not JSON", id="digits"),
        pytest.param("a.txt", "\n" * 5_000_001 + "a", "more than 5,000,000 lines", id="lines"),
    ],
)
def test_a_broken_or_ambiguous_file_never_runs_as_plain_lines(name, text, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        values(tmp_path / name, text.encode())


def test_a_file_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(prompts, "MAX_FILE_BYTES", 10)
    with pytest.raises(ValueError, match="standard input is larger than"):
        piped(b"x" * 11, monkeypatch)


def test_a_bad_record_leaves_the_others_and_each_keeps_its_fields(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"custom_id": "a"}\n{\n{"prompt_token_ids": [1], "custom_id": "c"}')
    assert [(type(each), each.fields) for each in prompts.records(tmp_path / "a.jsonl", None)] == [
        (prompts.BadRecord, {"custom_id": "a"}),
        (prompts.BadRecord, {}),
        (prompts.Prompt, {"custom_id": "c"}),
    ]


def test_a_csv_file_with_no_prompt_column_runs_as_lines_with_a_warning(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(prompts.messages, "quiet", False)
    assert values(tmp_path / "a.csv", b"Hello, world\nBye") == ["Hello, world", "Bye"]
    assert 'has no "prompt" column' in capsys.readouterr().err


def test_token_ids_beside_a_prompt_are_ignored(tmp_path):
    assert values(tmp_path / "a.jsonl", b'{"prompt": "a", "prompt_token_ids": [1]}') == ["a"]
