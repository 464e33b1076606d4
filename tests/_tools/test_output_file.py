"""The output file and the input's way to the engine, with no model."""

import contextlib
import errno
import json
import os
import shutil
import tracemalloc

import pytest
from support.checkpoints import edit_tensors

from torchweld._checkpoint import files
from torchweld._tools.cli import answers, output_file, prompts, replicas
from torchweld._tools.cli.output_file import OutputFile, model_identity


def run(path, texts, settings="settings", reverse=False):
    """Answers what is pending, and fails "bad". Returns the indices that ran."""
    with contextlib.closing(OutputFile(path, settings)) as output:
        tasks = list(output.pending(prompts.Prompt(f"line {at + 1}", text) for at, text in enumerate(texts)))
        output.start()
        for task in reversed(tasks) if reverse else tasks:
            answer = answers.Answer(task.number, answers._line(task, {"text": task.record.value}))
            output.write([answers.failure(task, "code", "why") if task.record.value == "bad" else answer])
    return [task.number for task in tasks]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "answers.jsonl"


def test_a_kill_at_any_byte_costs_only_the_unwritten_answers(path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    texts = ["é", "two\nlines", "c"]
    run(path, texts, reverse=True)
    whole = path.read_bytes()
    for size in range(len(whole) + 1):
        path.write_bytes(whole[:size])
        assert run(path, texts, reverse=True) == list(range(3 - whole[:size].count(b"\n")))
        assert path.read_bytes() == whole
    path.write_bytes(whole + bytes(100))
    assert (run(path, texts), path.read_bytes()) == ([], whole)


def test_corrected_and_added_records_run_and_leave_one_line_each(path, tmp_path):
    (link := tmp_path / "link").symlink_to(path)
    run(link, ["a", "bad", "bad"])
    path.chmod(0o640)
    assert run(link, ["a", "b", "bad", "d"]) == [1, 2, 3]
    assert [json.loads(line).get("text") for line in path.read_text().splitlines()] == ["a", "b", None, "d"]
    assert (link.is_symlink(), path.stat().st_mode & 0o777, len(list(tmp_path.iterdir()))) == (True, 0o640, 2)


@pytest.mark.parametrize(
    ("texts", "settings", "message"),
    [
        (["a", "bad", "C"], "settings", "line 3 has changed since"),
        (["new", "a", "bad", "c"], "settings", "line 1 has changed since"),
        (["a", "bad"], "settings", "has lost records"),
        (["a", "bad", "c"], "others", "sampling flag has changed"),
    ],
)
def test_another_job_is_not_mixed_in(texts, settings, message, path):
    run(path, ["a", "bad", "c"])
    path.write_bytes(before := path.read_bytes() + b'{"id": "torch')
    with pytest.raises(ValueError, match=message):
        run(path, texts, settings)
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    "data", [b"notes", b"notes\n", b'{"id": 1}\n', b'{"id": "mine"}', b"[1]\n", b"\xff\n", bytes(9)]
)
@pytest.mark.parametrize("answered", [[], ["a"]])
def test_what_we_did_not_write_is_never_changed(data, answered, path):
    run(path, answered)
    path.write_bytes(before := data + path.read_bytes())
    with pytest.raises(ValueError, match="line 1 is not as `generate --output` writes it"):
        run(path, ["a", "b"])
    assert path.read_bytes() == before


def test_a_repeated_answer_and_a_folder_are_refused(path):
    run(path, ["a"])
    path.write_bytes(path.read_bytes() * 2)
    with pytest.raises(ValueError, match="line 2 is a second answer"):
        run(path, ["a"])
    with pytest.raises(ValueError, match="not a regular file"):
        run(path.parent, ["a"])


def test_a_second_run_is_locked_out_even_after_the_file_is_replaced(path):
    run(path, ["bad"])
    with contextlib.closing(OutputFile(path, "settings")) as first:
        with pytest.raises(ValueError, match="another run is writing"):
            run(path, ["a"])
        first.start()
        with pytest.raises(ValueError, match="another run is writing"):
            run(path, ["a"])
    assert run(path, ["a"]) == [0]


def test_a_file_system_with_no_locks_gets_a_warning(path, monkeypatch, capsys):
    def refuse(*arguments):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(output_file.fcntl, "flock", refuse)
    assert run(path, ["a"]) == [0]
    assert "has no lock" in capsys.readouterr().err


def test_a_copy_is_the_same_model_until_its_weights_change(llama_folder, tmp_path):
    original, copy = model_identity(files.resolve(llama_folder)), shutil.copytree(llama_folder, tmp_path / "copy")
    (copy / "answers.json").write_text("{}")
    assert model_identity(files.resolve(copy)) == original
    edit_tensors(copy, lambda tensors: tensors["lm_head.weight"].mul_(2))
    assert model_identity(files.resolve(copy)) != original
    assert model_identity(files.resolve(shutil.copytree(copy, tmp_path / "snapshots" / ("a" * 40)))) == "a" * 40


def test_memory_is_flat_in_the_number_of_lines(tmp_path, monkeypatch):
    monkeypatch.setattr(prompts, "_CHUNK_BYTES", 1 << 14)
    monkeypatch.setattr(replicas, "_SPOOL_BYTES", 1 << 14)
    alone = replicas.Replicas(1, 1)

    def peak(lines):
        (file := tmp_path / "prompts.jsonl").write_text((json.dumps({"prompt": "x" * 200}) + "\n") * lines)
        tracemalloc.start()
        with contextlib.closing(OutputFile(tmp_path / "answers", "")) as output:
            count, share = alone.share(output.pending(prompts.records(file, None)))
            assert count == sum(1 for _ in share) == lines
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(500) + 100_000 > peak(5000)
