"""How a checkpoint is quantized, whichever tool wrote it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from torchweld._ir.specs import FP8
from torchweld.ops import Quant


@dataclass(frozen=True)
class Scheme:
    """Of one linear layer. Without a `block`, its weight has one scale, or one for each output channel."""

    codes: torch.dtype
    inputs: Quant | None  # None: the layer has an input_scale
    block: tuple[int, int] | None = None


@dataclass(frozen=True)
class Recipe:
    """What a quantization config says."""

    scheme_of: Callable[[str], Scheme | None]  # by a layer's name in the checkpoint
    has_kv_scales: bool
    omits_unit_kv_scales: bool = False  # if none is stored, all are 1
    ignored: tuple[str, ...] = ()  # for use without weights; a weight's dtype tells for sure if it is quantized


ON_LOAD = {
    "fp8": Scheme(FP8, Quant()),
    "fp8-block": Scheme(FP8, Quant(group_size=128), (128, 128)),
    "int8": Scheme(torch.int8, Quant(torch.int8)),
}
