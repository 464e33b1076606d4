"""However a save ends, its folder holds the old model or the new one, and every other file."""

import errno
import itertools
import json
import os

import pytest
from support.saving import contents

from torchweld._checkpoint import folders

OTHERS = {"tokenizer.json": b"words", "notes": False, "notes/model.safetensors": b"a draft", "head.safetensors": b"x"}
INDEX = json.dumps({"weight_map": {"a": "model-00001-of-00002.safetensors", "b": "rest.safetensors"}}).encode()
OLD = {
    "config.json": b"old",
    "hf_quant_config.json": b"old",
    "model.safetensors.index.json": INDEX,
    "model-00001-of-00002.safetensors": b"old",
    "rest.safetensors": b"old",
}
NEW = {"config.json": b"new", "generation_config.json": b"new", "model.safetensors": b"new"}


def fill(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, data in files.items():
        (folder / name).write_bytes(data) if data else (folder / name).mkdir()
    return folder


def replace(folder):
    folders.replace(folder, None, lambda new: fill(new, NEW))


def visible(folder):
    return {name: data for name, data in contents(folder).items() if not name.startswith(".")}


def stop_after(steps, stop, monkeypatch):
    """Calls `stop` after that many changes to the file system."""
    count = itertools.count()

    def counted(function):
        def run(*args, **kwargs):
            function(*args, **kwargs)
            if next(count) == steps:
                stop()

        return run

    for owner, name in ((os, "fsync"), (os, "link"), (os, "rename"), (folders, "_exchange")):
        monkeypatch.setattr(owner, name, counted(getattr(owner, name)))


def interrupt():
    raise KeyboardInterrupt


@pytest.fixture(params=[True, False], ids=["swapped", "one by one"])
def can_swap(request, tmp_path, monkeypatch):
    def refuse(*paths):
        raise OSError(errno.EINVAL, "Invalid argument")

    if not request.param:
        monkeypatch.setattr(folders, "_exchange", refuse)
        return False
    try:
        folders._exchange(fill(tmp_path / "one", {}), fill(tmp_path / "other", {}))
    except OSError:
        pytest.skip("this file system cannot swap folders")
    return True


def test_only_the_models_files_are_replaced(can_swap, tmp_path, monkeypatch):
    monkeypatch.chdir(folder := fill(tmp_path / "parent" / "model", OLD | OTHERS))
    replace(folder)
    assert contents(folder) == NEW | OTHERS
    assert os.listdir(folder.parent) == ["model"]
    assert os.path.samefile(".", folder)


def test_a_new_folder_is_made_with_its_parents(tmp_path):
    replace(tmp_path / "a" / "b")
    assert contents(tmp_path / "a" / "b") == NEW


def test_links_are_replaced_and_not_written_through(tmp_path):
    """As in a snapshot of the Hub's cache."""
    blobs, folder = fill(tmp_path / "blobs", OLD), fill(tmp_path / "model", {})
    for name in OLD:
        (folder / name).symlink_to(blobs / name)
    replace(folder)
    assert (contents(folder), contents(blobs)) == (NEW, OLD)


def test_an_interrupt_at_any_step(can_swap, tmp_path, monkeypatch):
    for steps in itertools.count():
        folder = fill(tmp_path / str(steps) / "model", OLD | OTHERS)
        with monkeypatch.context() as patches:
            stop_after(steps, interrupt, patches)
            try:
                replace(folder)
                break
            except KeyboardInterrupt:
                assert contents(folder) in (OLD | OTHERS, NEW | OTHERS), steps
    assert steps > len(OLD) + len(NEW)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_kill_at_any_step(can_swap, tmp_path, monkeypatch):
    for steps in itertools.count():
        folder = fill(tmp_path / str(steps) / "model", OLD | OTHERS)
        if not (child := os.fork()):
            try:
                stop_after(steps, lambda: os._exit(9), monkeypatch)
                replace(folder)
                os._exit(0)
            finally:
                os._exit(1)
        if not (code := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])):
            break
        assert code == 9
        if (found := visible(folder)) not in (OLD | OTHERS, NEW | OTHERS):
            assert not can_swap, steps
            assert "config.json" not in found  # so that nothing reads the mix
            (work,) = folder.glob(".*")
            assert contents(work / "new") | found | contents(work / "old") == NEW | OLD | OTHERS
        else:
            replace(folder)
            assert (contents(folder), os.listdir(folder.parent)) == (NEW | OTHERS, ["model"])
    assert steps > len(OLD) + len(NEW)


@pytest.mark.parametrize("name", ["adapter_config.json", "model.fp16.safetensors"])
def test_a_file_that_would_be_read_with_the_new_model_is_refused(name, tmp_path):
    before = contents(fill(tmp_path, OLD | {name: b"x"}))
    with pytest.raises(ValueError, match=f"{name}.*save to another folder"):
        replace(tmp_path)
    assert contents(tmp_path) == before
