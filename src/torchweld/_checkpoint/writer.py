"""Quantized layers as compressed-tensors stores them. What it cannot express is a ValueError."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torchweld import _compat
from torchweld._checkpoint.rounding import Quantized
from torchweld._ir.formats import BITS, Unpacked
from torchweld._ir.specs import FP8, FP8_FNUZ, GROUP_SIZES
from torchweld.nn import QuantLinear

Json = dict[str, Any]

_NAN = 127  # the low bits of e4m3fn's
_BLOCK = 128


class Stored(NamedTuple):
    scheme: Json  # a config group, without its targets
    tensors: dict[str, Tensor]
    caveat: str | None = None  # why transformers will raise an error on it


def stored(layer: Quantized) -> Stored:
    result = _with_inputs(layer) if isinstance(layer, QuantLinear) else _weight_only(layer.unpacked())
    if layer.bias is not None:
        result.tensors["bias"] = layer.bias.detach()
    return result


def quantization_config(groups: Sequence[tuple[Json, Iterable[str]]], ignore: Iterable[str], has_kv: bool) -> Json:
    """`groups` are schemes with their targets."""
    formats = {scheme["format"] for scheme, _ in groups} or {"dense"}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": {
            f"group_{index}": {**scheme, "targets": sorted(targets)} for index, (scheme, targets) in enumerate(groups)
        },
        "ignore": sorted(ignore),
        "kv_cache_scheme": _arguments("float", 8, "tensor") if has_kv else None,
        # Else transformers unpacks only when the model itself is called, which T5's generate() does not begin with.
        "dequantize": True,
    }


def _arguments(kind: str, bits: int, strategy: str, **more: Any) -> Json:
    return {"type": kind, "num_bits": bits, "strategy": strategy, "symmetric": True, "dynamic": False, **more}


def _scheme(format: str, weights: Json, inputs: Json | None = None) -> Json:
    return {"format": f"{format}-quantized", "weights": weights, "input_activations": inputs}


def _with_inputs(layer: QuantLinear) -> Stored:
    codes, block, quant = _compat.own_buffer(layer, "weight"), layer.block_size, layer._input_quant
    if hasattr(layer, "_scale_ub"):
        raise ValueError("compressed-tensors has no upper bound on the scales of inputs")
    if quant.power_of_two:
        raise ValueError("compressed-tensors does not round the scales of inputs to powers of two")
    kind, scales = "int" if codes.dtype == torch.int8 else "float", {"weight_scale": layer.weight_scale}
    if block is not None and block[0] > 1:
        weights = _arguments(kind, 8, "block", block_structure=list(block))
    elif block is not None:
        weights = _arguments(kind, 8, "group", group_size=block[1])
    else:
        is_one = layer.weight_scale.numel() == 1
        weights = _arguments(kind, 8, "tensor" if is_one else "channel")
        scales["weight_scale"] = layer.weight_scale.reshape((1,) if is_one else (-1, 1))
    if layer.input_scale is not None:
        inputs, scales["input_scale"] = _arguments(kind, 8, "tensor"), layer.input_scale.reshape(1)
    elif quant.group_size:
        inputs = _arguments(kind, 8, "group", dynamic=True, group_size=quant.group_size)
    else:
        inputs = _arguments(kind, 8, "tensor" if quant.per_tensor else "token", dynamic=True)
    if kind == "int" and inputs["dynamic"] and not quant.full_range:
        inputs["observer_kwargs"] = {"full_range": False}  # the one field that may hold a writer's own notes
    if codes.dtype == FP8_FNUZ:  # the same bits mean twice as much in e4m3fn
        bits = codes.view(torch.uint8)
        if ((bits & _NAN == _NAN) | (bits == _NAN + 1)).any():
            raise ValueError("its e4m3fnuz codes hold NaN or ±240, and e4m3fn has no such code")
        codes, scales = bits.view(FP8), {name: scale / 2 for name, scale in scales.items()}
    for name, scale in scales.items():
        if not (scale.isfinite() & (scale >= torch.finfo(torch.float32).tiny)).all():
            raise ValueError(f"its {name} is not positive and finite")
    caveat = _partial_group(layer.in_features, weights.get("group_size") or inputs.get("group_size"))
    return Stored(_scheme(kind, weights, inputs), {"weight": codes, **scales}, caveat)


def _weight_only(weight: Unpacked) -> Stored:
    if not weight.scales.float().isfinite().all():
        raise ValueError("its scales are not finite")
    if weight.format.codes == "fp4":
        return _fp4(weight)
    (count, depth), size, bits = weight.codes.shape, weight.format.group_size, BITS[weight.format.codes]
    scales, zeros, g_idx = weight.scales.cpu(), None if weight.zeros is None else weight.zeros.cpu(), weight.g_idx
    if weight.global_scale is not None:
        raise ValueError("compressed-tensors has a global scale only for NVFP4")
    scales = scales.float() if scales.itemsize == 1 else scales
    if scales.shape[1] == 1 and size != depth:
        size, g_idx = 0, None
    elif g_idx is None and min(GROUP_SIZES) <= (smaller := math.gcd(size, depth)) < size:
        # Other readers take no partial group, and smaller ones hold the same values.
        columns, size = torch.arange(0, depth, smaller, device="cpu") // size, smaller
        scales, zeros = scales[:, columns], None if zeros is None else zeros[:, columns]
    kind = "float" if weight.format.codes == "fp8" else "int"
    weights = _arguments(kind, bits, "group", group_size=size) if size else _arguments(kind, bits, "channel")
    tensors, caveat = {"weight_scale": scales}, _partial_group(depth, size)
    if g_idx is not None:
        weights["actorder"], tensors["weight_g_idx"] = "group", g_idx.cpu()
        caveat = "its groups are in activation order, which compressed-tensors 0.20 and later refuse"
    elif kind == "float" and size == _BLOCK and _are_blocks(scales):  # vLLM has FP8 blocks, but no FP8 groups
        weights = _arguments(kind, bits, "block", block_structure=[_BLOCK, _BLOCK])
        tensors["weight_scale"] = scales[::_BLOCK]
    if kind == "float":
        return Stored(_scheme("float", weights), tensors | {"weight": weight.codes.cpu()}, caveat)
    if zeros is not None:
        if int(zeros.max()) >> bits:
            raise ValueError(f"it has a zero point of {int(zeros.max())}, which {bits} bits do not hold")
        weights["symmetric"], tensors["weight_zero_point"] = False, _words(zeros.t(), bits).t()
    tensors["weight_packed"] = _words(weight.codes, bits)
    tensors["weight_shape"] = torch.tensor([count, depth], device="cpu")
    return Stored(_scheme("pack", weights), tensors, caveat)


def _are_blocks(scales: Tensor) -> bool:
    return torch.equal(scales[::_BLOCK].repeat_interleave(_BLOCK, 0)[: len(scales)], scales)


def _fp4(weight: Unpacked) -> Stored:
    size, scales, global_scale = weight.format.group_size, weight.scales.cpu(), weight.global_scale
    is_plain = weight.g_idx is None and size and weight.codes.shape[1] % size == 0
    if is_plain and (size, scales.dtype) == (16, FP8):
        format, strategy = "nvfp4-pack", "tensor_group"
        factor = torch.ones(1, dtype=torch.float32, device="cpu") if global_scale is None else global_scale.cpu()
        tensors = {"weight_scale": scales, "weight_global_scale": _divisor(factor)}
    elif is_plain and (size, scales.dtype) == (32, torch.float8_e8m0fnu) and global_scale is None:
        format, strategy, tensors = "mxfp4-pack", "group", {"weight_scale": scales.view(torch.uint8)}
    else:
        raise ValueError("compressed-tensors holds FP4 only as NVFP4 or MXFP4, in whole groups that are in order")
    weights = _arguments("float", 4, strategy, group_size=size, scale_dtype=str(tensors["weight_scale"].dtype))
    return Stored(_scheme(format, weights), tensors | {"weight_packed": _words(weight.codes, 4).view(torch.uint8)})


def _divisor(factor: Tensor) -> Tensor:
    """In fp64 if need be, since not every fp32 number is the reciprocal of another."""
    return divisor if torch.equal(1 / (divisor := 1 / factor), factor) else 1 / factor.double()


def _words(codes: Tensor, bits: int) -> Tensor:
    """Packs each row's bytes into int32 on the CPU, lowest bits first."""
    codes = F.pad(codes, (0, -codes.shape[1] % (32 // bits)))
    packed = codes if bits == 8 else codes[:, ::2] | codes[:, 1::2] << 4
    return packed.cpu().reshape(-1).view(torch.int32).view(len(codes), -1)


def _partial_group(depth: int, size: int | None) -> str | None:
    return f"its {depth} inputs are no whole number of groups of {size}" if size and depth % size else None
