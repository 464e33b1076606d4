"""Row ops for tests, generated from the specs."""

import dataclasses
import itertools

import torch

from torchweld._specs import FP8, Producer, Quantize, RowOp, own_rms_norm

DTYPES = [torch.float16, torch.bfloat16, torch.float32]
PRODUCERS = [
    "none",
    "norm",
    "add_norm",
    "rounded_add_norm",
    "late_cast",
    "offset",
    "no_weight",
    "fp32_weight",
]
EPILOGUES = ["none", "static", "token", "bounded"]
CELLS = [cell for cell in itertools.product(PRODUCERS, EPILOGUES) if cell != ("none", "none")]


def activations(*shape, dtype=torch.bfloat16, device="cpu"):
    """Rows of different magnitudes, so that a scale taken from the wrong row shows."""
    magnitudes = 0.5 + 1.5 * torch.rand(*shape[:-1], 1, device=device)
    return (torch.randn(*shape, device=device) * magnitudes).to(dtype)


def norm_weight(width, dtype=torch.bfloat16, device="cpu"):
    return (1 + 0.2 * torch.randn(width, device=device)).to(dtype)


def make_producer(kind, x, eps=1e-5):
    if kind == "none":
        return Producer(x)
    weight = norm_weight(x.shape[-1], x.dtype, x.device)
    residual = activations(*x.shape, dtype=x.dtype, device=x.device) if "add" in kind else None
    changes = {
        "rounded_add_norm": {"round_sum": True},
        "late_cast": {"normed_dtype": torch.float32},
        "offset": {"normed_dtype": torch.float32, "weight_offset": 1.0, "weight": weight - 1},
        "no_weight": {"weight": None},
        "fp32_weight": {"weight": weight.float() * 1.001, "dtype": torch.float32},
    }
    return dataclasses.replace(own_rms_norm(x, weight, eps, residual), **changes.get(kind, {}))


def make_epilogue(kind, device):
    """The static scale saturates nothing, and the bound clips a minority of values."""
    if kind == "none":
        return None
    scale = torch.tensor([0.037], device=device) if kind == "static" else None
    bound = torch.tensor([2.5], device=device) if kind == "bounded" else None
    return Quantize(FP8, scale, bound)


def make_op(producer, epilogue, x, store_value=False):
    return RowOp(make_producer(producer, x), make_epilogue(epilogue, x.device), store_value or epilogue == "none")
