"""The experts family: each row by the matrices of the experts that it chose, for one or two stacks of them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchweld import _compat
from torchweld._ir.gpus import Gpu, Needs
from torchweld._ir.operands import Operand, mapped
from torchweld._ir.specs import ACTIVATION_DTYPES, Experts, ExpertsOp, Linear, Weight
from torchweld._ops import eager, linear_family, products
from torchweld._ops.checks import check_dtype, check_operand, check_shape
from torchweld._ops.family import ALL_AXES, LAST_AXIS, Family, Plan, gpu_for, warn_of_fallback
from torchweld._reference import experts as reference

_PARTS = 4  # of a `Weight`, without its bias


def multiply(
    x: Tensor, chosen: Tensor, scale: Tensor | None, stacks: Sequence[Sequence[Tensor | None]], *constants: Any
) -> list[Tensor]:
    """Each stack has the parts of a `Weight`. `constants` are the dtype, the format, its group size and block rows."""
    return eager.call(EXPERTS, _experts_op, [x, chosen, scale, *[part for each in stacks for part in each]], *constants)


def _experts_op(x: Any, chosen: Any, scale: Any, *rest: Any) -> ExpertsOp[Any]:
    *parts, dtype, format, group_size, block_rows = rest
    weights = [Weight(*parts[first : first + _PARTS]) for first in range(0, len(parts), _PARTS)]
    return ExpertsOp(Experts(x, chosen, weights, dtype, format, group_size, scale, block_rows))


def _check(spec: Experts[Tensor]) -> None:
    x, chosen = spec.x, spec.chosen
    check_dtype("dtype", spec.dtype, ACTIVATION_DTYPES)
    check_operand("the chosen experts", chosen, (torch.int32, torch.int64), x)
    if x.dim() != 2 or chosen.dim() != 2:
        raise ValueError(f"experts take rows and their choices, but got {list(x.shape)} and {list(chosen.shape)}")
    check_shape("the chosen experts", chosen, (x.shape[0], chosen.shape[1]))
    first, kinds = spec.weights[0], {linear_family.kind_of(stack) for stack in spec.weights}
    if len(kinds) > 1 or first.bias is not None or any(each.codes.shape != first.codes.shape for each in spec.weights):
        raise ValueError("an experts op takes stacks with no bias, and the same parts, shapes and dtypes")
    parts = [each for stack in spec.weights for each in vars(stack).values() if each is not None]
    if any(each.shape[0] != first.codes.shape[0] for each in parts) or not first.codes.numel():
        raise ValueError("all parts of a stack must have the same experts, and at least one")
    if (spec.format is None) == (spec.scale is None):
        raise ValueError("experts take packed weights, or else 8-bit codes on both sides")
    one_expert = mapped(spec.weights, lambda each: each[0])
    if spec.scale is None:
        check_dtype("x", x.dtype, (spec.dtype,))
        linear_family.check(Linear(x, one_expert, spec.format, spec.group_size))
        return
    groups = -(-x.shape[1] // (spec.group_size or x.shape[1]))
    check_operand("scale", spec.scale, (torch.float32,), x)
    check_shape("scale", spec.scale, (x.shape[0], 1 if spec.scale.shape[-1] == 1 else groups))
    for weight in one_expert:
        block = (spec.block_rows, spec.group_size) if spec.group_size else None
        products.check_weight(weight.codes.t(), weight.scales, None, block)
        check_operand("weight", weight.codes, (x.dtype,), x)
        check_shape("weight", weight.codes, (weight.codes.shape[0], x.shape[1]))
        check_shape("weight_scale", weight.scales, (-(-weight.codes.shape[0] // spec.block_rows), groups))


class _Plan:
    def __init__(self, op: ExpertsOp[Operand], gpu: Gpu, device: torch.device) -> None:
        from torchweld._kernels.experts.plan import ExpertsKernel  # a CPU needs no Triton

        self._spec, self._kernel, self._empty = op.producer, ExpertsKernel(op, gpu), _compat.allocator(device)

    def __call__(self, *tensors: Tensor) -> list[Tensor]:
        spec = self._spec
        pairs, width = tensors[spec.chosen.index].numel(), spec.weights[0].codes.shape[1]
        for each in (spec.chosen, spec.scale or spec.chosen):  # a plan knows no row count
            if len(tensors[each.index]) != len(tensors[spec.x.index]):
                raise ValueError("the rows, their choices and their scales differ in number")
        results = [self._empty((pairs, width), (width, 1), spec.dtype) for _ in spec.weights]
        if pairs:
            self._kernel(tensors, results)
        return results


class ExpertsFamily(Family):
    kind = ExpertsOp
    op_names = ("experts",)
    fusion_names = ()  # it has those of the matmul family
    reorders_sums = terms_cancel = True

    def name_of(self, op: ExpertsOp[Any]) -> str:
        return "experts"

    def output_names(self, op: ExpertsOp[Any]) -> list[str]:
        return [f"product{index}" for index in range(len(op.producer.weights))]

    def empty_outputs(self, op: ExpertsOp[Tensor]) -> list[Tensor]:
        _check(spec := op.producer)
        return [spec.x.new_empty((spec.chosen.numel(), each.codes.shape[1]), dtype=spec.dtype) for each in spec.weights]

    def reference(self, op: ExpertsOp[Tensor]) -> dict[str, Tensor]:
        results = [reference.product(op.producer, stack) for stack in op.producer.weights]
        return dict(zip(self.output_names(op), results, strict=True))

    def fixed_axes(self, stage: Any, field: str) -> slice:
        return LAST_AXIS if isinstance(stage, Experts) else ALL_AXES

    def plan_kernels(self, op: ExpertsOp[Operand], device: torch.device) -> Plan | None:
        dtype = op.producer.x.dtype
        is_fp8 = dtype.is_floating_point and dtype.itemsize == 1
        gpu = gpu_for(device, Needs.FP8 if is_fp8 else Needs.KERNELS)
        if gpu is not None and is_fp8 and dtype != gpu.native_fp8:
            warn_of_fallback(device, "FP8 matmuls", f"it multiplies {gpu.native_fp8}, not {dtype}")
            return None
        return gpu and _Plan(op, gpu, device)


EXPERTS = ExpertsFamily()
