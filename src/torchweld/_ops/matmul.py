"""The matmul family: one input by several weights, on our kernel wherever that is ahead."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from torchweld import _compat, _reference
from torchweld._ir.gpus import Gpu, Needs
from torchweld._ir.operands import Operand
from torchweld._ir.specs import FP8, Matmul, MatmulOp, RowOp
from torchweld._ops import cublas, outputs, products, rows
from torchweld._ops.family import ALL_AXES, LAST_AXIS, NO_AXES, Family, Plan, gpu_for, warn_of_fallback
from torchweld._reference import matmul as reference

# Measured on an H100.
MOST_TOKENS = 128  # for which our first kernel is ahead of cuBLAS in FP8, and cheaper to launch than the other
_FEWEST_IN_BLOCKS = 33  # for the persistent one, whose threads have fewer scales to apply
_LONG_DEPTH = 2048


def _activated(op: MatmulOp[Any]) -> outputs.Outputs:
    assert op.activation is not None
    return outputs.Outputs(op.epilogue, op.store_value, value=op.activation.dtype)


def _kernel_plan(op: MatmulOp[Operand], gpu: Gpu, device: torch.device, is_persistent: bool = False) -> Plan:
    """One of our two kernels alone, with no row kernel after it."""
    from torchweld._kernels.matmul.plan import MatmulKernel  # a CPU needs no Triton

    kind: Any = MatmulKernel
    if is_persistent:
        from torchweld._kernels.matmul.persistent_plan import PersistentKernel as kind
    first, dtype, widths = op.producer.codes.index, op.producer.product_dtype, [w.shape[1] for w in op.producer.weights]
    activated = op.activation and _activated(op)
    of_products = {str(index): Operand(index, dtype) for index in range(-len(widths), 0)}
    kernel = kind(op, activated.operands if activated else of_products, gpu)
    allocate, empty = activated and activated.on(device), _compat.allocator(device)

    def plan(*tensors: Tensor) -> list[Tensor]:
        tokens = (codes := tensors[first]).shape[0]
        if allocate:
            results = allocate(codes, (tokens, widths[0]), tokens)
        else:
            results = [empty((tokens, width), (width, 1), dtype) for width in widths]
        kernel([*tensors, *results], tokens)
        return results

    return plan


def _prefers_pytorch(op: MatmulOp[Operand], gpu: Gpu) -> bool:
    """Even with few tokens. On a GPU where the two were not timed, it keeps the matmuls that it has a kernel for."""
    is_plain_fp8 = op.producer.codes.dtype.is_floating_point and op.producer.block is None
    return is_plain_fp8 and (op.is_unfused or not gpu.is_measured)


def may_be_persistent(spec: Matmul[Any], gpu: Gpu | None) -> bool:
    """Shared memory has room only for 16-bit results, and with fast accumulation cuBLAS is ahead."""
    has_known_blocks = tuple(spec.block or products.PYTORCHS_BLOCK) == products.PYTORCHS_BLOCK
    fits = has_known_blocks and spec.product_dtype.itemsize == 2 and not spec.fast_accumulation
    return fits and gpu is not None and gpu.is_measured and _compat.has_known_gluon()


def _suits_persistent(op: MatmulOp[Operand], gpu: Gpu) -> bool:
    """TMA copies rows that start on 16 bytes."""
    from torchweld._kernels.matmul.tiling import MOST_PERSISTENT_WEIGHTS  # a CPU needs no Triton

    spec = op.producer
    is_aligned = spec.codes.shape[1] % 16 == 0 and not any(weight.shape[1] % 8 for weight in spec.weights)
    fits = is_aligned and len(spec.weights) <= MOST_PERSISTENT_WEIGHTS
    return fits and spec.codes.dtype == FP8 and not _prefers_pytorch(op, gpu) and may_be_persistent(spec, gpu)


def _activates_in_persistent(op: MatmulOp[Operand]) -> bool:
    """The tensor cores idle meanwhile. That pays only where it halves what is stored, after a long loop."""
    spec, act = op.producer, op.activation
    pays = len(spec.weights) == 2 and spec.codes.shape[1] >= _LONG_DEPTH
    return pays and act is not None and act.dtype.itemsize == 2 and not op.batch_invariant


def _quantizes_in_tiles(op: MatmulOp[Operand], gpu: Gpu) -> bool:
    """A tile holds only part of a token's row. It can hold a group, but few such tiles are slow over a long depth."""
    assert op.epilogue is not None
    depth, width = op.producer.weights[0].shape
    if op.epilogue.granularity == "group":
        return depth < _LONG_DEPTH // 2 or width > op.epilogue.group_size * gpu.multiprocessors
    return op.epilogue.granularity == "static"


def _chained(first: Plan, then: Plan) -> Plan:
    return lambda *tensors: then(*tensors, *first(*tensors))


class _Plan:
    def __init__(self, op: MatmulOp[Operand], gpu: Gpu, device: torch.device) -> None:
        self._op, spec, quant, act = op, op.producer, op.epilogue, op.activation
        self._groups = -(-spec.codes.shape[1] // spec.block[1]) if spec.block else 1
        # A batch-invariant op takes the way of many tokens for all: our kernel's products, and then any activation.
        self._most_tokens = 0 if op.batch_invariant or _prefers_pytorch(op, gpu) else MOST_TOKENS
        if spec.block and len(spec.weights) > 2:  # cuBLAS would take a launch for each
            self._most_tokens *= 2
        self._cublas = None if op.batch_invariant else cublas.plan(spec, gpu)
        bare = dataclasses.replace(op, activation=None, epilogue=None)
        self._fused = self._products = _kernel_plan(bare, gpu, device)
        self._persistent = _kernel_plan(bare, gpu, device, True) if _suits_persistent(op, gpu) else None
        adds_launch = act is not None and not _activates_in_persistent(op) and not op.batch_invariant
        self._fewest = (MOST_TOKENS if adds_launch else _FEWEST_IN_BLOCKS) if spec.block else MOST_TOKENS + 1
        self._activate = None
        if act is None:
            return
        width, is_gated = spec.weights[0].shape[1], len(spec.weights) == 2
        self._activate = activate = rows.plan_after(
            op, lambda x, up: act.of(x, up if is_gated else None), spec.product_dtype, width, device
        )
        unquantized, epilogue = dataclasses.replace(op, epilogue=None), rows.plan_epilogue(op, act.dtype, width, device)
        if quant is None or (_quantizes_in_tiles(op, gpu) and gpu_for(device, Needs.of(quant))):
            self._fused = _kernel_plan(op, gpu, device)
        else:
            self._fused = _chained(_kernel_plan(unquantized, gpu, device), epilogue)
        if self._persistent and _activates_in_persistent(op):
            self._persistent = _chained(_kernel_plan(unquantized, gpu, device, True), epilogue)
        elif self._persistent:
            self._persistent = _chained(self._persistent, activate)

    def __call__(self, *tensors: Tensor) -> list[Tensor]:
        spec = self._op.producer
        tokens = tensors[spec.codes.index].shape[0]
        if not tokens or (spec.scale is not None and not self._broadcasts(tensors[spec.scale.index], tokens)):
            return MATMUL.run_reference(self._op, *tensors)
        if self._persistent and tokens >= self._fewest:
            return self._persistent(*tensors)
        if tokens <= self._most_tokens:
            return self._fused(*tensors)
        results = (self._cublas and self._cublas(*tensors)) or self._products(*tensors)
        return results if self._activate is None else self._activate(*tensors, *results)

    def _broadcasts(self, scale: Tensor, tokens: int) -> bool:
        if self._op.producer.block and scale.dim() == 2:
            return scale.shape[0] in (tokens, 1) and scale.shape[1] in (self._groups, 1)
        return scale.numel() in (tokens, 1)


class MatmulFamily(Family):
    kind = MatmulOp
    op_names = ("scaled_mm", "matmul", "matmul_act_quant")
    fusion_names = ("matmul", "matmul_group", "matmul_act")
    reorders_sums = terms_cancel = True

    def name_of(self, op: MatmulOp[Any]) -> str:
        return "scaled_mm" if op.is_unfused else "matmul" if op.activation is None else "matmul_act_quant"

    def output_names(self, op: MatmulOp[Any]) -> list[str]:
        if op.activation is None:
            return [f"product{index}" for index in range(len(op.producer.weights))]
        return outputs.names(op.epilogue, op.store_value)

    def empty_outputs(self, op: MatmulOp[Tensor]) -> list[Tensor]:
        products.check(spec := op.producer)
        shapes = [(spec.codes.shape[0], weight.shape[1]) for weight in spec.weights]
        if op.activation is None:
            return [spec.codes.new_empty(shape, dtype=spec.product_dtype) for shape in shapes]
        if spec.scale is None or len(shapes) > 2 or shapes[0][1] != shapes[-1][1]:
            raise ValueError("an activation takes the scaled products of one weight, or of two of one width")
        outputs.check_epilogue(op.epilogue, spec.codes)
        return _activated(op)(spec.codes, shapes[0])

    def reference(self, op: MatmulOp[Tensor]) -> dict[str, Tensor]:
        results = [reference.product(op.producer, *layer) for layer in products.layers(op.producer)]
        if op.activation is None:
            return dict(zip(self.output_names(op), results, strict=True))
        return _reference.run(RowOp(op.activation.of(*results), op.epilogue))

    def fixed_axes(self, stage: Any, field: str) -> slice:
        return {"codes": LAST_AXIS, "scale": NO_AXES}.get(field, ALL_AXES)

    def plan_kernels(self, op: MatmulOp[Operand], device: torch.device) -> Plan | None:
        dtype = op.producer.codes.dtype
        gpu = gpu_for(device, Needs.FP8 if dtype.is_floating_point else Needs.KERNELS)
        if gpu is not None and dtype.is_floating_point and dtype != gpu.native_fp8:
            warn_of_fallback(device, "FP8 matmuls", f"it multiplies {gpu.native_fp8}, not {dtype}")
            return None
        return _Plan(op, gpu, device) if gpu and all(all(weight.shape) for weight in op.producer.weights) else None


MATMUL = MatmulFamily()
