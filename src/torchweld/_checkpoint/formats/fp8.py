"""`quant_method: "fp8"`, as AutoFP8, DeepSeek, Qwen and Quark write it."""

from torchweld._checkpoint.formats.fields import Fields
from torchweld._checkpoint.schemes import Recipe, Scheme
from torchweld._ir.specs import FP8
from torchweld.ops import Quant


def read(fields: Fields) -> Recipe:
    fields.one_of("fmt", "e4m3", default="e4m3")
    block = None if fields.get("weight_block_size") is None else fields.block("weight_block_size")
    power_of_two = fields.one_of("scale_fmt", "float", "ue8m0", default="float") == "ue8m0"
    is_dynamic = fields.one_of("activation_scheme", "static", "dynamic", default="dynamic") == "dynamic"
    inputs = Quant(group_size=block[1] if block else None, power_of_two=power_of_two) if is_dynamic else None
    both = Scheme(FP8, inputs, block)
    scheme = both.weights_only() if fields.is_null("activation_scheme") else both
    return Recipe(lambda names: scheme, fields.one_of("kv_cache_scheme", "static", None) is not None)
