"""Makes quantized linear layers, from a checkpoint's codes or from its unquantized weights."""

import copy
import dataclasses
import math
from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from torchweld import _compat
from torchweld._checkpoint import nearest, packed, rounding, skipped_inputs
from torchweld._checkpoint.scales import Scales
from torchweld._checkpoint.schemes import AnyScheme, Scheme, WeightOnly
from torchweld._checkpoint.shards import Cut, Entry, Shards
from torchweld._ir.formats import Unpacked
from torchweld._ir.gpus import native_fp8
from torchweld._ir.specs import FP8, FP8_FNUZ, GROUP_SIZES
from torchweld._ops import fixed_buffers
from torchweld._ops.products import check_weight
from torchweld._ops.weight_only import WeightOnlyLinear
from torchweld.nn import QuantLinear

_NEGATIVE_ZERO = -128  # of e4m3fn, as a signed byte; e4m3fnuz has its NaN there
_NAN = 127


def is_linear(layer: torch.nn.Module) -> bool:
    """A subclass counts if it multiplies as its base does. Some scale or route instead."""
    if type(layer) is torch.nn.Linear or not isinstance(layer, torch.nn.Linear):
        return type(layer) is torch.nn.Linear
    x, weight, bias = (torch.arange(-5.0, 7.0, device="cpu").view(4, 3) * 16).split([1, 2, 1])
    probe = copy.copy(layer)
    _compat.replace_parameters(probe, weight=torch.nn.Parameter(weight), bias=torch.nn.Parameter(bias[0, :2]))
    try:
        return torch.equal(probe.forward(x), F.linear(x, weight, bias[0, :2]))
    except (RuntimeError, TypeError):
        return False


def is_transposed_linear(layer: torch.nn.Module) -> bool:
    """GPT-2's kind."""
    return type(layer) is Conv1D


def replace(model: torch.nn.Module, name: str, layer: rounding.Quantized) -> None:
    """Puts `layer` in place of the linear layer `name`, and notes if that one's weight was [in, out]."""
    if is_transposed_linear(model.get_submodule(name)):
        vars(layer)["_was_transposed"] = True
    model.set_submodule(name, layer)


def was_transposed(layer: rounding.Quantized) -> bool:
    return vars(layer).get("_was_transposed", False)


def from_codes(
    key: str, scheme: AnyScheme | None, bias: Tensor | None, shards: Shards, scales: Scales, device: torch.device
) -> rounding.Quantized:
    layer, entry = key.removesuffix(".weight"), shards.entries[key]
    if scheme is None:
        raise ValueError(f"{packed.holding(key, shards)}, but the quantization config has no scheme for it")
    if isinstance(scheme, WeightOnly):
        return weight_only(packed.read(key, scheme, shards, scales, device), bias, scheme)
    if entry.dtype != scheme.codes or entry.packed_in:
        found = f"{entry.packed_in or key} is stored as {entry.stored_as}"
        raise ValueError(f"{found}, but the quantization config says {scheme.codes}")
    spellings = f"{layer}.weight_scale", f"{layer}.weight_scale_inv"  # the second multiplies too, despite its name
    weight_scale = scales.take(*spellings)
    input_spellings = f"{layer}.input_scale", f"{layer}.activation_scale"
    input_scale = scales.take_one(*input_spellings).to(device) if scheme.inputs is None else None
    own_scheme = for_part(key, scheme, entry.cut)
    try:
        if entry.cut is not None:
            weight_scale = _scales_of_part(weight_scale, entry, entry.cut, scheme, own_scheme)
        return _layer(own_scheme, shards.read(key, device), weight_scale.to(device), input_scale, bias)
    except ValueError as error:
        raise ValueError(f"{scales.find(*spellings)} does not fit its weight: {error}") from None


def for_part(key: str, scheme: Scheme, cut: Cut | None) -> Scheme:
    """Where a cut would split blocks, they become smaller ones. So do the groups of the input."""
    if cut is None or scheme.block is None:
        return scheme
    height, width = (math.gcd(size, cut.length) if axis == cut.axis else size for axis, size in enumerate(scheme.block))
    if width not in GROUP_SIZES:
        raise ValueError(
            f"{key} has block scales, so each rank needs a multiple of {min(GROUP_SIZES)} of its columns, "
            f"but gets {cut.length}; choose another tensor_parallel_size"
        )
    has_groups = scheme.inputs is not None and scheme.inputs.group_size is not None
    inputs = dataclasses.replace(scheme.inputs, group_size=width) if scheme.inputs and has_groups else scheme.inputs
    return Scheme(scheme.codes, inputs, (height, width))


def _scales_of_part(scale: Tensor, entry: Entry, cut: Cut, whole: Scheme, part: Scheme) -> Tensor:
    weight = torch.empty(entry.whole_shape, dtype=whole.codes, device="meta")
    check_weight(weight.t(), scale.to("meta"), None, whole.block)
    if whole.block is not None and part.block is not None:
        size = part.block[cut.axis]
        smaller = scale.repeat_interleave(whole.block[cut.axis] // size, cut.axis)
        return smaller.narrow(cut.axis, cut.start // size, cut.length // size).contiguous()
    is_per_channel = cut.axis == 0 and scale.numel() > 1
    return scale.reshape(-1, 1)[cut.start : cut.start + cut.length].clone() if is_per_channel else scale


def from_values(
    pieces: Iterable[tuple[int, Tensor]],
    shape: torch.Size,
    bias: Tensor | None,
    scheme: AnyScheme,
    device: torch.device,
) -> rounding.Quantized:
    """`pieces` are runs of the weight's rows, in order, that split no block. Weight-only scales get their dtype."""
    if isinstance(scheme, WeightOnly):
        return weight_only(nearest.round_symmetric(pieces, shape, scheme.format, device), bias, scheme)
    weight = torch.empty(shape, dtype=scheme.codes, device=device)
    scales = []
    for start, piece in pieces:
        weight[start : start + len(piece)], scale = rounding.to_codes(piece.to(device), scheme.codes, scheme.block)
        scales.append(scale)
    return _layer(scheme, weight, torch.cat(scales), None, bias)


def weight_only(weight: Unpacked, bias: Tensor | None, scheme: WeightOnly) -> WeightOnlyLinear:
    layer = WeightOnlyLinear(weight, None if bias is None else bias.to(weight.codes.device)).eval()
    if scheme.skipped_inputs:
        skipped_inputs.note(layer, scheme.skipped_inputs)
    return layer


def _layer(
    scheme: Scheme, weight: Tensor, weight_scale: Tensor, input_scale: Tensor | None, bias: Tensor | None
) -> QuantLinear:
    inputs = scheme.inputs
    if weight.dtype == FP8 and native_fp8(weight.device) == FP8_FNUZ:
        # The same bits mean half as much in e4m3fnuz.
        bits = weight.view(torch.int8)
        bits.masked_fill_(bits == _NEGATIVE_ZERO, 0).masked_fill_(bits & _NAN == _NAN, _NEGATIVE_ZERO)
        weight, weight_scale = bits.view(FP8_FNUZ), weight_scale * 2
        input_scale = None if input_scale is None else input_scale * 2
        inputs = inputs and dataclasses.replace(inputs, dtype=FP8_FNUZ)
    bias = None if bias is None else bias.to(weight.device)
    return QuantLinear(weight, weight_scale, input_scale, bias, block_size=scheme.block, input_quant=inputs).eval()


def share_input_scales(model: torch.nn.Module) -> None:
    """Siblings with equal scales get one tensor, so that a graph shows q, k and v to quantize alike."""
    for parent in model.modules():
        siblings = [layer for layer in parent.children() if isinstance(layer, QuantLinear)]
        for name in ("input_scale", "_scale_ub"):
            firsts: dict[float, QuantLinear] = {}
            for layer in siblings:
                scale = getattr(layer, name, None)
                if scale is not None and (first := firsts.setdefault(float(scale), layer)) is not layer:
                    fixed_buffers.share(name, first, layer)
