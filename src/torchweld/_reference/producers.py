"""Producers. Each takes the op's input in fp32."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchweld._ir.formulas import reads_up
from torchweld._ir.specs import Activation, Add, LayerNorm, Norm, Producer, RMSNorm
from torchweld._reference.formulas import evaluate
from torchweld._reference.steps import follow, rounded


def add(x: Tensor, spec: Add[Tensor]) -> tuple[Tensor, Tensor]:
    """(what the producer reads, the stored sum)."""
    branch = x if spec.branch_scale == 1 else x * spec.branch_scale
    if spec.gate is not None:
        branch = rounded(x.float() * _for_rows(spec.gate, x, True), spec.gated_dtype)
    total = branch.float() + spec.residual.float()
    stored = total.to(spec.sum_dtype)
    return stored.float() if spec.round_sum else total, stored


def _for_rows(operand: Tensor, v: Tensor, modulates: bool) -> Tensor:
    if not modulates:
        return operand.float().reshape(-1)
    run = v.numel() // max(operand.numel(), 1)
    return operand.float().reshape(-1, v.shape[-1]).repeat_interleave(run, 0).view(v.shape)


def _rms_norm(v: Tensor, norm: Norm[Tensor]) -> Tensor:
    squares = rounded(v * v, norm.square_dtype)
    statistic = squares.mean(-1, keepdim=True) if norm.averages else squares.sum(-1, keepdim=True)
    root = follow(norm.root_steps, statistic, norm.eps)
    weight = (
        None if norm.weight is None else follow(norm.weight_steps, _for_rows(norm.weight, v, norm.modulates_weight))
    )
    if weight is not None and norm.weight_first:
        v, weight = rounded(v * weight, norm.normed_dtype), None
    value = v / root if norm.divides else v * root
    if not norm.weight_first:
        value = rounded(value, norm.normed_dtype)
    if weight is not None:
        value = value * weight
    if norm.bias is not None:
        value = rounded(value, norm.weighted_dtype) + _for_rows(norm.bias, v, norm.modulates_bias)
    return value.to(norm.dtype)


def _layer_norm(v: Tensor, norm: Norm[Tensor]) -> Tensor:
    return _rms_norm(v - v.mean(-1, keepdim=True), norm)


class _Activations:
    """By formula, a function of one tensor that keeps its dtype."""

    def __getitem__(self, formula: str) -> Callable[[Tensor], Tensor]:
        return lambda x: evaluate(formula, x).to(x.dtype)


ACTIVATIONS = _Activations()


def _activation(v: Tensor, spec: Activation[Tensor]) -> Tensor:
    value = rounded(evaluate(spec.function, rounded(v, spec.inner_dtype), spec.up), spec.activated_dtype)
    if spec.up is not None and not reads_up(spec.function):
        value = value * spec.up.float()
    if spec.lead is not None:
        value = torch.cat([spec.lead.float().reshape(*v.shape[:-1], spec.lead.shape[-1]), value], -1)
    return value.to(spec.dtype)


BY_KIND: dict[type, Callable[[Tensor, Any], Tensor]] = {
    Producer: lambda v, rows: v.to(rows.x.dtype),
    RMSNorm: _rms_norm,
    LayerNorm: _layer_norm,
    Activation: _activation,
}
