"""Replaces a model's files in a folder, so that an interruption leaves the old model or the new one."""

import contextlib
import ctypes
import glob
import json
import logging
import os
import re
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from torchweld._checkpoint.files import ADAPTER_CONFIG, CONFIG

_WORK = ".torchweld-saving-"
_WEIGHTS = re.compile(r"model(?:\.(.+?))?(?:-\d+-of-\d+)?\.safetensors|model\.safetensors\.index(?:\.(.+))?\.json")
_MODELOPT_FILE = "hf_quant_config.json"
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2

_log = logging.getLogger("torchweld")


def replace(folder: Path, variant: str | None, write: Callable[[Path], None]) -> None:
    """Has `write` fill an empty folder, and moves its files to `folder` in place of the model that is there."""
    folder.mkdir(parents=True, exist_ok=True)
    stale = _old_weights(folder, variant)
    with tempfile.TemporaryDirectory(prefix=_WORK, dir=folder) as work:
        (new := Path(work, "new")).mkdir()
        write(new)
        for path in new.iterdir():
            with path.open("rb") as file:
                os.fsync(file.fileno())
        _behind_a_stand_in(folder, lambda place: _move_in(place, place / Path(work).name, stale))
    beside = folder.parent.glob(glob.escape(_stand_in_prefix(folder)) + "*")
    for left_over in (*folder.glob(f"{_WORK}*"), *beside):  # by saves that were killed
        shutil.rmtree(left_over, ignore_errors=True)


def _old_weights(folder: Path, variant: str | None) -> set[str]:
    names, stale = set(os.listdir(folder)), {_MODELOPT_FILE}
    if ADAPTER_CONFIG in names:
        raise ValueError(f"{folder} holds an {ADAPTER_CONFIG}, which readers would apply too; save to another folder")
    for match in filter(None, map(_WEIGHTS.fullmatch, sorted(names))):
        if (match[1] or match[2]) != variant:
            raise ValueError(
                f"{folder} holds {match[0]}, another variant's weights, which would be misread with the new "
                f"{CONFIG}; save to another folder"
            )
        stale.add(match[0])
        if match[0].endswith(".json"):  # an index may give its shards any name
            with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):  # a damaged one
                shards = json.loads((folder / match[0]).read_bytes())["weight_map"].values()
                stale.update(shard for shard in shards if shard.endswith(".safetensors"))
    return stale & names


def _move_in(folder: Path, work: Path, stale: set[str]) -> None:
    """The config leaves first and arrives last, so that no reader opens a mix. An exception undoes the moves."""
    (old := work / "old").mkdir()
    arriving = sorted(os.listdir(work / "new"), key=lambda name: name == CONFIG)
    leaving = sorted(stale | set(arriving) & set(os.listdir(folder)), key=lambda name: name != CONFIG)
    moves = [(folder / name, old / name) for name in leaving]
    moves += [(work / "new" / name, folder / name) for name in arriving]
    try:
        for source, target in moves:
            os.rename(source, target)
    except BaseException:
        for source, target in reversed(moves):
            if not os.path.lexists(source):
                os.rename(target, source)
        raise


def _behind_a_stand_in(folder: Path, change: Callable[[Path], None]) -> None:
    """While `change` works on the folder under another path, a copy made of hard links holds its place.

    The folder itself comes back, since it may be a process's working directory.
    """
    if not (folder / CONFIG).exists():  # there is no model to lose
        return change(folder)
    identity, aside = folder.stat(), None
    try:
        try:
            aside = Path(tempfile.mkdtemp(prefix=_stand_in_prefix(folder), dir=folder.parent))
            ignore = shutil.ignore_patterns(f"{_WORK}*")
            shutil.copytree(folder, aside, symlinks=True, ignore=ignore, copy_function=os.link, dirs_exist_ok=True)
            _exchange(folder, aside)
        except (OSError, AttributeError) as error:  # a mount point, a file system such as NFS, or no renameat2
            _log.info("the files of %s are replaced one by one, since it cannot be swapped: %.200s", folder, error)
            change(folder)
        else:
            change(aside)
    finally:
        if aside is not None:
            if os.path.samestat(aside.stat(), identity):
                _exchange(folder, aside)
            shutil.rmtree(aside, ignore_errors=True)


def _stand_in_prefix(folder: Path) -> str:
    return f".{folder.name}{_WORK}"


def _exchange(one: Path, other: Path) -> None:
    """Swaps two paths in one step."""
    if ctypes.CDLL(None, use_errno=True).renameat2(_AT_FDCWD, bytes(one), _AT_FDCWD, bytes(other), _RENAME_EXCHANGE):
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
