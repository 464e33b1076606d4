"""Products of rows with the experts that they chose, from the dense references, and what is made of them."""

import dataclasses

import torch
from torch import Tensor

from torchweld._ir.operands import mapped
from torchweld._ir.specs import Experts, Gating, Linear, Matmul, Weight
from torchweld._reference import matmul, producers, weights
from torchweld._reference.steps import follow


def product(spec: Experts[Tensor], stack: Weight[Tensor]) -> Tensor:
    """For one of the weights of `spec`."""
    (count, channels, _), ids = stack.codes.shape, spec.chosen.flatten()
    rows = torch.arange(len(ids), device=ids.device) // (1 if spec.per_pair else max(spec.chosen.shape[1], 1))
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
    weight, x = mapped(dataclasses.replace(stack, bias=None), lambda each: each[expert]), spec.x[rows]
    if spec.scale is None:
        result = weights.product(Linear(x, [weight], spec.format, spec.group_size), weight)
    else:
        block = (spec.block_rows, spec.group_size) if spec.group_size else None
        dense = Matmul(x, [], spec.scale[rows], [], [], spec.dtype, block)
        result = matmul.product(dense, weight.codes.t(), weight.scales, None)
    return result if stack.bias is None else result + stack.bias[expert].to(spec.dtype)


def activation(gating: Gating, products: list[Tensor]) -> Tensor:
    x = follow(gating.before, products[0].float()).to(gating.inner_dtype)
    value = producers.ACTIVATIONS[gating.function](x) if gating.slope is None else x * (x * gating.slope).sigmoid()
    value = follow(gating.after, value.float())
    value = value * follow(gating.up_steps, products[1].float()) if len(products) > 1 else value
    return value.to(gating.dtype)


def weighted_sum(products: Tensor, factors: Tensor) -> Tensor:
    return (products.unflatten(0, factors.shape) * factors[..., None]).sum(1).to(products.dtype)


def order(chosen: Tensor, experts: int) -> Tensor:
    ids = chosen.flatten()
    ids, pairs = ids.masked_fill((ids < 0) | (ids > experts), experts).int().sort(stable=True)
    every = torch.arange(experts + 2, dtype=torch.int32, device=ids.device)
    return torch.cat([torch.searchsorted(ids, every, out_int32=True), pairs.int()])
