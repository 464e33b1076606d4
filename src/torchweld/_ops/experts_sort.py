"""The sort of a layer's pairs by expert, which its experts ops share."""

from typing import Any

import torch
from torch import Tensor

from torchweld import _compat
from torchweld._ir.gpus import Gpu, Needs
from torchweld._ir.operands import Operand
from torchweld._ir.specs import SortOp
from torchweld._ops import eager
from torchweld._ops.checks import check_operand
from torchweld._ops.family import NO_AXES, Family, Plan, gpu_for
from torchweld._reference import experts as reference


def sort(chosen: Tensor, experts: int) -> Tensor:
    return eager.call(EXPERTS_SORT, SortOp, [chosen], experts)[0]


def check_choices(chosen: Tensor, like: Tensor) -> None:
    check_operand("the chosen experts", chosen, (torch.int32, torch.int64), like)
    if chosen.dim() != 2:
        raise ValueError(f"the chosen experts must be [tokens, choices], but have shape {list(chosen.shape)}")


class Sorter:
    def __init__(self, op: SortOp[Operand], gpu: Gpu, device: torch.device) -> None:
        from torchweld._kernels.experts import plan, tiling  # a CPU needs no Triton

        self._experts, self._tiling, self._empty = op.experts, tiling, _compat.allocator(device)
        self._kernel, self._always_sorts = plan.SortKernel(op.experts, op.dependent_launch, gpu), op.batch_invariant

    def __call__(self, chosen: Tensor) -> list[Tensor]:
        tokens, choices = chosen.shape
        order = self._empty((self._experts + 2 + tokens * choices,), (1,), torch.int32)
        if self._always_sorts or not self._tiling.are_few(tokens, choices, self._experts):
            self._kernel(chosen, order)
        return [order]


class SortFamily(Family):
    kind = SortOp
    op_names = ("experts_sort",)
    fusion_names = ()

    def name_of(self, op: SortOp[Any]) -> str:
        return "experts_sort"

    def output_names(self, op: SortOp[Any]) -> list[str]:
        return ["order"]

    def empty_outputs(self, op: SortOp[Tensor]) -> list[Tensor]:
        check_choices(op.chosen, op.chosen)
        return [op.chosen.new_empty(op.experts + 2 + op.chosen.numel(), dtype=torch.int32)]

    def reference(self, op: SortOp[Tensor]) -> dict[str, Tensor]:
        return {"order": reference.order(op.chosen, op.experts)}

    def fixed_axes(self, stage: Any, field: str) -> slice:
        return NO_AXES

    def plan_kernels(self, op: SortOp[Operand], device: torch.device) -> Plan | None:
        gpu = gpu_for(device, Needs.KERNELS)
        return gpu and Sorter(op, gpu, device)


EXPERTS_SORT = SortFamily()
