"""`quant_method: "awq"`, as AutoAWQ, GPTQModel and auto-round write it."""

from torchweld._checkpoint.formats.fields import Fields
from torchweld._checkpoint.schemes import Recipe, WeightOnly
from torchweld._ir.formats import WeightFormat


def read(fields: Fields) -> Recipe:
    for key in ("version", "format", "checkpoint_format"):  # each writer has its own name for the layout
        fields.one_of(key, "gemm", "GEMM", default="gemm")
    if fields.get("backend") == "llm-awq":
        fields.refuse("backend", "torchweld reads only AutoAWQ's layout")
    fields.one_of("bits", 4, default=4)
    has_zeros = fields.one_of("zero_point", True, False, default=True)
    scheme = WeightOnly(WeightFormat("int4", fields.group_size("group_size")), "awq", is_symmetric=not has_zeros)
    return Recipe(lambda names: scheme, has_kv_scales=False)
