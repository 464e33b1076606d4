"""The experts family: each row by the matrices of the experts that it chose, for one or two stacks of them."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchweld import _compat, _reference
from torchweld._ir.gpus import Gpu, Needs
from torchweld._ir.operands import Operand, mapped
from torchweld._ir.specs import ACTIVATION_DTYPES, Experts, ExpertsOp, Linear, Producer, RowOp, SortOp, Weight
from torchweld._ops import eager, linear_family, outputs, products, rows
from torchweld._ops.checks import check_dtype, check_operand, check_shape
from torchweld._ops.experts_sort import Sorter, check_choices
from torchweld._ops.family import ALL_AXES, LAST_AXIS, NO_AXES, Family, Plan, gpu_for, warn_of_fallback
from torchweld._reference import experts as reference

_PARTS = 5  # of a `Weight`


class Routing(NamedTuple):
    """Those fields of an `ExpertsOp`."""

    chosen: Tensor
    order: Tensor | None
    factors: Tensor | None = None
    per_pair: bool = False


def multiply(
    x: Tensor,
    scale: Tensor | None,
    routing: Routing,
    stacks: Sequence[Sequence[Tensor | None]],
    dtype: torch.dtype,
    format: str | None = None,
    group_size: int = 0,
    block_rows: int = 1,
) -> list[Tensor]:
    """Each stack has the parts of a `Weight`."""
    tensors = [x, scale, routing.chosen, routing.order, routing.factors, *[part for each in stacks for part in each]]
    return eager.call(EXPERTS, _experts_op, tensors, dtype, format, group_size, block_rows, routing.per_pair)


def _experts_op(x: Any, scale: Any, chosen: Any, order: Any, factors: Any, *rest: Any) -> ExpertsOp[Any]:
    *parts, dtype, format, group_size, block_rows, per_pair = rest
    weights = [Weight(*parts[first : first + _PARTS]) for first in range(0, len(parts), _PARTS)]
    spec = Experts(x, chosen, weights, dtype, format, group_size, scale, block_rows, per_pair, order)
    return ExpertsOp(spec, factors=factors)


def _check_counts(op: ExpertsOp[Tensor]) -> None:
    """All that depends on the number of tokens, which a plan does not know."""
    spec, chosen = op.producer, op.producer.chosen
    if spec.x.shape[0] != (chosen.numel() if spec.per_pair else chosen.shape[0]):
        raise ValueError(f"x has {spec.x.shape[0]} rows, but the chosen experts have shape {list(chosen.shape)}")
    if spec.scale is not None:
        check_shape("scale", spec.scale, (spec.x.shape[0], spec.scale.shape[-1]))
    if spec.order is not None:
        check_shape("the order", spec.order, (spec.weights[0].codes.shape[0] + 2 + chosen.numel(),))
    if op.factors is not None:
        check_shape("the routing weights", op.factors, chosen.shape)


def _check_stacks(spec: Experts[Tensor]) -> None:
    x, first, kinds = spec.x, spec.weights[0], {linear_family.kind_of(stack) for stack in spec.weights}
    if len(spec.weights) > 2 or len(kinds) > 1 or any(each.codes.shape != first.codes.shape for each in spec.weights):
        raise ValueError("an experts op takes one or two stacks with the same parts, shapes and dtypes")
    parts = [each for stack in spec.weights for each in vars(stack).values() if each is not None]
    if any(each.shape[0] != first.codes.shape[0] for each in parts) or not first.codes.numel():
        raise ValueError("all parts of a stack must have the same experts, and at least one")
    for bias in (stack.bias for stack in spec.weights if stack.bias is not None):
        check_operand("bias", bias, ACTIVATION_DTYPES, x)
        check_shape("bias", bias, first.codes.shape[:2])
    if (x.dtype in ACTIVATION_DTYPES) != (spec.scale is None) or (spec.format and spec.scale is not None):
        raise ValueError("experts take values by any weights, or else scaled 8-bit codes on both sides")
    one_expert = mapped([dataclasses.replace(each, bias=None) for each in spec.weights], lambda each: each[0])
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


def _check(op: ExpertsOp[Tensor]) -> None:
    spec, x = op.producer, op.producer.x
    check_dtype("dtype", spec.dtype, ACTIVATION_DTYPES)
    check_choices(spec.chosen, x)
    if x.dim() != 2:
        raise ValueError(f"experts take rows, but x has shape {list(x.shape)}")
    if spec.order is not None:
        check_operand("the order", spec.order, (torch.int32,), x)
    if op.factors is not None:
        check_operand("the routing weights", op.factors, ACTIVATION_DTYPES, x)
        if op.activation or len(spec.weights) > 1:
            raise ValueError("a weighted sum takes the products of one stack, with no activation")
    if op.epilogue and not op.activation:
        raise ValueError("an experts op quantizes only its activation")
    outputs.check_epilogue(op.epilogue, x)
    _check_counts(op)
    _check_stacks(spec)


def _activated(op: ExpertsOp[Any]) -> outputs.Outputs:
    assert op.activation is not None
    return outputs.Outputs(op.epilogue, op.store_value, value=op.activation.dtype)


class _Plan:
    def __init__(self, op: ExpertsOp[Operand], gpu: Gpu, device: torch.device) -> None:
        from torchweld._kernels.experts import plan, tiling  # a CPU needs no Triton

        self._op, self._gpu, self._device, self._empty = op, gpu, device, _compat.allocator(device)
        self._kernels, self._tiling, self._problem = plan, tiling, plan.problem_of(op)
        sort = SortOp(op.producer.chosen, self._problem.experts, op.dependent_launch, op.batch_invariant)
        self._sort = Sorter(sort, gpu, device)
        self._choose = functools.lru_cache(maxsize=1024)(self._choose)  # type: ignore[method-assign]
        self._with_tiles = functools.cache(self._with_tiles)  # type: ignore[method-assign]

    def __call__(self, *tensors: Tensor) -> list[Tensor]:
        spec, factors = self._op.producer, self._op.factors
        tokens, choices = tensors[spec.chosen.index].shape
        pairs, count = tokens * choices, tensors[spec.x.index].shape[0]
        counts = (spec.scale, count), (factors, tokens), (spec.order, self._problem.experts + 2 + pairs)
        fits = all(each is None or tensors[each.index].shape[0] == wanted for each, wanted in counts)
        if not (pairs and fits and count == (pairs if spec.per_pair else tokens)):
            return EXPERTS.run_reference(self._op, *tensors)  # which raises if they do not fit
        return self._choose(tokens)(*tensors)

    def _choose(self, tokens: int) -> Plan:
        problem, tiling = self._problem, self._tiling
        are_few = not self._op.batch_invariant and tiling.are_few(tokens, problem.choices, problem.experts)
        return self._with_tiles((tiling.for_few if are_few else tiling.for_many)(problem, tokens, self._gpu), are_few)

    def _with_tiles(self, tiles: Any, are_few: bool) -> Plan:
        """A second kernel does what needs more than a tile holds: a scale for a wider run, or a sum over experts."""
        op, quant, width = self._op, self._op.epilogue, self._problem.width
        if op.factors is not None and not (are_few and tiles.pairs >= self._problem.choices):
            first = self._launch(dataclasses.replace(op, factors=None), tiles, are_few)
            add, factors = self._kernels.SumKernel(op, self._gpu), op.factors.index

            def summed(*tensors: Tensor) -> list[Tensor]:
                result = self._empty((tensors[factors].shape[0], width), (width, 1), op.producer.dtype)
                add([*tensors, *first(*tensors), result])
                return [result]

            return summed
        is_inside = quant and quant.granularity in ("static", "group") and tiles.channels >= quant.group_size
        if quant is None or op.activation is None or (is_inside and gpu_for(self._device, Needs.of(quant))):
            return self._launch(op, tiles, are_few)
        value = self._launch(dataclasses.replace(op, epilogue=None), tiles, are_few)
        epilogue = rows.plan_epilogue(op, op.activation.dtype, width, self._device)
        return lambda *tensors: epilogue(*tensors, *value(*tensors))

    def _launch(self, op: ExpertsOp[Operand], tiles: Any, are_few: bool) -> Plan:
        spec, width, empty, sort = op.producer, self._problem.width, self._empty, self._sort
        activated = op.activation and _activated(op)
        stored = activated.operands if activated else {str(at): Operand(at) for at in range(-len(spec.weights), 0)}
        kernel = self._kernels.ExpertsKernel(op, stored, tiles, are_few, self._gpu)
        allocate = activated and activated.on(self._device)

        def launch(*tensors: Tensor) -> list[Tensor]:
            pairs = (chosen := tensors[spec.chosen.index]).numel()
            if allocate:
                results = allocate(chosen, (pairs, width), pairs)
            else:
                count = chosen.shape[0] if op.factors else pairs
                results = [empty((count, width), (width, 1), spec.dtype) for _ in spec.weights]
            order = [] if are_few else [tensors[spec.order.index].contiguous()] if spec.order else sort(chosen)
            kernel([*tensors, *order, *results], pairs)
            return results

        return launch


class ExpertsFamily(Family):
    kind = ExpertsOp
    op_names = ("experts",)
    fusion_names = ()  # it has those of the matmul family
    reorders_sums = terms_cancel = True

    def name_of(self, op: ExpertsOp[Any]) -> str:
        return "experts"

    def output_names(self, op: ExpertsOp[Any]) -> list[str]:
        if op.activation or op.factors is not None:
            return outputs.names(op.epilogue, op.store_value)
        return [f"product{index}" for index in range(len(op.producer.weights))]

    def empty_outputs(self, op: ExpertsOp[Tensor]) -> list[Tensor]:
        _check(op)
        spec, chosen = op.producer, op.producer.chosen
        shape = chosen.numel() if op.factors is None else chosen.shape[0], spec.weights[0].codes.shape[1]
        if op.activation:
            return _activated(op)(spec.x, shape)
        return [spec.x.new_empty(shape, dtype=spec.dtype) for _ in spec.weights]

    def reference(self, op: ExpertsOp[Tensor]) -> dict[str, Tensor]:
        results = [reference.product(op.producer, stack) for stack in op.producer.weights]
        if op.activation:
            value = reference.activation(op.activation, results)
            return _reference.run(RowOp(Producer(value), op.epilogue))
        if op.factors is not None:
            return {"value": reference.weighted_sum(results[0], op.factors)}
        return dict(zip(self.output_names(op), results, strict=True))

    def fixed_axes(self, stage: Any, field: str) -> slice:
        return NO_AXES if field == "order" else LAST_AXIS if isinstance(stage, Experts | ExpertsOp) else ALL_AXES

    def plan_kernels(self, op: ExpertsOp[Operand], device: torch.device) -> Plan | None:
        dtype = op.producer.x.dtype
        is_fp8 = dtype.is_floating_point and dtype.itemsize == 1
        gpu = gpu_for(device, Needs.FP8 if is_fp8 else Needs.KERNELS)
        if gpu is not None and is_fp8 and dtype != gpu.native_fp8:
            warn_of_fallback(device, "FP8 matmuls", f"it multiplies {gpu.native_fp8}, not {dtype}")
            return None
        return gpu and _Plan(op, gpu, device)


EXPERTS = ExpertsFamily()
