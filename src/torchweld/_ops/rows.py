"""The row family: an op for each combination of an add, a producer and an epilogue."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from torchweld import _compat, _reference
from torchweld._ir.gpus import Gpu, Needs
from torchweld._ir.operands import Operand, tensors_of
from torchweld._ir.specs import ACTIVATION_DTYPES, Add, Epilogue, Norm, Producer, RowOp, kinds_of
from torchweld._ops import outputs
from torchweld._ops.checks import check_dtype, check_operand, check_shape
from torchweld._ops.family import ALL_AXES, LAST_AXIS, Family, Plan, gpu_for

_PAIRS = [(producer, epilogue) for epilogue in kinds_of(Epilogue) for producer in kinds_of(Producer)]


def check(op: RowOp[Tensor]) -> None:
    """A reference would broadcast a tensor that is too small, and a kernel would read past its end."""
    x = op.producer.x
    check_dtype("x", x.dtype, ACTIVATION_DTYPES)
    if x.dim() == 0 or x.shape[-1] == 0:
        raise ValueError(f"x needs a last axis that is not empty, but has shape {list(x.shape)}")
    for name in [field.name for field in dataclasses.fields(op.producer)]:  # Dynamo cannot trace `vars`
        if isinstance(operand := getattr(op.producer, name), Tensor) and name != "x":
            check_operand(name, operand, ACTIVATION_DTYPES, x)
            if name in op.producer.modulations:
                _check_runs(name, operand, x)
                continue
            if name == "lead":
                _check_lead(operand, x)
                continue
            is_row = name in op.producer.one_row_fields
            check_shape(name, operand, (*[1] * (operand.dim() - 1), x.shape[-1]) if is_row else x.shape)
    if op.add is not None:
        check_operand("residual", op.add.residual, ACTIVATION_DTYPES, x)
        check_shape("residual", op.add.residual, x.shape)
        if op.add.gate is not None:
            check_operand("gate", op.add.gate, ACTIVATION_DTYPES, x)
            _check_runs("gate", op.add.gate, x)
    outputs.check_epilogue(op.epilogue, x)


def _check_runs(name: str, operand: Tensor, x: Tensor) -> None:
    check_shape(name, operand, (*operand.shape[:-1], x.shape[-1]))
    counts = x.numel(), operand.numel()
    if all(type(each) is int for each in counts) and counts[0] and (not counts[1] or counts[0] % counts[1]):
        raise ValueError(f"the rows of {name}, {list(operand.shape)}, must divide those of x, {list(x.shape)}")


def _check_lead(lead: Tensor, x: Tensor) -> None:
    sizes = *lead.shape, *x.shape
    if all(type(each) is int for each in sizes) and not _has_rows_of(lead, x):
        raise ValueError(f"lead, {list(lead.shape)}, must have as many rows as x, {list(x.shape)}, and some columns")


def _has_rows_of(lead: Tensor, x: Tensor) -> bool:
    return bool(lead.dim() and lead.shape[-1]) and lead.numel() * x.shape[-1] == x.numel() * lead.shape[-1]


def _shape_of_value(x: Tensor, lead: Tensor | None) -> tuple[int, ...]:
    return tuple(x.shape) if lead is None else (*x.shape[:-1], lead.shape[-1] + x.shape[-1])


def outputs_of(op: RowOp[Any], **more: torch.dtype) -> outputs.Outputs:
    dtypes = {"value": getattr(op.producer, "dtype", op.producer.x.dtype)}
    return outputs.Outputs(
        op.epilogue, op.store_value, **dtypes, **({"residual": op.add.sum_dtype} if op.add else {}), **more
    )


def shaped_like_x(op: RowOp[Operand]) -> list[int]:
    """The places of the other tensors that must have the shape of x."""
    others = [(stage, field, each) for stage, field, each in tensors_of(op) if field not in ("x", "lead")]
    varying = [each.index for stage, field, each in others if ROWS.fixed_axes(stage, field) != ALL_AXES]
    return [index for index in varying if index not in _modulations(op)]


def _modulations(op: RowOp[Operand]) -> list[int]:
    gates = [op.add.gate.index] if op.add and op.add.gate else []
    return [getattr(op.producer, name).index for name in op.producer.modulations] + gates


class RowPlan:
    def __init__(self, op: RowOp[Operand], gpu: Gpu, device: torch.device) -> None:
        from torchweld._kernels.rows.plan import RowKernel  # a CPU needs no Triton

        self._op, self._first, self._others = op, op.producer.x.index, shaped_like_x(op)
        self._modulations, self._lead = _modulations(op), getattr(op.producer, "lead", None)
        self._allocate = (stored := outputs_of(op)).on(device)
        self._kernel = RowKernel(ROWS.name_of(op), op, stored.operands, gpu)
        self._allocate_rest = outputs_of(dataclasses.replace(op, add=None)).on(device)
        self._gpu_index = device.index if device.type == "cuda" else None

    def __call__(self, *tensors: Tensor) -> list[Tensor]:
        x = tensors[self._first]
        shape, count = x.shape, x.numel()
        for index in self._others:
            if tensors[index].shape != shape:
                count = 0
        for index in self._modulations:
            if count % (tensors[index].numel() or count + 1):
                count = 0
        lead = None if self._lead is None else tensors[self._lead.index]
        if not count or (lead is not None and not _has_rows_of(lead, x)):
            return ROWS.run_reference(self._op, *tensors)
        rows = count // shape[-1]
        self._kernel(tensors, results := self._allocate(x, _shape_of_value(x, lead), rows), rows)
        return results

    def in_place(self, *tensors: Tensor) -> list[Tensor] | None:
        """For an op whose first output is its sum, which it writes over the residual. None if the kernel cannot."""
        x, residual = tensors[self._first], tensors[self._others[0]]
        shape, start, size = x.shape, residual.data_ptr(), residual.nbytes
        is_dense = residual.shape == shape and x.is_contiguous() and residual.is_contiguous() and not start % 16
        if self._modulations or not (self._kernel.sums_in_place and is_dense and size):
            return None
        if self._gpu_index is not None and self._gpu_index != _compat.current_device():
            return None
        overlaps = 0  # the residual's with itself is one
        for each in tensors:
            overlaps += -each.nbytes < each.data_ptr() - start < size
        if overlaps > 1:
            return None
        rows = x.numel() // shape[-1]
        self._kernel(tensors, results := [residual, *self._allocate_rest(x, tuple(shape), rows)], rows)
        _compat.note_write(residual)
        return results


class RowFamily(Family):
    kind = RowOp
    op_names = (
        "quantize",
        "rms_norm",
        "add_rms_norm",
        *(f"{producer.op_name}_{epilogue.op_name}" for producer, epilogue in _PAIRS),
        *(f"add_{producer.op_name}_{epilogue.op_name}" for producer, epilogue in _PAIRS if issubclass(producer, Norm)),
    )
    fusion_names = (*dict.fromkeys(f"{p.fusion_name}_{e.op_name}" for p, e in _PAIRS), "quant", "norm")

    def name_of(self, op: RowOp[Any]) -> str:
        if type(op.producer) is Producer:
            return "quantize"
        return "add_" * bool(op.add) + "_".join(stage.op_name for stage in (op.producer, op.epilogue) if stage)

    def output_names(self, op: RowOp[Any]) -> list[str]:
        return outputs.names(op.epilogue, op.store_value, op.add is not None)

    def empty_outputs(self, op: RowOp[Tensor]) -> list[Tensor]:
        check(op)
        return outputs_of(op)(op.producer.x, _shape_of_value(op.producer.x, getattr(op.producer, "lead", None)))

    def reference(self, op: RowOp[Tensor]) -> dict[str, Tensor]:
        return _reference.run(op)

    def differentiable(self, op: RowOp[Tensor]) -> dict[str, Tensor]:
        if op.epilogue is not None and op.add is None:
            return {}
        check(op)
        return _reference.run(RowOp(op.producer, None, op.add))

    def fixed_axes(self, stage: Any, field: str) -> slice:
        has_rows = isinstance(stage, Add)
        if isinstance(stage, Producer):
            has_rows = field not in stage.one_row_fields or field in stage.modulations
        return LAST_AXIS if has_rows else ALL_AXES

    def plan_kernels(self, op: RowOp[Operand], device: torch.device) -> Plan | None:
        if (gpu := gpu_for(device, Needs.of(op.epilogue))) is None:
            return None
        return RowPlan(op, gpu, device)


ROWS = RowFamily()


def plan_after(op: Any, producer: Any, dtype: torch.dtype, width: int, device: torch.device) -> Plan:
    """The plan of `op`'s epilogue, on rows that are passed after its own tensors.

    `producer` makes the row op's producer from the operands of those rows, of which there may be two.
    """
    first = 1 + max(each.index for _, _, each in tensors_of(op))
    rows = producer(*(Operand(index, dtype, (None, width)) for index in (first, first + 1)))
    row_op = RowOp(rows, op.epilogue, None, op.store_value, dependent_launch=op.dependent_launch)
    return ROWS.prepare(row_op, device)


def plan_epilogue(op: Any, dtype: torch.dtype, width: int, device: torch.device) -> Plan:
    """The plan that gives `op`'s outputs from its tensors and its value, for a kernel that cannot run the epilogue."""
    if op.epilogue is None:
        return lambda *tensors: [tensors[-1]]
    plan = plan_after(dataclasses.replace(op, store_value=False), lambda x, _: Producer(x), dtype, width, device)
    return (lambda *tensors: [tensors[-1], *plan(*tensors)]) if op.store_value else plan
