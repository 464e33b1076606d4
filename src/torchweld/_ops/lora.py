"""The LoRA family: adds low-rank updates of one input to the products of their base layers."""

import math
from typing import Any

import torch
from torch import Tensor

from torchweld import _compat
from torchweld._ir.gpus import Gpu, Needs
from torchweld._ir.operands import Operand
from torchweld._ir.specs import ACTIVATION_DTYPES, Adapter, Lora, LoraOp
from torchweld._ops import eager
from torchweld._ops.checks import check_dtype, check_operand, check_shape
from torchweld._ops.family import ALL_AXES, LAST_AXIS, Family, Plan, gpu_for
from torchweld._reference import lora as reference

_MOST_TOKENS = 16  # of our first kernel, which reads the adapter once for each
_MOST_PROGRAMS = 65535  # along the axis of its grid that counts tokens


def updated(x: Tensor, base: Tensor, down: Tensor, up: Tensor, scale: Tensor) -> Tensor:
    """`base`, which a layer made of `x`, with an adapter's update."""
    tensors = [x.reshape(-1, x.shape[-1]), base.reshape(-1, base.shape[-1]), down, up, scale]
    return eager.call(LORA, _lora_op, tensors)[0].view(base.shape)


def _lora_op(x: Any, *adapter: Any) -> LoraOp[Any]:
    return LoraOp(Lora(x, [Adapter(*adapter)]))


def _check(spec: Lora[Tensor]) -> None:
    x, first = spec.x, spec.adapters[0]
    for name, tensor in (("x", x), ("base", first.base), ("down", first.down)):
        check_dtype(name, tensor.dtype, ACTIVATION_DTYPES)
    if x.dim() != 2:
        raise ValueError(f"a LoRA op takes a matrix, but x has shape {list(x.shape)}")
    for each in spec.adapters:
        rank, channels = first.down.shape[0], each.up.shape[0]
        for name, tensor, dtype, shape in [
            ("base", each.base, first.base.dtype, (x.shape[0], channels)),
            ("down", each.down, first.down.dtype, (rank, x.shape[1])),
            ("up", each.up, first.down.dtype, (channels, rank)),
            ("scale", each.scale, torch.float32, ()),
        ]:
            check_operand(name, tensor, (dtype,), x)
            check_shape(name, tensor, shape)


class _Plan:
    def __init__(self, op: LoraOp[Operand], gpu: Gpu, device: torch.device) -> None:
        from torchweld._kernels.lora.plan import LoraKernels  # a CPU needs no Triton

        self._spec, self._kernels, self._empty = op.producer, LoraKernels(op, gpu), _compat.allocator(device)
        self._most_tokens = math.inf if op.batch_invariant else _MOST_TOKENS
        self._most_launched = min(_MOST_PROGRAMS, 2**31 // op.producer.x.shape[1])  # its offsets are int32

    def __call__(self, *tensors: Tensor) -> list[Tensor]:
        x, adapters = tensors[self._spec.x.index], self._spec.adapters
        tokens, rank, dtype = len(x), adapters[0].down.shape[0], adapters[0].down.dtype
        if any(len(tensors[each.base.index]) != tokens for each in adapters):  # a plan knows no row count
            raise ValueError("x and a base layer's product differ in their number of rows")
        if self._most_launched < tokens <= self._most_tokens:
            raise ValueError(f"batch_invariant=True with LoRA needs max_num_batched_tokens <= {self._most_launched}")
        sums = [self._empty((tokens, each.up.shape[0]), (each.up.shape[0], 1), each.base.dtype) for each in adapters]
        if tokens:
            shrunk = self._empty((len(adapters), tokens, rank), (tokens * rank, rank, 1), dtype)
            if tokens <= self._most_tokens:
                self._kernels.shrink([*tensors, shrunk], tokens)
            else:
                x = x.to(dtype)
                for each, out in zip(adapters, shrunk, strict=True):
                    torch.mm(x, tensors[each.down.index].t(), out=out)
            self._kernels.expand([*tensors, *sums, shrunk], tokens)
        return sums


class LoraFamily(Family):
    kind = LoraOp
    op_names = ("lora",)
    fusion_names = ()  # it has those of the matmul family
    reorders_sums = terms_cancel = True

    def name_of(self, op: LoraOp[Any]) -> str:
        return "lora"

    def output_names(self, op: LoraOp[Any]) -> list[str]:
        return [f"product{index}" for index in range(len(op.producer.adapters))]

    def empty_outputs(self, op: LoraOp[Tensor]) -> list[Tensor]:
        _check(op.producer)
        return [each.base.new_empty(each.base.shape) for each in op.producer.adapters]

    def reference(self, op: LoraOp[Tensor]) -> dict[str, Tensor]:
        results = [reference.updated(op.producer.x, each) for each in op.producer.adapters]
        return dict(zip(self.output_names(op), results, strict=True))

    differentiable = reference

    def fixed_axes(self, stage: Any, field: str) -> slice:
        return LAST_AXIS if field in ("x", "base") else ALL_AXES

    def plan_kernels(self, op: LoraOp[Operand], device: torch.device) -> Plan | None:
        gpu = gpu_for(device, Needs.KERNELS)
        has_values = all(all(each.down.shape + each.up.shape) for each in op.producer.adapters)
        return _Plan(op, gpu, device) if gpu and has_values else None


LORA = LoraFamily()
