"""NVIDIA ModelOpt, from config.json or from hf_quant_config.json."""

from torchweld._checkpoint.formats.fields import Fields
from torchweld._checkpoint.schemes import Recipe, Scheme
from torchweld._ir.specs import FP8
from torchweld.ops import Quant

_SCHEMES = {"FP8": Scheme(FP8, None), "FP8_PER_CHANNEL_PER_TOKEN": Scheme(FP8, Quant()), None: None}
_MIXED = "MIXED_PRECISION"


def read(fields: Fields) -> Recipe:
    # An export of KV-cache scales alone may call itself mixed, with no quantized layer.
    has_no_layers = fields.get("quant_algo") == _MIXED and fields.get("quantized_layers") == {}
    scheme = None if has_no_layers else _SCHEMES[fields.one_of("quant_algo", *_SCHEMES)]
    kv_layers = fields.sections("kv_cache_quantized_layers")
    for layer in kv_layers.values():
        layer.one_of("quant_algo", "FP8")
    has_kv_scales = bool(kv_layers) or _has_kv_scales(fields)
    # Its default for the cache is a plain cast, with no calibration and no stored scale.
    return Recipe(lambda names: scheme, has_kv_scales, omits_unit_kv_scales=True, kv_layers=tuple(kv_layers))


def _has_kv_scales(fields: Fields) -> bool:
    if not isinstance(fields.get("kv_cache_scheme"), dict):
        return "FP8" in [fields.one_of(key, "FP8", None) for key in ("kv_cache_quant_algo", "kv_cache_scheme")]
    cache = fields.section("kv_cache_scheme")
    cache.one_of("type", "float")
    cache.one_of("num_bits", 8)
    cache.one_of("dynamic", False, default=False)
    return True
