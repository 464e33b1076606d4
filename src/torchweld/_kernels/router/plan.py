"""Binds a router op to its kernel."""

from typing import NamedTuple

import triton.language as tl

from torchweld._ir.gpus import Gpu
from torchweld._ir.operands import Operand
from torchweld._ir.specs import Groups, RouterOp
from torchweld._kernels.common.launcher import Launcher, Pointer, identity, launch_options
from torchweld._kernels.common.operands import aligned, as_rows, constants, next_power_of_2
from torchweld._kernels.router.kernel import router_kernel


class _Shape(NamedTuple):
    groups: tl.constexpr
    members: tl.constexpr  # experts of a group
    group_span: tl.constexpr  # powers of 2 that cover those
    member_span: tl.constexpr
    kept: tl.constexpr
    summed: tl.constexpr
    fill: tl.constexpr
    choices: tl.constexpr
    function: tl.constexpr
    score_dtype: tl.constexpr
    normalize: tl.constexpr
    sum_steps: tl.constexpr
    steps: tl.constexpr


def launcher(op: RouterOp[Operand], gpu: Gpu) -> Launcher:
    """It has a program for each token. The weights and the choices end its tensors."""
    groups = op.groups or Groups(1, 1, 1, 0.0)
    members = op.logits.shape[1] // groups.count
    shape = _Shape(
        **constants(groups=groups.count, members=members, kept=groups.kept, summed=groups.summed, fill=groups.fill),
        **constants(group_span=next_power_of_2(groups.count), member_span=next_power_of_2(members)),
        **constants(choices=op.choices, function=op.function, score_dtype=op.score_dtype, normalize=op.normalize),
        **constants(sum_steps=op.sum_steps, steps=op.steps),
    )
    arguments = as_rows(op.logits), aligned(op.bias), Pointer(-2), Pointer(-1), shape, *identity("router", gpu)
    return Launcher(router_kernel, arguments, launch_options(gpu, op.dependent_launch, num_warps=1), gives_indices=True)
