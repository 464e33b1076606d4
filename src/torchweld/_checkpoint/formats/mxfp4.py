"""`quant_method: "mxfp4"`, as gpt-oss has it: stacked experts in MXFP4, and nothing else quantized."""

from torchweld._checkpoint.formats.fields import Fields
from torchweld._checkpoint.schemes import MXFP4, Recipe, WeightOnly


def read(fields: Fields) -> Recipe:
    return Recipe(lambda names: WeightOnly(MXFP4) if "experts" in names[0].split(".") else None, False)
