"""Row ops for tests: every producer with every epilogue."""

import dataclasses
import itertools

import torch

from torchweld._ir import conventions
from torchweld._ir.specs import FP8_FNUZ, Activation, LayerNorm, Pad, Producer, Quantize, RowOp
from torchweld._ir.steps import parse
from torchweld._ops.quant import Quant, unpack

DTYPES = [torch.float16, torch.bfloat16, torch.float32]
INT8 = torch.int8


def activations(*shape, dtype=torch.bfloat16, device="cpu"):
    """Rows of different magnitudes, so that a scale taken from the wrong row shows."""
    magnitudes = 0.5 + torch.rand(*shape[:-1], 1, device=device)
    return (torch.randn(*shape, device=device) * magnitudes).to(dtype)


def norm_weight(width, dtype=torch.bfloat16, device="cpu"):
    return (1 + 0.2 * torch.randn(width, device=device)).to(dtype)


def _another(x):
    return activations(*x.shape, dtype=x.dtype, device=x.device)


def _weight(x):
    return norm_weight(x.shape[-1], x.dtype, x.device)


def _rounding(x):
    return "" if x.dtype == torch.float32 else "; " + str(x.dtype).removeprefix("torch.")


def _rms(x, **changes):
    return dataclasses.replace(conventions.rms_norm(x, _weight(x), 1e-5), **changes)


def _layer(x):
    return LayerNorm(x + 0.5, _weight(x), _weight(x) - 1, 1e-5, dtype=x.dtype)


def _add(x, **changes):
    return dataclasses.replace(conventions.add(x, _another(x)), **changes)


def _act(x, function, gated=True, **changes):
    return Activation(x, function, _another(x) if gated else None, activated_dtype=x.dtype, dtype=x.dtype, **changes)


def _clamped_quick_gelu(x):
    rounded = _rounding(x).removeprefix("; ") or "abs"  # of a sigmoid, which it leaves as it is
    return f"min x 2.0; mul v0 1.702; sigmoid v1; {rounded} v2; mul v0 v3; add up 1.0; mul v4 v5"


PRODUCERS = {
    "none": lambda x: RowOp(Producer(x)),
    "norm": lambda x: RowOp(_rms(x)),
    "add_norm": lambda x: RowOp(_rms(x), add=_add(x)),
    "scaled_rounded_add_norm": lambda x: RowOp(_rms(x), add=_add(x, round_sum=True, branch_scale=0.22)),
    "late_cast": lambda x: RowOp(_rms(x, normed_dtype=torch.float32)),
    "one_plus_weight": lambda x: RowOp(
        _rms(x, weight=_weight(x) - 1, weight_steps=parse("add 1.0"), normed_dtype=torch.float32)
    ),
    "no_weight": lambda x: RowOp(_rms(x, weight=None)),
    "fp32_weight": lambda x: RowOp(_rms(x, weight=_weight(x).float() * 1.001, dtype=torch.float32)),
    "weight_first_over_root": lambda x: RowOp(
        _rms(x, weight_first=True, divides=True, root_steps=parse("add $; sqrt"))
    ),
    "layer_norm": lambda x: RowOp(_layer(x)),
    "add_layer_norm": lambda x: RowOp(_layer(x), add=_add(x, round_sum=True)),
    "gated_silu": lambda x: RowOp(_act(x, "silu")),
    "gated_gelu": lambda x: RowOp(_act(x, "gelu")),
    "gated_gelu_tanh": lambda x: RowOp(_act(x, "gelu_tanh")),
    "gelu": lambda x: RowOp(_act(x, "gelu", gated=False)),
    "clamped_quick_gelu": lambda x: RowOp(_act(x, _clamped_quick_gelu(x))),
    "relu2": lambda x: RowOp(_act(x, "relu2", gated=False)),
    "gated_add_layer_norm": lambda x: RowOp(_layer(x), add=_add(x, gate=_weight(x), gated_dtype=x.dtype)),
    "lead_and_gelu_tanh": lambda x: RowOp(_act(x, "gelu_tanh", gated=False, lead=_another(x)[..., :256].clone())),
}


def epilogue_of(quant, x):
    operand, settings = unpack(quant, x)
    return conventions.quantize(operand, *settings)


def _own(x, dtype=torch.float8_e4m3fn, **fields):
    scalars = {name: torch.tensor([fields[name]], device=x.device) for name in ("scale", "scale_ub") if name in fields}
    return epilogue_of(Quant(dtype, **{**fields, **scalars}), x)


def _in_own_dtype(x):
    """Like torchao's INT8: a scale rounded to the activation dtype, a guard, and a reciprocal."""
    scale = f"gt 0.0; div 127.5{_rounding(x)}; keep_if 1.0"
    return Quantize(
        INT8,
        "token",
        parse("mul $; rint; max -128.0; min 127.0"),
        None,
        parse(f"{scale}; over 1.0"),
        parse(scale),
        x.dtype,
    )


# The static scales saturate next to nothing, and the bound clips a minority of values.
EPILOGUES = {
    "none": lambda x: None,
    "static": lambda x: _own(x, scale=0.087),
    "token": lambda x: _own(x),
    "bounded": lambda x: _own(x, scale_ub=2.0),
    "tensor": lambda x: _own(x, per_tensor=True),
    "group128": lambda x: _own(x, group_size=128),
    "group64_pow2_column": lambda x: _own(x, group_size=64, power_of_two=True, column_major=True, column_alignment=4),
    "fnuz_static": lambda x: _own(x, FP8_FNUZ, scale=0.17),
    "fnuz_token": lambda x: _own(x, FP8_FNUZ),
    "fnuz_group32_column": lambda x: _own(x, FP8_FNUZ, group_size=32, column_major=True),
    "int8_static": lambda x: _own(x, INT8, scale=0.21),
    "int8_token": lambda x: _own(x, INT8),
    "int8_group32": lambda x: _own(x, INT8, group_size=32),
    "int8_in_own_dtype": _in_own_dtype,
    "pad": lambda x: Pad(-x.shape[-1] % 256 or 5000, torch.float32 if x.shape[-1] % 2 else x.dtype),
}


def _is_an_op(producer, epilogue):
    if epilogue == "none":
        return producer in ("norm", "add_norm")
    return epilogue != "pad" or producer not in ("none", "fp32_weight")


CELLS = [cell for cell in itertools.product(PRODUCERS, EPILOGUES) if _is_an_op(*cell)]


def dtype_of(cell):
    """Each producer and each epilogue meets every dtype."""
    return DTYPES[(list(PRODUCERS).index(cell[0]) + list(EPILOGUES).index(cell[1])) % 3]


def make_op(producer, epilogue, x, store_value=False):
    return dataclasses.replace(PRODUCERS[producer](x), epilogue=EPILOGUES[epilogue](x), store_value=store_value)
