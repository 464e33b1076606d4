"""NVIDIA ModelOpt, from config.json or from hf_quant_config.json."""

from collections.abc import Sequence

from torchweld._checkpoint.formats.fields import Fields
from torchweld._checkpoint.schemes import NVFP4, AnyScheme, Recipe, Scheme, WeightOnly
from torchweld._ir.specs import FP8
from torchweld.ops import Quant

_SCHEMES: dict[str | None, AnyScheme | None] = {
    "FP8": Scheme(FP8, None),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme(FP8, Quant()),
    "NVFP4": WeightOnly(NVFP4, "modelopt", skipped_inputs="NVFP4"),
    "W4A16_NVFP4": WeightOnly(NVFP4, "modelopt"),
    None: None,
}
_MIXED = "MIXED_PRECISION"


def read(fields: Fields) -> Recipe:
    # An export of KV-cache scales alone may call itself mixed, with no quantized layer.
    is_mixed = fields.one_of("quant_algo", *_SCHEMES, _MIXED) == _MIXED
    layers = fields.sections("quantized_layers") if is_mixed else {}
    by_name = {name: _scheme(layer) for name, layer in layers.items()}
    usual = None if is_mixed else _scheme(fields)

    def scheme_of(names: Sequence[str]) -> AnyScheme | None:
        return next((by_name[name] for name in names if name in by_name), usual)

    kv_layers = fields.sections("kv_cache_quantized_layers")
    for layer in kv_layers.values():
        layer.one_of("quant_algo", "FP8")
    has_kv_scales = bool(kv_layers) or _has_kv_scales(fields)
    # Its default for the cache is a plain cast, with no calibration and no stored scale.
    return Recipe(scheme_of, has_kv_scales, omits_unit_kv_scales=True, kv_layers=tuple(kv_layers))


def _scheme(fields: Fields) -> AnyScheme | None:
    if isinstance(scheme := _SCHEMES[fields.one_of("quant_algo", *_SCHEMES)], WeightOnly):
        fields.one_of("group_size", NVFP4.group_size, default=NVFP4.group_size)
    return scheme


def _has_kv_scales(fields: Fields) -> bool:
    if not isinstance(fields.get("kv_cache_scheme"), dict):
        return "FP8" in [fields.one_of(key, "FP8", None) for key in ("kv_cache_quant_algo", "kv_cache_scheme")]
    cache = fields.section("kv_cache_scheme")
    cache.one_of("type", "float")
    cache.one_of("num_bits", 8)
    cache.one_of("dynamic", False, default=False)
    return True
