"""How a checkpoint is quantized, whichever tool wrote it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from torchweld._ir.formats import WeightFormat
from torchweld._ir.specs import FP8
from torchweld.ops import Quant


@dataclass(frozen=True)
class Scheme:
    """Of one linear layer. Without a `block`, its weight has one scale, or one for each output channel."""

    codes: torch.dtype
    inputs: Quant | None  # None: the layer has an input_scale
    block: tuple[int, int] | None = None


@dataclass(frozen=True)
class WeightOnly:
    """Of a linear layer whose input stays in 16 bits."""

    format: WeightFormat


AnyScheme = Scheme | WeightOnly


@dataclass(frozen=True)
class Recipe:
    """What a quantization config says."""

    # By a layer's names. Where transformers renames it, a config may use that on disk or that in the live model.
    scheme_of: Callable[[Sequence[str]], Scheme | None]
    has_kv_scales: bool
    omits_unit_kv_scales: bool = False  # if none is stored, all are 1
    kv_layers: tuple[str, ...] = ()  # the attention modules with an FP8 cache, if the config lists them
    ignored: tuple[str, ...] = ()  # for use without weights; a weight's dtype tells for sure if it is quantized


ON_LOAD: dict[str, AnyScheme] = {
    "fp8": Scheme(FP8, Quant()),
    "fp8-block": Scheme(FP8, Quant(group_size=128), (128, 128)),
    "int8": Scheme(torch.int8, Quant(torch.int8)),
    "fp8-weights": WeightOnly(WeightFormat("fp8")),
    "int8-weights": WeightOnly(WeightFormat("int8")),
    "int4": WeightOnly(WeightFormat("int4", 128)),
}
