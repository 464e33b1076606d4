"""Epilogues. Each takes the producer's result."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from torchweld._ir.specs import Pad, Quantize
from torchweld._reference.steps import follow


def _largest_magnitudes(rows: Tensor, quant: Quantize[Tensor]) -> Tensor:
    if quant.granularity == "tensor":
        return rows.abs().amax().view(1) if len(rows) else rows.new_zeros(1)
    if quant.granularity == "token":
        return rows.abs().amax(-1, keepdim=True)
    whole_groups = F.pad(rows.abs(), (0, -rows.shape[1] % quant.group_size))
    return whole_groups.unflatten(1, (-1, quant.group_size)).amax(-1)


def _quantize(value: Tensor, quant: Quantize[Tensor]) -> dict[str, Tensor]:
    outputs = {}
    rows = value.float().reshape(-1, value.shape[-1])
    operand = None if quant.operand is None else quant.operand.float().reshape(())
    if quant.granularity == "static":
        factor = None if operand is None else follow(quant.factor_steps, operand)
    else:
        amax = _largest_magnitudes(rows, quant)
        outputs["scales"] = follow(quant.scale_steps, amax, operand).to(quant.scale_dtype)
        factor = follow(quant.factor_steps, amax, operand)
        if quant.granularity == "group":
            factor = factor.repeat_interleave(quant.group_size, 1)[:, : rows.shape[1]]
    outputs["codes"] = follow(quant.code_steps, rows, factor).to(quant.code_dtype).reshape(value.shape)
    return outputs


def _pad(value: Tensor, pad: Pad) -> dict[str, Tensor]:
    return {"padded": F.pad(value.to(pad.padded_dtype), (0, pad.count))}


BY_KIND: dict[type, Callable[[Tensor, Any], dict[str, Tensor]]] = {
    Quantize: _quantize,
    Pad: _pad,
}
