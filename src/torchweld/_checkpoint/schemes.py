"""How a checkpoint is quantized, whichever tool wrote it."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import torch

from torchweld._ir.formats import Unpacked, WeightFormat
from torchweld._ir.gpus import Gpu, Needs
from torchweld._ir.specs import FP8
from torchweld.ops import Quant

# Three of them differ only in how they store zero points.
Packing = Literal["compressed-tensors", "modelopt", "awq", "gptq", "gptq_v2", "gptqmodel"]
NVFP4, MXFP4 = WeightFormat("fp4", 16), WeightFormat("fp4", 32)
_SCALE_DTYPES = {NVFP4: FP8, MXFP4: torch.float8_e8m0fnu}


@dataclass(frozen=True)
class Scheme:
    """Of one linear layer. Without a `block`, its weight has one scale, or one for each output channel."""

    codes: torch.dtype
    inputs: Quant | None  # None: the layer has an input_scale
    block: tuple[int, int] | None = None

    def weights_only(self, skipped_inputs: str | None = None) -> "WeightOnly":
        rows, columns = self.block or (1, 0)
        format = WeightFormat("fp8" if self.codes == FP8 else "int8", columns)
        return WeightOnly(format, block_rows=rows, skipped_inputs=skipped_inputs)


@dataclass(frozen=True)
class WeightOnly:
    """Of a linear layer whose input stays in 16 bits."""

    format: WeightFormat
    packing: Packing = "compressed-tensors"
    is_symmetric: bool = True
    has_g_idx: bool = False  # it must be stored; one that is counts in any case
    block_rows: int = 1  # output channels that share a scale
    skipped_inputs: str | None = None  # the format that the checkpoint wants for the input

    def empty(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Unpacked:
        """A weight with no values yet, and its groups in order. Its scales have `dtype`, unless the format has one."""
        format, new = self.format, functools.partial(torch.empty, device=device)
        codes = new(shape, dtype=FP8 if format.codes == "fp8" else torch.uint8)
        scales = new(shape[0], format.groups(shape[1]), dtype=_SCALE_DTYPES.get(format, dtype))
        zeros = None if self.is_symmetric else new(scales.shape, dtype=torch.uint8)
        return Unpacked(format, codes, scales, zeros, new(1, dtype=torch.float32) if format == NVFP4 else None)


AnyScheme = Scheme | WeightOnly


@dataclass(frozen=True)
class Recipe:
    """What a quantization config says."""

    # By a layer's names. Where transformers renames it, a config may use that on disk or that in the live model.
    scheme_of: Callable[[Sequence[str]], AnyScheme | None]
    has_kv_scales: bool
    omits_unit_kv_scales: bool = False  # if none is stored, all are 1
    kv_layers: tuple[str, ...] = ()  # the attention modules with an FP8 cache, if the config lists them
    ignored: tuple[str, ...] = ()  # for use without weights; a weight's dtype tells for sure if it is quantized

    def scheme_on(self, gpu: Gpu | None, names: Sequence[str]) -> AnyScheme | None:
        """A GPU that runs our kernels but has no FP8 units multiplies FP8 weights with 16-bit inputs."""
        scheme = self.scheme_of(names)
        lacks_fp8 = gpu is not None and gpu.lack(Needs.FP8) and not gpu.lack(Needs.KERNELS)
        if lacks_fp8 and isinstance(scheme, Scheme) and scheme.codes == FP8:
            return scheme.weights_only("FP8")
        return scheme


ON_LOAD: dict[str, AnyScheme] = {
    "fp8": Scheme(FP8, Quant()),
    "fp8-block": Scheme(FP8, Quant(group_size=128), (128, 128)),
    "int8": Scheme(torch.int8, Quant(torch.int8)),
    "fp8-weights": WeightOnly(WeightFormat("fp8")),
    "int8-weights": WeightOnly(WeightFormat("int8")),
    "int4": WeightOnly(WeightFormat("int4", 128)),
}
