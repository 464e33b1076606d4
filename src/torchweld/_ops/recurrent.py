"""The recurrent family: Gated DeltaNet over a packed batch, with each sequence's state updated in its slot."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchweld._ir.gpus import Needs
from torchweld._ir.operands import Operand, tensors_of
from torchweld._ir.recurrent import LOG_ROWS, GatedDeltaOp, Span, SpanCounts, log_row_size
from torchweld._ir.specs import ACTIVATION_DTYPES
from torchweld._ops import eager
from torchweld._ops.checks import check_dtype, check_operand, check_shape
from torchweld._ops.family import ALL_AXES, LAST_AXIS, Family, Plan, gpu_for
from torchweld._reference import recurrent as reference

HEAD_SIZES = range(8, 129, 8)  # a program holds a head's state in its registers
_FIXED_AXES = dict.fromkeys(["qkv", "gate", "b", "a", "spans"], LAST_AXIS)
_FIXED_AXES |= dict.fromkeys(["conv_states", "states", "logs"], slice(1, None))


def _check(op: GatedDeltaOp[Tensor]) -> None:
    qkv = op.qkv
    check_dtype("qkv", qkv.dtype, ACTIVATION_DTYPES)
    if (qkv.dim(), op.conv_states.dim(), op.states.dim()) != (2, 3, 4):
        raise ValueError("qkv, conv_states and states must have 2, 3 and 4 axes")
    (tokens, channels), (slots, heads, key_size, value_size), taps = qkv.shape, op.states.shape, op.conv_states.shape[1]
    key_heads, spare = divmod(channels - heads * value_size, 2 * key_size)
    if spare or key_heads < 1 or heads % key_heads:
        raise ValueError(f"{channels} channels do not hold the heads of a state of shape {list(op.states.shape)}")
    for name, dtypes, shape in (
        ("conv_states", [qkv.dtype], (slots, taps, channels)),
        ("states", [torch.float32], op.states.shape),
        ("logs", [torch.float32], (slots, heads, LOG_ROWS, log_row_size(key_size, value_size))),
        ("gate", ACTIVATION_DTYPES, (tokens, heads * value_size)),
        ("b", ACTIVATION_DTYPES, (tokens, heads)),
        ("a", ACTIVATION_DTYPES, (tokens, heads)),
        ("conv_weight", [qkv.dtype], (channels, 1, taps)),
        ("conv_bias", [qkv.dtype], (channels,)),
        ("a_log", ACTIVATION_DTYPES, (heads,)),
        ("dt_bias", ACTIVATION_DTYPES, (heads,)),
        ("norm_weight", ACTIVATION_DTYPES, (value_size,)),
        ("spans", [torch.int32], (len(op.spans), len(Span._fields))),
    ):
        if (operand := getattr(op, name)) is not None:
            check_operand(name, operand, dtypes, qkv)
            check_shape(name, operand, shape)
    if not all(each.is_contiguous() for each in (op.conv_states, op.states, op.logs, op.spans)):
        raise ValueError("conv_states, states, logs and spans must be contiguous")


class RecurrentFamily(Family):
    """Its second result is empty. PyTorch would return a single one bare, and a plan returns a list."""

    kind = GatedDeltaOp
    op_names = ("gated_delta",)
    fusion_names = ()
    written = ("conv_states", "states", "logs")
    fixed_results = 2
    reorders_sums = terms_cancel = True

    def name_of(self, op: GatedDeltaOp[Any]) -> str:
        return "gated_delta"

    def output_names(self, op: GatedDeltaOp[Any]) -> list[str]:
        return ["value"]

    def empty_outputs(self, op: GatedDeltaOp[Tensor]) -> list[Tensor]:
        if all(isinstance(size, int) for _, _, each in tensors_of(op) for size in each.shape):
            _check(op)  # or else when it is planned, with no guard
        return [op.qkv.new_empty(op.gate.shape), op.qkv.new_empty(0)]

    def reference(self, op: GatedDeltaOp[Tensor]) -> dict[str, Tensor]:
        return {"value": reference.run(op)}

    def fixed_axes(self, stage: Any, field: str) -> slice:
        return _FIXED_AXES.get(field, ALL_AXES)

    def plan_kernels(self, op: GatedDeltaOp[Operand], device: torch.device) -> Plan | None:
        gpu = gpu_for(device, Needs.KERNELS)
        if gpu is None or not all(size in HEAD_SIZES for size in op.states.shape[2:]):
            return None
        from torchweld._kernels.recurrent.plan import GatedDeltaKernels  # a CPU needs no Triton

        kernels = GatedDeltaKernels(op, gpu)

        def plan(*tensors: Tensor) -> list[Tensor]:
            qkv = tensors[op.qkv.index]
            value = qkv.new_empty(tensors[op.gate.index].shape)
            kernels(tensors, value, SpanCounts(*tensors[op.counts.index].tolist()))
            return [value, qkv.new_empty(0)]

        return plan


RECURRENT = RecurrentFamily()


def _gated_delta_op(*arguments: Any) -> GatedDeltaOp[Any]:
    return GatedDeltaOp(*arguments)


def gated_delta(tensors: Sequence[Tensor | None], eps: float) -> Tensor:
    """`tensors` are the fields of `GatedDeltaOp`."""
    return eager.call(RECURRENT, _gated_delta_op, tensors, eps)[0]
