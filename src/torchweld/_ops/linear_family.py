"""The linear family: an input that is not quantized, by several weights of any one format."""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchweld import _compat, _reference
from torchweld._ir.formats import BITS, SMALLEST_GROUP, WeightFormat
from torchweld._ir.gpus import Gpu, Needs
from torchweld._ir.operands import Operand
from torchweld._ir.specs import ACTIVATION_DTYPES, FP8, Linear, LinearOp, RowOp, Weight
from torchweld._ops.checks import check_dtype, check_operand, check_shape
from torchweld._ops.family import ALL_AXES, LAST_AXIS, Family, Plan, gpu_for
from torchweld._ops.rows import ROWS
from torchweld._reference import packing, weights

_SCALE_DTYPES = (*ACTIVATION_DTYPES, FP8, torch.float8_e8m0fnu)

WORKSPACE_BYTES = 128 << 20  # for the values of a weight that cuBLAS multiplies


def most_tokens(format: str | None, dtype: torch.dtype) -> int:
    """That our kernel takes. On an H100 it is still the faster way at these counts."""
    return 0 if dtype == torch.float32 else 256 if format else 64


def check_scales(weight: Weight[Tensor], format: WeightFormat, depth: int) -> None:
    """Of a quantized weight, packed or not."""
    if format.codes not in BITS or format.group_size < 0:
        raise ValueError(f"a format has codes among {', '.join(BITS)} and no negative group size, but got {format}")
    if weight.scales is None or (weight.zeros is not None and not format.codes.startswith("int")):
        raise ValueError("a quantized weight needs scales, and only integers have zero points")
    shape = (weight.codes.shape[0], format.groups(depth))
    for name, tensor, dtypes, wanted in [
        ("scales", weight.scales, _SCALE_DTYPES, shape),
        ("zeros", weight.zeros, (torch.uint8,), shape),
        ("global_scale", weight.global_scale, (torch.float32,), (1,)),
    ]:
        if tensor is not None:
            check_operand(name, tensor, dtypes, weight.codes)
            check_shape(name, tensor, wanted)


def kind_of(weight: Weight[Any], dtype_of: Any = lambda tensor: tensor.dtype) -> tuple[torch.dtype | None, ...]:
    """Equal for weights that one launch can take."""
    return tuple(None if each is None else dtype_of(each) for each in vars(weight).values())


def check(spec: Linear[Tensor]) -> None:
    x = spec.x
    check_dtype("x", x.dtype, ACTIVATION_DTYPES)
    if x.dim() != 2 or len({kind_of(weight) for weight in spec.weights}) != 1:
        raise ValueError("a linear op takes a matrix, and one or more weights that have the same parts and dtypes")
    if spec.group_size % SMALLEST_GROUP:
        raise ValueError(f"a packed weight's groups are a multiple of {SMALLEST_GROUP}, but are {spec.group_size}")
    for weight in spec.weights:
        channels, depth = weight.codes.shape[0], x.shape[1]
        check_operand("weight", weight.codes, (torch.int32 if spec.format else x.dtype,), x)
        if spec.format:
            check_scales(weight, WeightFormat(spec.format, spec.group_size), depth)
        elif any(each is not None for each in (weight.scales, weight.zeros, weight.global_scale)):
            raise ValueError("a weight that is not quantized has no scales or zero points")
        width = packing.words_in_row(depth, BITS[spec.format]) if spec.format else depth
        check_shape("weight", weight.codes, (channels, width))
        if weight.bias is not None:
            check_operand("bias", weight.bias, (x.dtype,), x)
            check_shape("bias", weight.bias, (channels,))


def _product_dtype(spec: Linear[Any]) -> torch.dtype:
    return torch.float32 if spec.in_fp32 else spec.x.dtype


def _through_cublas(spec: Linear[Operand], weight: Weight[Operand], gpu: Gpu) -> Callable[..., Tensor]:
    """A quantized weight is unpacked first, as many channels at a time as fit in the workspace."""
    from torchweld._kernels.linear.plan import UnpackKernel  # a CPU needs no Triton

    if not spec.format:
        operands = operator.itemgetter(*(each.index for each in (spec.x, weight.codes, weight.bias) if each))
        return lambda *tensors: torch.nn.functional.linear(*operands(tensors))
    channels, depth, unpack = weight.codes.shape[0], spec.x.shape[1], UnpackKernel(spec, weight, gpu)
    step = min(max(WORKSPACE_BYTES // (depth * spec.x.dtype.itemsize) // 256 * 256, 256), channels)

    def multiply(x: Tensor, values: Tensor, bias: Tensor | None, out: Tensor) -> Tensor:
        return torch.mm(x, values.t(), out=out) if bias is None else torch.addmm(bias, x, values.t(), out=out)

    def run(*tensors: Tensor) -> Tensor:
        x, bias = tensors[spec.x.index], None if weight.bias is None else tensors[weight.bias.index]
        product, workspace = x.new_empty((x.shape[0], channels)), x.new_empty((step, depth))
        for first in range(0, channels, step):
            part = slice(first, first + (count := min(step, channels - first)))
            unpack([*tensors, workspace], first, count)
            multiply(x, workspace[:count], None if bias is None else bias[part], product[:, part])
        return product

    return run


class _Plan:
    def __init__(self, op: LinearOp[Operand], gpu: Gpu, device: torch.device) -> None:
        from torchweld._kernels.linear.plan import LinearKernel  # a CPU needs no Triton

        spec, act, widths = op.producer, op.activation, [weight.codes.shape[0] for weight in op.producer.weights]
        self._first, self._empty = spec.x.index, _compat.allocator(device)
        self._most_tokens = math.inf if op.batch_invariant or spec.in_fp32 else most_tokens(spec.format, spec.x.dtype)
        self._kernel = LinearKernel(op, gpu)
        self._outputs = [(widths[0], act.dtype)] if act else [(width, _product_dtype(spec)) for width in widths]
        self._cublas = [_through_cublas(spec, weight, gpu) for weight in spec.weights]
        self._activate = None
        if act is not None:
            products = [Operand(index, spec.x.dtype, (None, width)) for index, width in enumerate(widths)]
            self._activate = ROWS.prepare(RowOp(act.of(*products), dependent_launch=op.dependent_launch), device)

    def __call__(self, *tensors: Tensor) -> list[Tensor]:
        if (tokens := tensors[self._first].shape[0]) <= self._most_tokens:
            results = [self._empty((tokens, width), (width, 1), dtype) for width, dtype in self._outputs]
            if tokens:
                self._kernel([*tensors, *results], tokens)
            return results
        results = [multiply(*tensors) for multiply in self._cublas]
        return results if self._activate is None else self._activate(*results)


class LinearFamily(Family):
    kind = LinearOp
    op_names = ("linear", "linear_act")
    fusion_names = ()  # it has those of the matmul family
    reorders_sums = terms_cancel = True

    def name_of(self, op: LinearOp[Any]) -> str:
        return "linear" if op.activation is None else "linear_act"

    def output_names(self, op: LinearOp[Any]) -> list[str]:
        return ["value"] if op.activation else [f"product{index}" for index in range(len(op.producer.weights))]

    def empty_outputs(self, op: LinearOp[Tensor]) -> list[Tensor]:
        check(spec := op.producer)
        shapes = [(spec.x.shape[0], weight.codes.shape[0]) for weight in spec.weights]
        if op.activation is None:
            return [spec.x.new_empty(shape, dtype=_product_dtype(spec)) for shape in shapes]
        if len(shapes) > 2 or shapes[0][1] != shapes[-1][1] or spec.in_fp32:
            raise ValueError("an activation takes the products of one weight, or of two of one width, in x's dtype")
        return [spec.x.new_empty(shapes[0], dtype=op.activation.dtype)]

    def reference(self, op: LinearOp[Tensor]) -> dict[str, Tensor]:
        results = [weights.product(op.producer, weight) for weight in op.producer.weights]
        if op.activation is None:
            return dict(zip(self.output_names(op), results, strict=True))
        return _reference.run(RowOp(op.activation.of(*results)))

    def fixed_axes(self, stage: Any, field: str) -> slice:
        return LAST_AXIS if field == "x" else ALL_AXES

    def plan_kernels(self, op: LinearOp[Operand], device: torch.device) -> Plan | None:
        gpu, spec = gpu_for(device, Needs.KERNELS), op.producer
        has_values = all(all(weight.codes.shape) for weight in spec.weights)
        return _Plan(op, gpu, device) if gpu and has_values else None


LINEAR = LinearFamily()
