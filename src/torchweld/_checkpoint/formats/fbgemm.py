"""`quant_method: "fbgemm_fp8"`, as transformers writes it."""

import torch

from torchweld._checkpoint.formats.fields import Fields
from torchweld._checkpoint.schemes import Recipe, Scheme
from torchweld._ir.specs import FP8
from torchweld.ops import Quant

_DEFAULT_BOUND = 1200.0  # transformers' own


def read(fields: Fields) -> Recipe:
    bound = fields.get("activation_scale_ub", _DEFAULT_BOUND)
    if type(bound) not in (int, float) or not 0 < bound <= torch.finfo(torch.float32).max:
        fields.refuse("activation_scale_ub", "it must be a positive, finite number")
    scheme = Scheme(FP8, Quant(scale_ub=torch.tensor([float(bound)], dtype=torch.float32, device="cpu")))
    return Recipe(lambda names: scheme, has_kv_scales=False)
