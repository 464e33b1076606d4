"""A checkpoint's safetensors files, read a piece at a time so that no second copy of the weights builds up."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from torchweld._checkpoint.files import Source
from torchweld._ir.specs import FP8

_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_DTYPES = {"F8_E4M3": FP8, "I8": torch.int8, "BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_MOST_CODES = {"I32": 8, "U8": 2}  # in one element
_PIECES = 2048  # quantizing one on a CPU takes some twenty times its size
_SMALLEST_PIECE = 1 << 16
_UPLOADED_PIECE = 1 << 26  # each piece opens its file again, and one that goes to a GPU is the host's only copy


class Cut(NamedTuple):
    """The part of a matrix that one rank holds. It starts at a multiple of its length."""

    axis: int
    start: int
    length: int
    whole: int


class Entry(NamedTuple):
    path: str
    shape: tuple[int, ...]
    stored_as: str
    cut: Cut | None = None  # `shape` is then that of the part
    packed_in: str | None = None  # the tensor that holds its codes; `shape` is then that of the weight

    @property
    def dtype(self) -> torch.dtype | None:
        """None for one that no weight may have."""
        return _DTYPES.get(self.stored_as)

    @property
    def spans(self) -> tuple[range, range]:
        """The rows and columns of the whole matrix that this part has."""
        top, left = (self.cut.start if self.cut and self.cut.axis == axis else 0 for axis in (0, 1))
        return range(top, top + self.shape[0]), range(left, left + self.shape[1])

    @property
    def whole_shape(self) -> tuple[int, ...]:
        return tuple(self.cut.whole if self.cut and self.cut.axis == i else n for i, n in enumerate(self.shape))

    @property
    def holds_codes(self) -> bool:
        is_bytes = self.stored_as == "U8" and len(self.shape) == 2  # older models keep masks in other shapes
        return is_bytes or self.packed_in is not None or self.stored_as.startswith(("F8", "F6", "F4", "I8"))


class Shards:
    def __init__(self, source: Source) -> None:
        self.entries: dict[str, Entry] = {}
        for file, promised in _layout(source).items():
            entries = _list(source, file)
            if absent := sorted(promised - entries.keys()):
                raise ValueError(f"{_INDEX} puts {absent[0]} in {file}, which does not hold it")
            if repeated := sorted(entries.keys() & self.entries.keys()):
                raise ValueError(f"{repeated[0]} is in {file} and in another shard too")
            self.entries |= entries
        self.stored = dict(self.entries)  # as in the files, whatever becomes of `entries`
        self.value_count = sum(
            math.prod(entry.shape) * _MOST_CODES.get(entry.stored_as, 1) for entry in self.entries.values()
        )
        self._piece_size = max(self.value_count // _PIECES, _SMALLEST_PIECE)
        self._file: Any = None
        self._path, self._mapped = "", 0

    def _opened(self, path: str, count: int) -> Any:
        """To read `count` elements. Opening parses a header of thousands of tensors, but closing frees mapped pages."""
        if path != self._path or self._mapped + count > self._piece_size:
            self._file, self._path, self._mapped = safe_open(path, "pt"), path, 0
        self._mapped += count
        return self._file

    def narrow(self, key: str, cut: Cut) -> None:
        """From now on, only this part of a matrix is read."""
        entry = self.entries[key]
        shape = tuple(cut.length if axis == cut.axis else size for axis, size in enumerate(entry.shape))
        self.entries[key] = entry._replace(shape=shape, cut=cut)

    def read(self, key: str, device: torch.device | str = "cpu", dtype: torch.dtype | None = None) -> Tensor:
        """A tensor that owns its memory, so that the file may change afterwards."""
        entry = self.entries.get(key) or self.stored[key]
        if len(entry.shape) != 2 or entry.dtype is None:
            return self._opened(entry.path, math.prod(entry.shape)).get_tensor(key).to(device, dtype, copy=True)
        tensor = torch.empty(entry.shape, dtype=dtype or entry.dtype, device=device)
        rows = 1 if tensor.is_cpu else _UPLOADED_PIECE // max(entry.shape[1], 1) + 1
        for start, piece in self.pieces(key, rows):
            tensor[start : start + len(piece)] = piece
        return tensor

    def mapped(self, key: str) -> Tensor:
        """A whole tensor that is still in its file, so it must be copied before the load ends."""
        return safe_open(self.stored[key].path, "pt").get_tensor(key)

    def matrix(self, key: str, index: int) -> Tensor:
        """One item of a stacked tensor, on the CPU."""
        entry = self.stored[key]
        return self._opened(entry.path, math.prod(entry.shape[1:])).get_slice(key)[index].clone()

    def pieces(self, key: str, multiple: int = 1) -> Iterator[tuple[int, Tensor]]:
        """Runs of a matrix's rows, each with the index of its first, which is a `multiple`."""
        return self.window(key, *(self.entries.get(key) or self.stored[key]).spans, multiple)

    def window(self, key: str, rows: range, columns: range, multiple: int = 1) -> Iterator[tuple[int, Tensor]]:
        """As `pieces`, for these rows and columns of a matrix as it is stored."""
        entry = self.stored[key]
        row_size = max(len(columns), 1) * _MOST_CODES.get(entry.stored_as, 1)
        step = max(self._piece_size // row_size // multiple, 1) * multiple
        for start in range(0, len(rows), step):
            run = rows[start : start + step]
            file = self._opened(entry.path, len(run) * entry.shape[1])
            yield start, file.get_slice(key)[run.start : run.stop][:, columns.start : columns.stop]


def _layout(source: Source) -> dict[str, set[str]]:
    """Each file, with the tensors that the index expects in it."""
    if source.find(_SINGLE):
        return {_SINGLE: set()}
    if (index := source.read_json(_INDEX)) is None:
        raise FileNotFoundError(f"{source.name} has neither {_SINGLE} nor {_INDEX}; pickled weights are never read")
    places = index.get("weight_map")
    if not (isinstance(places, dict) and places and all(isinstance(file, str) for file in places.values())):
        raise ValueError(f"{_INDEX} of {source.name} needs a weight_map from tensor names to files")
    layout: dict[str, set[str]] = {file: set() for file in sorted(set(places.values()))}
    for key, file in places.items():
        layout[file].add(key)
    return layout


def _list(source: Source, file: str) -> dict[str, Entry]:
    if (path := source.find(file)) is None:
        raise FileNotFoundError(f"{source.name} lacks the shard {file}")
    try:
        with safe_open(path, "pt") as opened:
            slices = {key: opened.get_slice(key) for key in opened.keys()}  # noqa: SIM118
            return {key: Entry(path, tuple(each.get_shape()), each.get_dtype()) for key, each in slices.items()}
    except SafetensorError as error:
        raise ValueError(f"{file} of {source.name} is damaged or cut short: {error}") from error
