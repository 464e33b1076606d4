"""Converts keys and values to and from the bytes of their FP8 codes.

Triton has no e4m3fn on a GPU without FP8 units, so Inductor can build no kernel there that touches one. On such a GPU
the casts run inside ops that Inductor does not look into, and the graph holds only bytes.
"""

import torch
from torch import Tensor

from torchweld import _compat, ops
from torchweld._ir import gpus
from torchweld._ir.specs import FP8
from torchweld._reference.attention import dequantized

# The dtype in which a cache holds FP8 codes. PyTorch cannot roll or index_copy FP8 itself.
CODE_BYTES = torch.uint8


@_compat.constant_while_tracing
def has_fp8(device: torch.device) -> bool:
    """Whether code that is compiled for `device` may hold FP8 tensors."""
    gpu = gpus.installed(device)
    return gpu is None or gpu.lack(gpus.Needs.FP8) is None


def encode(x: Tensor, scale: Tensor) -> Tensor:
    """The bytes of `x`'s codes."""
    return _codes(x, scale).view(CODE_BYTES) if has_fp8(x.device) else _opaque_encode(x.detach(), scale)


def decode(codes: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """The values that the bytes `codes` stand for."""
    return dequantized(codes.view(FP8), scale, dtype) if has_fp8(codes.device) else _opaque_decode(codes, scale, dtype)


def rounded(x: Tensor, scale: Tensor) -> Tensor:
    """`x` as it comes back from an FP8 cache."""
    if has_fp8(x.device):
        return dequantized(_codes(x, scale), scale, x.dtype)
    return decode(encode(x, scale), scale, x.dtype)


def _codes(x: Tensor, scale: Tensor) -> Tensor:
    """Saturates, since some tools calibrate keys before RoPE."""
    return ops.quantize(x, ops.Quant(scale=scale))[0]


@torch.library.custom_op("_torchweld::kv_encode", mutates_args=())
def _opaque_encode(x: Tensor, scale: Tensor) -> Tensor:
    return _codes(x, scale).view(CODE_BYTES).contiguous()


@torch.library.custom_op("_torchweld::kv_decode", mutates_args=())
def _opaque_decode(codes: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    return dequantized(codes.view(FP8), scale, dtype).contiguous()


_opaque_encode.register_fake(lambda x, scale: x.new_empty(x.shape, dtype=CODE_BYTES))
_opaque_decode.register_fake(lambda codes, scale, dtype: codes.new_empty(codes.shape, dtype=dtype))
