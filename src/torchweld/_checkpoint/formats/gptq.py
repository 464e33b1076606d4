"""`quant_method: "gptq"`, as AutoGPTQ, GPTQModel and auto-round write it."""

from collections.abc import Sequence

from torchweld._checkpoint.formats.fields import Fields
from torchweld._checkpoint.schemes import Packing, Recipe, WeightOnly
from torchweld._ir.formats import WeightFormat


def read(fields: Fields) -> Recipe:
    fields.empty("is_marlin_format", "weights in Marlin's layout")
    fields.empty("rotation", "rotations")
    fields.empty("adapter", "adapters that come with a quantization")
    usual = _scheme(fields, fields, packing := _packing(fields))
    # GPTQModel's exceptions: "-:" leaves the layers that match unquantized, and "+:" or no sign changes their scheme.
    rules = [
        (
            fields.pattern("dynamic", rule.removeprefix("+:").removeprefix("-:")),
            None if rule.startswith("-:") else _scheme(changes, fields, packing),
        )
        for rule, changes in fields.sections("dynamic").items()
    ]

    def scheme_of(names: Sequence[str]) -> WeightOnly | None:
        return next((scheme for pattern, scheme in rules if pattern.match(names[0])), usual)

    return Recipe(scheme_of, has_kv_scales=False)


def _packing(fields: Fields) -> Packing:
    stated = fields.one_of("checkpoint_format", "gptq", "gptq_v2", None)
    if fields.one_of("format", *([stated] if stated else ["gptq", "gptq_v2"]), default=stated or "gptq") == "gptq_v2":
        return "gptq_v2"
    writer = fields.section("meta").get("quantizer") if fields.get("meta") else None
    return "gptqmodel" if "gptqmodel" in str(writer) else "gptq"


def _scheme(own: Fields, usual: Fields, packing: Packing) -> WeightOnly:
    def holder(key: str) -> Fields:
        return usual if own.get(key) is None else own

    format = WeightFormat(
        f"int{holder('bits').one_of('bits', 4, 8):.0f}", holder("group_size").group_size("group_size")
    )
    is_symmetric, desc_act = (holder(key).one_of(key, False, True, default=False) for key in ("sym", "desc_act"))
    return WeightOnly(format, packing, is_symmetric, has_g_idx=desc_act and format.group_size > 0)
