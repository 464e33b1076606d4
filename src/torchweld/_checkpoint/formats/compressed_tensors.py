"""compressed-tensors, as llm-compressor writes it."""

import functools
import re
from collections.abc import Sequence

import torch

from torchweld._checkpoint.formats.fields import Fields
from torchweld._checkpoint.schemes import Recipe, Scheme
from torchweld._ir.specs import FP8, GROUP_SIZES
from torchweld.ops import Quant

_CODES = {"float": FP8, "int": torch.int8}
_UNPACKED_FORMATS = ("float-quantized", "int-quantized", "naive-quantized", "dense")
_PATTERN = "re:"


def read(fields: Fields) -> Recipe:
    fields.empty("transform_config", "rotations")
    if fields.get("sparsity_config"):
        fields.section("sparsity_config").one_of("format", "dense", default="dense")
    schemes: dict[str, Scheme] = {}
    for group in fields.sections("config_groups").values():
        schemes |= dict.fromkeys(_targets(group), _scheme(group))
    fields.one_of("format", *_UNPACKED_FORMATS, "mixed-precision", default="dense")
    if has_kv_scales := fields.get("kv_cache_scheme") is not None:
        cache = fields.section("kv_cache_scheme")
        _codes(cache, "float")
        _check_static(cache)
    return Recipe(functools.partial(_scheme_of, schemes), has_kv_scales)


def _targets(group: Fields) -> list[str]:
    targets = group.items("targets", str)
    try:
        for target in targets:
            if target.startswith(_PATTERN):
                re.compile(target.removeprefix(_PATTERN))
    except re.error as error:
        group.refuse("targets", f"one is no regular expression: {error}")
    return targets


def _scheme_of(schemes: dict[str, Scheme], names: Sequence[str]) -> Scheme | None:
    """A layer's own name counts before a pattern, and a pattern before the name of its class."""
    patterns = sorted(target for target in schemes if target.startswith(_PATTERN))
    matching = [pattern for pattern in patterns for name in names if re.match(pattern.removeprefix(_PATTERN), name)]
    return next((schemes[target] for target in (*names, *matching, "Linear") if target in schemes), None)


def _scheme(group: Fields) -> Scheme:
    weights = group.section("weights", "torchweld quantizes only linear layers and the KV cache")
    codes = _codes(weights, *_CODES)
    group.one_of("format", *_UNPACKED_FORMATS, default="dense")
    group.empty("output_activations", "quantized outputs")
    block = _block(weights)
    inputs = group.section("input_activations", "torchweld does not run schemes that quantize only the weights")
    _codes(inputs, weights.get("type", "int"))
    if not inputs.one_of("dynamic", False, True, default=False):
        _check_static(inputs)
        return Scheme(codes, None, block)
    strategy = _strategy(inputs, "token", "tensor", *(["group"] if block else []))
    group_size = inputs.one_of("group_size", block[1]) if block and strategy == "group" else None
    quant = Quant(codes, per_tensor=strategy == "tensor", group_size=group_size, full_range=codes == torch.int8)
    return Scheme(codes, quant, block)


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
