"""Rounds a weight to the nearest values of a weight-only format."""

import itertools
from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from torchweld._ir.formats import BITS, FP4_VALUES, Unpacked, WeightFormat
from torchweld._ir.specs import FP8

_FP8_MAX = torch.finfo(FP8).max
# What a group's largest magnitude becomes. For integers, as in compressed-tensors, it is half their range.
_LARGEST = {"int4": 7.5, "int8": 127.5, "fp4": FP4_VALUES[-1], "fp8": _FP8_MAX}
_VALUES_AT_ONCE = 1 << 22  # bounds the fp32 temporaries


@torch.no_grad()
def round_symmetric(
    pieces: Iterable[tuple[int, Tensor]], shape: torch.Size, format: WeightFormat, device: torch.device
) -> Unpacked:
    """`pieces` are runs of the weight's rows, each with the index of its first. The scales get their dtype."""
    first = next(rest := iter(pieces))
    codes = torch.empty(shape, dtype=FP8 if format.codes == "fp8" else torch.uint8, device=device)
    scales = torch.empty(shape[0], format.groups(shape[1]), dtype=first[1].dtype, device=device)
    return _fill(Unpacked(format, codes, scales), itertools.chain([first], rest))


@torch.no_grad()
def round_like(old: Unpacked, weight: Tensor) -> Unpacked:
    """With the format, dtypes, groups and device of `old`, and with zero points or a global scale if that has them."""
    if weight.shape != old.codes.shape:
        raise ValueError(f"the weight has shape {list(weight.shape)}, but the layer's is {list(old.codes.shape)}")
    zeros = None if old.zeros is None else torch.empty_like(old.zeros)
    new = Unpacked(old.format, torch.empty_like(old.codes), torch.empty_like(old.scales), zeros, g_idx=old.g_idx)
    if old.global_scale is not None:  # it brings the largest scale to the top of e4m3
        largest = torch.stack(weight.aminmax()).abs().max().float().view(1) / (_LARGEST[old.format.codes] * _FP8_MAX)
        new = new._replace(global_scale=torch.where(largest == 0, 1, largest).to(old.codes.device))
    return _fill(new, [(0, weight)])


def _fill(out: Unpacked, pieces: Iterable[tuple[int, Tensor]]) -> Unpacked:
    step = max(_VALUES_AT_ONCE // out.codes.shape[1], 1)
    for start, piece in pieces:
        for top in range(0, len(piece), step):
            rows = piece[top : top + step].to(out.codes.device).float()
            _fill_rows(out, slice(start + top, start + top + len(rows)), rows)
    return out


def _fill_rows(out: Unpacked, where: slice, rows: Tensor) -> None:
    kind, depth = out.format.codes, rows.shape[1]
    size, top = out.format.group_size or depth, (1 << BITS[kind]) - 1
    if out.g_idx is None:
        groups = torch.arange(depth, device=rows.device) // size
        low, high = F.pad(rows, (0, -depth % size)).unflatten(1, (-1, size)).aminmax(dim=2)
    else:
        groups, none = out.g_idx.long(), rows.new_zeros(len(rows), out.scales.shape[1])
        low, high = (none.scatter_reduce(1, groups.expand_as(rows), rows, how) for how in ("amin", "amax"))
    low, high = low.clamp(max=0), high.clamp(min=0)
    needed = torch.maximum(-low, high) / _LARGEST[kind] if out.zeros is None else (high - low) / top
    global_scale = 1 if out.global_scale is None else out.global_scale
    out.scales[where] = scales = _round_scales(needed / global_scale, out.scales.dtype)
    steps = scales.float() * global_scale
    values = rows / steps[:, groups]
    if kind == "fp8":
        out.codes[where] = values.clamp_(-_FP8_MAX, _FP8_MAX)
    elif kind == "fp4":
        out.codes[where] = _to_e2m1(values)
    elif out.zeros is None:
        out.codes[where] = values.round_().add_((top + 1) // 2).clamp_(0, top)
    else:
        out.zeros[where] = zeros = (-low / steps).round_().clamp_(0, top)
        out.codes[where] = values.round_().add_(zeros[:, groups]).clamp_(0, top)


def _round_scales(needed: Tensor, dtype: torch.dtype) -> Tensor:
    """Never to zero. Upwards, so that no value is clipped, except in e4m3, whose steps are too coarse for that."""
    if dtype == FP8:
        return needed.clamp(2.0**-9, _FP8_MAX).to(dtype)
    needed = needed.clamp(min=torch.finfo(torch.float32).tiny)
    if dtype == torch.float8_e8m0fnu:  # the bits of fp32's exponent, plus one unless the mantissa is zero
        return ((needed.view(torch.int32).long() + (1 << 23) - 1) >> 23).clamp(max=255).to(torch.uint8).view(dtype)
    scales = needed.to(dtype)
    bits = scales.view(torch.int32 if dtype == torch.float32 else torch.int16)
    return (bits + (scales.float() < needed)).view(dtype)


def _to_e2m1(values: Tensor) -> Tensor:
    """Its steps are 0.5 up to 2, then 1 up to 4, then 2. Ties go to the even code."""
    size = values.abs()
    codes = torch.where(size < 2, size * 2, torch.where(size < 4, size + 2, size / 2 + 4)).round_().clamp_(max=7)
    return codes + 8 * (values < 0)
