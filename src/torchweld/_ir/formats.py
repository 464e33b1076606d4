"""Formats of weights that meet 16-bit inputs, apart from how any file or kernel packs them."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

BITS = {"int4": 4, "int8": 8, "fp4": 4, "fp8": 8}
FP4_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # e2m1; the fourth bit is the sign

# The packed layout, which `_reference/packing.py` defines. Stored layers name it, so a new one needs a new name.
LAYOUT = "v1"
BLOCK = 128  # inputs that are packed together; a row is padded to a multiple
SMALLEST_GROUP = 16  # that of a packed weight is a multiple


@dataclass(frozen=True)
class WeightFormat:
    codes: str  # one of BITS
    group_size: int = 0  # inputs that share a scale, of which the last group may have fewer; 0 for a whole row

    def groups(self, depth: int) -> int:
        return -(-depth // self.group_size) if self.group_size else 1


class Unpacked(NamedTuple):
    """A weight [N, K] with a byte for each code: value = (code - zero) * scale * global_scale, in fp32."""

    format: WeightFormat
    codes: Tensor  # e4m3fn for fp8, and else uint8: unsigned integers, or the bits of e2m1
    scales: Tensor  # [N, groups], in fp32, bf16, fp16, e4m3fn or e8m0fnu; they may be negative or zero
    zeros: Tensor | None = None  # uint8 [N, groups], for integers; None for the middle of their range
    global_scale: Tensor | None = None  # fp32 [1]
    g_idx: Tensor | None = None  # int32 [K], the group of each input; None if they are in order
