"""compressed-tensors, as llm-compressor writes it."""

import functools
import re
from collections.abc import Sequence

import torch

from torchweld._checkpoint.formats.fields import Fields
from torchweld._checkpoint.schemes import MXFP4, NVFP4, AnyScheme, Recipe, Scheme, WeightOnly
from torchweld._ir.formats import WeightFormat
from torchweld._ir.specs import FP8, GROUP_SIZES
from torchweld.ops import Quant

_CODES = {"float": FP8, "int": torch.int8}
_UNPACKED_FORMATS = ("float-quantized", "int-quantized", "naive-quantized", "dense")
_FORMATS = (*_UNPACKED_FORMATS, "pack-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized")
_PATTERN = "re:"


def read(fields: Fields) -> Recipe:
    fields.empty("transform_config", "rotations")
    if fields.get("sparsity_config"):
        fields.section("sparsity_config").one_of("format", "dense", default="dense")
    fields.one_of("format", *_FORMATS, "mixed-precision", default="dense")
    schemes: dict[str, AnyScheme] = {}
    for group in fields.sections("config_groups").values():
        schemes |= dict.fromkeys(_targets(group), _scheme(group, group if group.get("format") else fields))
    if has_kv_scales := fields.get("kv_cache_scheme") is not None:
        cache = fields.section("kv_cache_scheme")
        _codes(cache, "float")
        _check_static(cache)
    patterns = {each: re.compile(each.removeprefix(_PATTERN)) for each in sorted(schemes) if each.startswith(_PATTERN)}
    return Recipe(functools.partial(_scheme_of, schemes, patterns), has_kv_scales)


def _targets(group: Fields) -> list[str]:
    targets = group.items("targets", str)
    for target in targets:
        if target.startswith(_PATTERN):
            group.pattern("targets", target.removeprefix(_PATTERN))
    return targets


def _scheme_of(
    schemes: dict[str, AnyScheme], patterns: dict[str, re.Pattern[str]], names: Sequence[str]
) -> AnyScheme | None:
    """A layer's own name counts before a pattern, and a pattern before the name of its class."""
    matching = [target for target, pattern in patterns.items() if any(map(pattern.match, names))]
    return next((schemes[target] for target in (*names, *matching, "Linear") if target in schemes), None)


def _scheme(group: Fields, packing: Fields) -> AnyScheme:
    """`packing` is the section whose "format" counts for this group."""
    weights = group.section("weights", "torchweld quantizes only linear layers and the KV cache")
    group.one_of("format", *_FORMATS, default="dense")
    group.empty("output_activations", "quantized outputs")
    is_unpacked = packing.get("format") in _UNPACKED_FORMATS
    bits = weights.one_of("num_bits", *([8] if is_unpacked else [4, 8]), default=8)
    kind = weights.one_of("type", *_CODES, default="int")
    if kind == "float" and bits == 4:
        return _fp4_scheme(group, weights, packing)
    fitting = [*_UNPACKED_FORMATS, *(["pack-quantized"] if kind == "int" else [])]
    packing.one_of("format", *fitting, "mixed-precision", default="dense")
    if group.get("input_activations") is None:
        return _weight_only_scheme(weights, "fp8" if kind == "float" else f"int{bits}")
    if bits == 4 or packing.get("format") == "pack-quantized":
        group.refuse("input_activations", "torchweld runs packed integer weights only with 16-bit inputs")
    codes, block, inputs = _codes(weights, *_CODES), _block(weights), group.section("input_activations")
    _codes(inputs, weights.get("type", "int"))
    if not inputs.one_of("dynamic", False, True, default=False):
        _check_static(inputs)
        return Scheme(codes, None, block)
    strategy = _strategy(inputs, "token", "tensor", *(["group"] if block else []))
    group_size = inputs.one_of("group_size", block[1]) if block and strategy == "group" else None
    full_range = codes == torch.int8 and inputs.get("observer_kwargs") != {"full_range": False}  # our writer's note
    quant = Quant(codes, per_tensor=strategy == "tensor", group_size=group_size, full_range=full_range)
    return Scheme(codes, quant, block)


def _fp4_scheme(group: Fields, weights: Fields, packing: Fields) -> WeightOnly:
    is_nvfp4 = _strategy(weights, "tensor_group", "group") == "tensor_group"
    name, format = ("NVFP4", NVFP4) if is_nvfp4 else ("MXFP4", MXFP4)
    packing.one_of("format", f"{name.lower()}-pack-quantized", "mixed-precision", None)
    weights.one_of("group_size", format.group_size)
    weights.one_of("symmetric", True, default=True)
    if has_inputs := group.get("input_activations") is not None:
        group.section("input_activations").one_of("type", "float")
        group.section("input_activations").one_of("num_bits", 4)
    return WeightOnly(format, has_g_idx=_has_g_idx(weights), skipped_inputs=name if has_inputs else None)


def _weight_only_scheme(weights: Fields, codes: str) -> WeightOnly:
    strategy = _strategy(weights, "tensor", "channel", "group", "block")
    rows, columns = weights.block("block_structure") if strategy == "block" else (1, 0)
    format = WeightFormat(codes, weights.group_size("group_size") if strategy == "group" else columns)
    may_be_asymmetric = codes != "fp8" and strategy in ("channel", "group")
    is_symmetric = weights.one_of("symmetric", True, *([False] if may_be_asymmetric else []), default=True)
    return WeightOnly(format, is_symmetric=is_symmetric, has_g_idx=_has_g_idx(weights), block_rows=rows)


def _has_g_idx(weights: Fields) -> bool:
    """With "weight" and "static", the order mattered only while the weight was rounded."""
    stored = True, "group", "dynamic"
    return weights.one_of("actorder", False, "weight", "static", *stored, default=False) in stored


def _codes(tensors: Fields, *types: str) -> torch.dtype:
    tensors.one_of("num_bits", 8, default=8)
    tensors.one_of("symmetric", True, default=True)
    return _CODES[tensors.one_of("type", *types, default="int")]


def _check_static(tensors: Fields) -> None:
    tensors.one_of("dynamic", False, default=False)
    _strategy(tensors, "tensor")


def _strategy(tensors: Fields, *allowed: str) -> str:
    """Where none is given, the group size implies it."""
    size = tensors.get("group_size")
    return tensors.one_of("strategy", *allowed, default="channel" if size == -1 else "group" if size else "tensor")


def _block(weights: Fields) -> tuple[int, int] | None:
    match _strategy(weights, "tensor", "channel", "group", "block"):
        case "block":
            return weights.block("block_structure")
        case "group":
            return 1, int(weights.one_of("group_size", *GROUP_SIZES))
    return None
