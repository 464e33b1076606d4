"""AMD Quark's own layout."""

import fnmatch
from collections.abc import Sequence

import torch

from torchweld._checkpoint.formats.fields import Fields
from torchweld._checkpoint.schemes import AnyScheme, Recipe, Scheme
from torchweld._ir.specs import FP8
from torchweld.ops import Quant

_CODES = {"fp8_e4m3": FP8, "int8": torch.int8}
_ROTATIONS = ("rotation", "quarot")


def read(fields: Fields) -> Recipe:
    if any(algorithm.get("name") in _ROTATIONS for algorithm in fields.items("algo_config", dict)):
        fields.refuse("algo_config", "torchweld does not run rotations")
    fields.empty("softmax_quant_spec", "a quantized softmax")
    if fields.get("export") is not None:
        fields.section("export").one_of("weight_format", "real_quantized", default="real_quantized")
    named = fields.sections("layer_quant_config")
    by_name = {pattern: _scheme(layer) for pattern, layer in named.items()}
    by_type = fields.sections("layer_type_quant_config")
    every_linear = by_type.get("Linear") or fields.section("global_quant_config")
    every_linear.empty("output_tensors", "quantized outputs")
    usual = _scheme(every_linear)

    def scheme_of(names: Sequence[str]) -> AnyScheme | None:
        matching = (pattern for pattern in by_name for name in names if fnmatch.fnmatchcase(name, pattern))
        return next((by_name[key] for key in (*names, *matching) if key in by_name), usual)

    # The KV cache is described as the outputs of the k and v projections. Any other output's scale goes unused.
    layers = (*named.values(), *fields.sections("kv_cache_quant_config").values())
    outputs = [layer.section("output_tensors") for layer in layers if layer.get("output_tensors")]
    for output in outputs:
        _codes(output, "fp8_e4m3")
        output.one_of("is_dynamic", False, default=False)
        output.one_of("qscheme", "per_tensor")
    return Recipe(scheme_of, bool(outputs))


def _scheme(layer: Fields) -> AnyScheme | None:
    layer.empty("bias", "quantized biases")
    if layer.get("weight") is None and layer.get("input_tensors") is None:
        return None
    weight = layer.section("weight", "torchweld does not run schemes that quantize only the inputs")
    codes = _codes(weight, *_CODES)
    if weight.one_of("qscheme", "per_tensor", "per_channel") == "per_channel":
        weight.one_of("ch_axis", 0)
    if layer.get("input_tensors") is None:
        return Scheme(codes, None).weights_only()
    inputs = layer.section("input_tensors")
    _codes(inputs, weight.get("dtype"))
    if not inputs.one_of("is_dynamic", False, True, default=False):
        inputs.one_of("qscheme", "per_tensor")
        return Scheme(codes, None)
    if not (per_tensor := inputs.one_of("qscheme", "per_tensor", "per_channel") == "per_tensor"):
        inputs.one_of("ch_axis", 1)  # of [batch, tokens, features]
    return Scheme(codes, Quant(codes, per_tensor=per_tensor, full_range=codes == torch.int8))


def _codes(tensors: Fields, *dtypes: str) -> torch.dtype:
    codes = _CODES[tensors.one_of("dtype", *dtypes)]
    if codes == torch.int8:  # Quark's FP8 has no zero point, whatever this field says
        tensors.one_of("symmetric", True, default=True)
    return codes
