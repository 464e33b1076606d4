"""A checkpoint's scales. Each is checked as it is taken, and none may be left over."""

import torch
from torch import Tensor

from torchweld._checkpoint.shards import Shards

_OF_LINEARS = ("weight_scale", "weight_scale_inv", "input_scale", "activation_scale", "output_scale")
_OF_PACKED = ("weight_global_scale", "input_global_scale", "weight_scale_2", "weight_shape", "weight_g_idx", "qzeros")
_SCALES = (*_OF_LINEARS, *_OF_PACKED, "k_scale", "v_scale", "kv_scale")
_ZERO_POINT = "_zero_point"


def is_scale(key: str) -> bool:
    """Of those that the formats define, or what goes with one; a model's own parameters may be called scales too."""
    return key.rpartition(".")[2] in _SCALES or key.endswith(_ZERO_POINT)


class Scales:
    def __init__(self, shards: Shards) -> None:
        self._shards = shards
        self._unused = {key for key in shards.stored if is_scale(key) or key not in shards.entries}

    def find(self, *spellings: str) -> str | None:
        return next((key for key in spellings if key in self._shards.stored), None)

    def claim(self, *spellings: str) -> str:
        """The first of `spellings` that the checkpoint holds. It counts as used."""
        if (key := self.find(*spellings)) is None:
            raise ValueError(f"{spellings[0]} is missing, and the quantization config needs it")
        self._unused.discard(key)
        return key

    def take(self, *spellings: str) -> Tensor:
        """The first of `spellings` that the checkpoint holds, in fp32 on the CPU."""
        scale = self._shards.read(key := self.claim(*spellings))
        if not scale.is_floating_point():
            raise ValueError(f"{key} must be floating point, but is {scale.dtype}")
        scale = scale.float()
        # The kernels divide by normal numbers only.
        if len(bad := scale[~(scale.isfinite() & (scale >= torch.finfo(torch.float32).tiny))]):
            raise ValueError(f"{key} holds {float(bad[0])}, but a scale must be positive and finite")
        zero_point = self.find(key.removesuffix("_scale") + _ZERO_POINT)
        if zero_point and self._shards.read(zero_point).float().any():
            raise ValueError(f"{zero_point} is not zero, but only weight-only integer schemes may be asymmetric")
        self._unused -= {zero_point}
        return scale

    def take_one(self, *spellings: str) -> Tensor:
        scale = self.take(*spellings)
        if scale.numel() != 1:
            raise ValueError(f"{self.find(*spellings)} must have one element, but has shape {list(scale.shape)}")
        return scale.view(1)

    def skip(self, layer: str) -> None:
        """For a layer that transformers leaves out on purpose."""
        self._unused = {key for key in self._unused if not key.startswith(f"{layer}.")}

    def leave(self, layers: set[str]) -> None:
        """For linear layers that another rank reads."""
        self._unused = {key for key in self._unused if key.rpartition(".")[0] not in layers}

    def check_all_used(self) -> None:
        if self._unused:
            raise ValueError(f"{min(self._unused)} is unused: the quantization config and the dtypes give it no place")
