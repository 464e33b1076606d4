"""Runs a large 16-bit head on torchweld's linear op. With few rows, that is 10% ahead of cuBLAS on an H100."""

import contextlib
from typing import Any

import torch
from torch import Tensor
from torch.nn import Linear, Module

from torchweld._hf.decoder import rerouted
from torchweld._ir.gpus import installed
from torchweld._ir.specs import Linear as LinearSpec
from torchweld._ir.specs import LinearOp, Weight
from torchweld._ops import eager
from torchweld._ops.linear_family import LINEAR

_FEWEST_WEIGHTS = 1 << 26  # a smaller head would not repay building the kernels


def _linear_op(x: Any, weight: Any, bias: Any) -> LinearOp[Any]:
    return LinearOp(LinearSpec(x, [Weight(weight, bias=bias)]))


def _fits(head: Module) -> bool:
    if type(head) is not Linear or "forward" in vars(head):
        return False
    weight, gpu = head.weight, installed(head.weight.device)
    is_plain = type(weight) is torch.nn.Parameter and weight.is_contiguous() and weight.itemsize == 2
    return is_plain and weight.numel() >= _FEWEST_WEIGHTS and gpu is not None and gpu.is_measured


def on_the_op(head: Any) -> contextlib.AbstractContextManager[None]:
    """Inside the block, `head` runs so if it fits. Its hooks run as ever."""

    def forward(_: int, x: Tensor) -> Tensor:
        (logits,) = eager.call(LINEAR, _linear_op, [x.flatten(0, -2), head.weight, head.bias])
        return logits.unflatten(0, x.shape[:-1])

    return rerouted([head] * _fits(head), forward)
