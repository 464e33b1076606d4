"""Products of rows with the experts that they chose, from the dense references."""

import torch
from torch import Tensor

from torchweld._ir.operands import mapped
from torchweld._ir.specs import Experts, Linear, Matmul, Weight
from torchweld._reference import matmul, weights


def product(spec: Experts[Tensor], stack: Weight[Tensor]) -> Tensor:
    """For one of the weights of `spec`."""
    (count, channels, _), ids = stack.codes.shape, spec.chosen.flatten()
    rows = torch.arange(len(spec.x), device=ids.device).repeat_interleave(spec.chosen.shape[1])
    result = spec.x.new_zeros((len(ids), channels), dtype=spec.dtype)
    if ids.is_cuda and torch.cuda.is_current_stream_capturing():  # the host may read nothing, so every expert runs
        for expert in range(count):
            result = torch.where(ids[:, None] == expert, _of_expert(spec, stack, expert, rows), result)
        return result
    for expert in set(ids.tolist()).intersection(range(count)):
        (pairs,) = torch.where(ids == expert)
        result[pairs] = _of_expert(spec, stack, expert, rows[pairs])
    return result


def _of_expert(spec: Experts[Tensor], stack: Weight[Tensor], expert: int, rows: Tensor) -> Tensor:
    weight, x = mapped(stack, lambda each: each[expert]), spec.x[rows]
    if spec.scale is None:
        return weights.product(Linear(x, [weight], spec.format, spec.group_size), weight)
    block = (spec.block_rows, spec.group_size) if spec.group_size else None
    dense = Matmul(x, [], spec.scale[rows], [], [], spec.dtype, block)
    return matmul.product(dense, weight.codes.t(), weight.scales, None)
