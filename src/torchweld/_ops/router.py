"""The router family: from each token's logits to its experts and their weights."""

from typing import Any

import torch
from torch import Tensor

from torchweld import _compat
from torchweld._ir.gpus import Needs
from torchweld._ir.operands import Operand
from torchweld._ir.specs import ACTIVATION_DTYPES, RouterOp
from torchweld._ops.checks import check_dtype, check_operand, check_shape
from torchweld._ops.family import LAST_AXIS, Family, Plan, gpu_for
from torchweld._reference import router as reference

MOST_EXPERTS = 1024  # one warp holds a token's scores in its registers


def _check(op: RouterOp[Tensor]) -> None:
    logits, groups = op.logits, op.groups
    check_dtype("logits", logits.dtype, ACTIVATION_DTYPES)
    if logits.dim() != 2 or not 0 < op.choices <= logits.shape[1]:
        raise ValueError(f"a router cannot make {op.choices} choices from logits of shape {list(logits.shape)}")
    if op.function not in (None, "softmax", "sigmoid") or op.normalize not in (None, "softmax", "sum"):
        raise ValueError(f"a router cannot score with {op.function!r} and normalize with {op.normalize!r}")
    if op.bias is not None:
        check_operand("bias", op.bias, ACTIVATION_DTYPES, logits)
        check_shape("bias", op.bias, logits.shape[1:])
    if groups and not (
        0 < groups.kept <= groups.count
        and logits.shape[1] % groups.count == 0
        and 0 < groups.summed <= min(2, logits.shape[1] // groups.count)
    ):
        raise ValueError(f"{logits.shape[1]} experts do not form {groups}")


class RouterFamily(Family):
    kind = RouterOp
    op_names = fusion_names = ("router",)

    def name_of(self, op: RouterOp[Any]) -> str:
        return "router"

    def output_names(self, op: RouterOp[Any]) -> list[str]:
        return ["weights", "chosen"]

    def empty_outputs(self, op: RouterOp[Tensor]) -> list[Tensor]:
        _check(op)
        return [op.logits.new_empty((op.logits.shape[0], op.choices), dtype=each) for each in (op.dtype, torch.int64)]

    def reference(self, op: RouterOp[Tensor]) -> dict[str, Tensor]:
        return reference.route(op)

    def fixed_axes(self, stage: Any, field: str) -> slice:
        return LAST_AXIS

    def plan_kernels(self, op: RouterOp[Operand], device: torch.device) -> Plan | None:
        if (gpu := gpu_for(device, Needs.KERNELS)) is None or op.logits.shape[1] > MOST_EXPERTS:
            return None
        from torchweld._kernels.router.plan import launcher  # a CPU needs no Triton

        launch, empty = launcher(op, gpu), _compat.allocator(device)

        def plan(*tensors: Tensor) -> list[Tensor]:
            tokens = tensors[op.logits.index].shape[0]
            results = [empty((tokens, op.choices), (op.choices, 1), each) for each in (op.dtype, torch.int64)]
            if tokens:
                launch((tokens, 1), [*tensors, *results])
            return results

        return plan


ROUTER = RouterFamily()
