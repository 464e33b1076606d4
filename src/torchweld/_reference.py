"""What each spec means, in plain PyTorch: the CPU path, and the oracle that kernels are tested against."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchweld._specs import LARGEST_CODE, SCALE_FLOOR, AddRMSNorm, Producer, Quantize, RMSNorm, RowOp

Outputs = dict[str, Tensor]


def _normalize(v: Tensor, norm: RMSNorm[Tensor]) -> Tensor:
    normed = (v * torch.rsqrt(v.pow(2).mean(-1, keepdim=True) + norm.eps)).to(norm.normed_dtype)
    if norm.weight is None:
        return normed.to(norm.dtype)
    weight = norm.weight.float() + norm.weight_offset if norm.weight_offset else norm.weight.float()
    return (normed.float() * weight).to(norm.dtype)


def rms_norm(norm: RMSNorm[Tensor]) -> Outputs:
    return {"value": _normalize(norm.x.float(), norm)}


def add_rms_norm(norm: AddRMSNorm[Tensor]) -> Outputs:
    total = norm.x.float() + norm.residual.float()
    stored = total.to(norm.residual_dtype)
    return {"value": _normalize(stored.float() if norm.round_sum else total, norm), "residual": stored}


def dynamic_scale(amax: Tensor, scale_ub: Tensor | None, code_dtype: torch.dtype) -> Tensor:
    bounded = amax if scale_ub is None else torch.minimum(amax, scale_ub.reshape(()))
    return (bounded / LARGEST_CODE[code_dtype]).clamp(min=SCALE_FLOOR[code_dtype])


def quantize(value: Tensor, quant: Quantize[Tensor]) -> Outputs:
    value = value.float()
    outputs = {}
    if quant.scale is None:
        scale = dynamic_scale(value.abs().amax(-1, keepdim=True), quant.scale_ub, quant.code_dtype)
        outputs["scales"] = scale.reshape(-1, 1)
    else:
        scale = quant.scale.reshape(())
    largest = LARGEST_CODE[quant.code_dtype]
    outputs["codes"] = (value / scale).clamp(-largest, largest).to(quant.code_dtype)
    return outputs


_PRODUCERS: dict[type, Callable[[Any], Outputs]] = {
    Producer: lambda rows: {"value": rows.x},
    RMSNorm: rms_norm,
    AddRMSNorm: add_rms_norm,
}


def produce(producer: Producer[Tensor]) -> Outputs:
    return _PRODUCERS[type(producer)](producer)


def run(op: RowOp[Tensor]) -> Outputs:
    outputs = produce(op.producer)
    if op.epilogue is not None:
        outputs.update(quantize(outputs["value"], op.epilogue))
    return outputs


def decode(codes: Tensor) -> Tensor:
    """A matrix of 8-bit codes as fp32."""
    if not codes.is_cpu:
        return codes.float()
    if codes.stride(0) < codes.stride(1):
        return decode(codes.t()).t()
    # A table look-up is several times faster than the CPU's FP8 cast.
    table = torch.arange(256, dtype=torch.uint8, device="cpu").view(codes.dtype).float()
    return table.expand(len(codes), 256).gather(1, codes.view(torch.uint8).long())


def scaled_mm(
    codes: Tensor,
    weight: Tensor,
    scale: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    with torch.autocast(codes.device.type, enabled=False):
        product = decode(codes) @ decode(weight)
    product = product * scale.reshape(-1, 1) * weight_scale.reshape(1, -1)
    return (product if bias is None else product + bias).to(dtype)
