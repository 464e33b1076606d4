"""Reads a weight-only layer's tensors, in any tool's packing. All of them fill a word from its lowest bits."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from torchweld._checkpoint.scales import Scales
from torchweld._checkpoint.schemes import MXFP4, NVFP4, Recipe, WeightOnly
from torchweld._checkpoint.shards import Entry, Shards
from torchweld._ir.formats import BITS, SMALLEST_GROUP, Unpacked, WeightFormat
from torchweld._ir.specs import FP8

_OUTPUTS, _INPUTS = 0, 1  # a weight's axes
_FLOATS = ("BF16", "F16", "F32")
_SCALES_OF_FP8 = (*_FLOATS, "F64", "F8_E4M3", "F8_E8M0")  # all that a GPU with FP8 units takes from the same file
_WITH_QWEIGHT = ("awq", "gptq", "gptq_v2", "gptqmodel")  # they store each matrix transposed
_INPUT_SCALES = ("input_scale", "activation_scale", "input_global_scale")
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # in a word, of eight channels in a row


def present(shards: Shards, recipe: Recipe) -> None:
    """Lists each packed matrix in `shards.entries` as the weight that it stands for."""
    for key, entry in shards.stored.items():
        layer, _, name = key.rpartition(".")
        if name not in ("qweight", "weight_packed") and (name, entry.stored_as) != ("weight", "U8"):
            continue
        scheme = recipe.scheme_of([layer])
        if name == "weight" and not (isinstance(scheme, WeightOnly) and scheme.packing == "modelopt"):
            continue
        del shards.entries[key]
        if f"{layer}.weight" in shards.entries:
            raise ValueError(f"{key} holds packed codes, but its layer has another weight too")
        if len(entry.shape) != 2:
            raise ValueError(f"{key} has shape {list(entry.shape)}, but must be a matrix")
        _check(key, entry, ("I32",) if name == "qweight" else ("I32", "U8"))
        rows, columns = entry.shape
        if name != "qweight":
            shape = (rows, columns * 2) if entry.stored_as == "U8" else _stated_shape(f"{layer}.weight_shape", shards)
        elif isinstance(scheme, WeightOnly) and scheme.packing in _WITH_QWEIGHT:
            per_word = 32 // BITS[scheme.format.codes]
            shape = (columns * per_word, rows) if scheme.packing == "awq" else (columns, rows * per_word)
            for other in ("scales", "g_idx"):  # elsewhere, these may be names of a model's own
                shards.entries.pop(f"{layer}.{other}", None)
        else:
            raise ValueError(f"{key} holds packed codes, but the quantization config has no such scheme for it")
        shards.entries[f"{layer}.weight"] = entry._replace(shape=shape, packed_in=key)


def holding(key: str, shards: Shards) -> str:
    """How an error about the weight `key` begins."""
    packed_in = shards.entries[key].packed_in
    return f"{packed_in} holds packed codes" if packed_in else f"{key} holds 8-bit codes"


def read(key: str, scheme: WeightOnly, shards: Shards, scales: Scales, device: torch.device) -> Unpacked:
    """The weight `key`, or the part of it that `shards` is narrowed to."""
    layer = _Layer(key.removesuffix(".weight"), shards.entries[key], scheme, shards, scales)
    if scheme.skipped_inputs:
        for name in filter(layer.has, _INPUT_SCALES):
            scales.take(f"{layer.name}.{name}")
    codes, rows = layer.codes(device), slice(layer.entry.spans[0].start, layer.entry.spans[0].stop)
    format, groups, g_idx = _groups_of_part(scheme.format, layer.g_idx(), layer.entry)
    own_scales, zeros = _take(layer.weight_scales()[rows], groups).to(device), layer.zeros()
    rest = None if zeros is None else _take(zeros[rows], groups), layer.global_scale(), g_idx
    return Unpacked(format, codes, own_scales, *(None if each is None else each.to(device) for each in rest))


def read_blocks(key: str, scales_key: str, index: int, shards: Shards, device: torch.device) -> Unpacked:
    """One expert of a stack in MXFP4, whose codes are stored as [experts, N, groups, bytes]."""
    if scales_key not in shards.stored:
        raise ValueError(f"{scales_key} is missing, and the quantization config needs it")
    groups = shards.stored[key].shape[:3]
    _check(key, shards.stored[key], ("U8",), (*groups, MXFP4.group_size // 2))
    _check(scales_key, shards.stored[scales_key], ("U8", "F8_E8M0"), groups)
    scales = shards.matrix(scales_key, index).view(torch.float8_e8m0fnu)
    if scales.float().isnan().any():
        raise ValueError(f"{scales_key} holds nan for expert {index}, but a scale must be finite")
    return Unpacked(MXFP4, _nibbles(shards.matrix(key, index).to(device)).flatten(1), scales.to(device))


def _nibbles(values: Tensor) -> Tensor:
    return torch.stack([values & 15, values >> 4], -1)


@dataclass(frozen=True)
class _Layer:
    """Each method checks a tensor. All but `codes` give that of the whole layer, on the CPU."""

    name: str
    entry: Entry
    scheme: WeightOnly
    shards: Shards
    scales: Scales

    @property
    def _bits(self) -> int:
        return BITS[self.scheme.format.codes]

    @property
    def _has_qweight(self) -> bool:
        return self.scheme.packing in _WITH_QWEIGHT

    @property
    def _scales_shape(self) -> tuple[int, int]:
        return self.entry.whole_shape[0], self.scheme.format.groups(self.entry.whole_shape[1])

    def has(self, name: str) -> bool:
        return self.scales.find(f"{self.name}.{name}") is not None

    def _claim(self, *names: str) -> tuple[str, Entry]:
        return (key := self.scales.claim(*(f"{self.name}.{name}" for name in names))), self.shards.stored[key]

    def _as_stored(self, shape: tuple[int, ...], axis: int = 0, per_word: int = 1) -> tuple[int, ...]:
        words = tuple(-(-size // per_word) if index == axis else size for index, size in enumerate(shape))
        return words[::-1] if self._has_qweight else words

    def codes(self, device: torch.device) -> Tensor:
        kind, packing = self.scheme.format.codes, self.scheme.packing
        if self._has_qweight:
            name, dtype, per_word = "qweight", "I32", 32 // self._bits
        elif kind == "fp4":
            name, dtype, per_word = "weight" if packing == "modelopt" else "weight_packed", "U8", 2
        elif kind == "int4" or (kind == "int8" and self.entry.packed_in):
            name, dtype, per_word = "weight_packed", "I32", 32 // self._bits
        else:
            name, dtype, per_word = "weight", "I8" if kind == "int8" else "F8_E4M3", 1
        key, stored = self._claim(name)
        axis = _OUTPUTS if packing == "awq" else _INPUTS
        _check(key, stored, (dtype,), self._as_stored(self.entry.whole_shape, axis, per_word))
        if self.has("weight_shape"):
            shape_key, _ = self._claim("weight_shape")
            if (stated := _stated_shape(shape_key, self.shards)) != self.entry.whole_shape:
                raise ValueError(f"{shape_key} says {list(stated)}, but the weight has {list(self.entry.whole_shape)}")
        # A rank's part may begin and end inside a word.
        spans, wanted = list(self.entry.spans), self.entry.spans[axis]
        spans[axis] = range(wanted.start // per_word, -(-wanted.stop // per_word))
        shape = [len(span) * (per_word if index == axis else 1) for index, span in enumerate(spans)]
        codes = torch.empty(shape, dtype=torch.uint8, device=device)
        along = int(self._has_qweight)  # the weight's axis that the stored rows run along
        for start, piece in self.shards.window(key, spans[along], spans[1 - along]):
            values = self._split((piece.t() if along else piece).to(device), axis)
            codes.narrow(along, start * (per_word if along == axis else 1), values.shape[along]).copy_(values)
        codes = codes.narrow(axis, wanted.start % per_word, len(wanted)).contiguous()
        return codes.view(FP8) if kind == "fp8" else codes.bitwise_xor_(0x80) if dtype == "I8" else codes

    def _split(self, words: Tensor, axis: int) -> Tensor:
        """A byte for each code."""
        rows = words.movedim(axis, 1)
        values = rows.contiguous().view(-1).view(torch.uint8)
        if self._bits == 4:
            values = _nibbles(values)
        if self.scheme.packing == "awq":
            values = values.view(-1, len(_AWQ_PLACES))[:, _AWQ_PLACES]
        return values.reshape(len(rows), -1).movedim(1, axis)

    def weight_scales(self) -> Tensor:
        key, stored = self._claim(*(["scales"] if self._has_qweight else ["weight_scale", "weight_scale_inv"]))
        (count, groups), format, block_rows = self._scales_shape, self.scheme.format, self.scheme.block_rows
        shapes = [self._as_stored((count, groups), _OUTPUTS, block_rows)]
        if not (format.group_size or self._has_qweight):  # for each channel, or for the tensor
            shapes += [(count,), (1, count), (), (1,), (1, 1)]
        usual = _SCALES_OF_FP8 if format.codes == "fp8" else _FLOATS
        _check(key, stored, {NVFP4: ("F8_E4M3",), MXFP4: ("U8", "F8_E8M0")}.get(format, usual), *shapes)
        scales = self.shards.read(key)
        if format == MXFP4:
            scales = scales.view(torch.float8_e8m0fnu)
        elif format != NVFP4 and stored.stored_as not in _FLOATS:
            scales = scales.float()
        if not (finite := (values := scales.float()).isfinite()).all():
            raise ValueError(f"{key} holds {float(values[~finite][0])}, but a scale must be finite")
        if self._has_qweight:
            return scales.t()
        if block_rows > 1:
            return scales.repeat_interleave(block_rows, 0)[:count]
        return scales.reshape(-1, groups).expand(count, groups)

    def global_scale(self) -> Tensor | None:
        if self.scheme.format != NVFP4:
            return None
        if self.scheme.packing == "modelopt":
            return self.scales.take_one(f"{self.name}.weight_scale_2")
        self.scales.take_one(key := f"{self.name}.weight_global_scale")
        return (1 / self.shards.read(key).double()).float().view(1)  # our writer may store it in fp64

    def zeros(self) -> Tensor | None:
        """A symmetric scheme may store them too, and they then show whether its config tells the truth."""
        name = "qzeros" if self._has_qweight else "weight_zero_point"
        if self.scheme.is_symmetric and not self.has(name):
            return None
        key, stored = self._claim(name)
        words, middle = self.shards.read(key), 1 << self._bits - 1
        if self._has_qweight or (self.entry.packed_in and stored.stored_as == "I32"):
            _check(key, stored, ("I32",), self._as_stored(self._scales_shape, _OUTPUTS, 32 // self._bits))
            zeros = self._unpacked_zeros(words)
        elif self.scheme.is_symmetric:
            zeros = words.float() + middle
        else:  # older releases of compressed-tensors did not pack them
            _check(key, stored, ("I8",), self._scales_shape)
            if len(bad := words[(words < -middle) | (words > middle - 1)]):
                raise ValueError(f"{key} holds {int(bad[0])}, which does not fit in {self._bits} bits")
            zeros = (words.int() + middle).to(torch.uint8)
        if not self.scheme.is_symmetric:
            return zeros
        if len(bad := zeros[zeros != middle]):
            hint = "; check its checkpoint_format" if "gptq" in self.scheme.packing else ""
            raise ValueError(
                f"{key} puts a zero point {float(bad[0]) - middle:+g} from the middle of the codes, "
                f"but the quantization config says that they are symmetric{hint}"
            )
        return None

    def _unpacked_zeros(self, words: Tensor) -> Tensor:
        """GPTQ's first format stores each minus 1. GPTQModel subtracts from whole words, so there a 0 borrows."""
        if self.scheme.packing == "gptqmodel":
            words = words + (0x11111111 if self._bits == 4 else 0x01010101)
        zeros = self._split(words.t() if self._has_qweight else words, _OUTPUTS)[: self._scales_shape[0]]
        return (zeros + 1) & (1 << self._bits) - 1 if self.scheme.packing == "gptq" else zeros

    def g_idx(self) -> Tensor | None:
        """None if the groups are in order."""
        name = "g_idx" if self._has_qweight else "weight_g_idx"
        if not (self.scheme.has_g_idx or self.has(name)):
            return None
        (key, stored), depth, groups = self._claim(name), self.entry.whole_shape[1], self._scales_shape[1]
        _check(key, stored, ("I32", "I64"), (depth,))
        g_idx = self.shards.read(key).long()
        if len(bad := g_idx[(g_idx < 0) | (g_idx >= groups)]):
            raise ValueError(f"{key} holds {int(bad[0])}, but the layer's groups run from 0 to {groups - 1}")
        return None if torch.equal(g_idx, _in_order(range(depth), self.scheme.format.group_size or depth)) else g_idx


def _groups_of_part(
    format: WeightFormat, g_idx: Tensor | None, entry: Entry
) -> tuple[WeightFormat, Tensor, Tensor | None]:
    """A part's format, the group of the whole layer that each of its groups lies in, and its g_idx.

    Where a cut would split groups, they become smaller ones. Only if those would be too small does it take a g_idx.
    """
    columns, depth, size = entry.spans[1], entry.whole_shape[1], format.group_size
    if len(columns) == depth or not size:
        return format, torch.arange(format.groups(depth), device="cpu"), None if g_idx is None else g_idx.int()
    if g_idx is None and (smaller := math.gcd(size, len(columns))) % SMALLEST_GROUP == 0:
        return WeightFormat(format.codes, smaller), _in_order(columns[::smaller], size), None
    in_whole = _in_order(columns, size) if g_idx is None else g_idx[columns.start : columns.stop]
    used, own = in_whole.unique(return_inverse=True)
    # These groups differ in size. The format states their mean, which may leave some more that are empty.
    mean = WeightFormat(format.codes, len(columns) // len(used))
    return mean, F.pad(used, (0, mean.groups(len(columns)) - len(used))), own.int()


def _in_order(columns: range, size: int) -> Tensor:
    return torch.arange(columns.start, columns.stop, columns.step, device="cpu") // size


def _take(matrix: Tensor, columns: Tensor) -> Tensor:
    """As bytes where they are that narrow, since PyTorch cannot index every 8-bit float."""
    plain = matrix.view(torch.uint8) if matrix.itemsize == 1 else matrix
    return plain[:, columns].contiguous().view(matrix.dtype)


def _stated_shape(key: str, shards: Shards) -> tuple[int, ...]:
    if key not in shards.stored:
        raise ValueError(f"{key} is missing, and the quantization config needs it")
    _check(key, shards.stored[key], ("I32", "I64"), (2,))
    shape = tuple(shards.read(key).tolist())
    if not 0 < math.prod(shape) <= shards.value_count or shape[0] < 0:
        raise ValueError(f"{key} says {list(shape)}, which no weight in this checkpoint can have")
    return shape


def _check(key: str, stored: Entry, dtypes: tuple[str, ...], *shapes: tuple[int, ...]) -> None:
    if stored.stored_as not in dtypes:
        raise ValueError(f"{key} is stored as {stored.stored_as}, but its scheme needs {' or '.join(dtypes)}")
    if shapes and stored.shape not in shapes:
        raise ValueError(f"{key} has shape {list(stored.shape)}, but its weight and scheme need {list(shapes[0])}")
