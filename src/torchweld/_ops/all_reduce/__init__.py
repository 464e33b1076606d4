"""The all-reduce family: ops that sum their input over ranks, and then run a row op with an RMSNorm."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from torchweld._ir.operands import Operand
from torchweld._ir.specs import AllReduceOp, Epilogue, kinds_of
from torchweld._ops.all_reduce import choice, collective
from torchweld._ops.family import NO_AXES, Family, Plan
from torchweld._ops.rows import ROWS, shaped_like_x


class AllReduceFamily(Family):
    kind = AllReduceOp
    op_names = tuple(
        f"all_reduce_{add}rms_norm{end}"
        for add in ("", "add_")
        for end in ("", *(f"_{each.op_name}" for each in kinds_of(Epilogue)))
    )
    fusion_names = ("all_reduce_norm",)
    communicates = reorders_sums = terms_cancel = True

    def name_of(self, op: AllReduceOp[Any]) -> str:
        return f"all_reduce_{ROWS.name_of(op.rows)}"

    def output_names(self, op: AllReduceOp[Any]) -> list[str]:
        return ROWS.output_names(op.rows) + ["reduced"] * op.all_reduce.store_reduced

    def empty_outputs(self, op: AllReduceOp[Tensor]) -> list[Tensor]:
        x = op.rows.producer.x
        return ROWS.empty_outputs(op.rows) + ([x.new_empty(x.shape)] if op.all_reduce.store_reduced else [])

    def reference(self, op: AllReduceOp[Tensor]) -> dict[str, Tensor]:
        reduced = collective.summed(op.rows.producer.x, op.all_reduce.group)
        row_op = dataclasses.replace(op.rows, producer=dataclasses.replace(op.rows.producer, x=reduced))
        return ROWS.reference(row_op) | {"reduced": reduced}

    def fixed_axes(self, stage: Any, field: str) -> slice:
        return NO_AXES if field == "after" else ROWS.fixed_axes(stage, field)

    def plan_kernels(self, op: AllReduceOp[Operand], device: torch.device) -> Plan:
        """The path is chosen on each call, since a plan outlives the group that a name stands for."""
        op = dataclasses.replace(op, rows=dataclasses.replace(op.rows, dependent_launch=op.dependent_launch))
        through_the_group, first, others = collective.plan(op, device), op.rows.producer.x.index, shaped_like_x(op.rows)

        def plan(*tensors: Tensor) -> list[Tensor]:
            if any(tensors[index].shape != tensors[first].shape for index in others):
                return self.run_reference(op, *tensors)
            workspace = choice.workspace_for(op, tensors[first])
            return (through_the_group if workspace is None else workspace.plan(op))(*tensors)

        return plan


ALL_REDUCE = AllReduceFamily()
