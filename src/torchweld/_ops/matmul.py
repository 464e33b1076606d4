"""`matmul` and `matmul_act_quant`: one input by several weights, on our kernel wherever that is ahead."""

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from torchweld._compat import OpOverload
from torchweld._ir.specs import Activate, Matmul, MatmulOp, Producer, Quantize, RowOp, T, output_names
from torchweld._ops import products, rows, schemas
from torchweld._ops.library import define, is_measured, runs_kernels
from torchweld._ops.schemas import Absent
from torchweld._ops.shapes import empty_outputs

MOST_TOKENS = 128  # measured on an H100: up to here our kernel is ahead of cuBLAS in FP8


def _row_op(op: MatmulOp[Tensor], given: Sequence[Tensor]) -> RowOp[Tensor]:
    """What becomes of the products."""
    assert op.activation is not None
    return RowOp(op.activation.of(*given), op.epilogue, store_value=op.store_value)


def _stand_ins(op: MatmulOp[Tensor]) -> list[Tensor]:
    """Checks `op`, and gives tensors of its products' shapes that take no memory."""
    spec = op.producer
    products.check(spec)
    if op.activation is not None and not (len(spec.weights) <= 2 and spec.scale is not None):
        raise ValueError("an activation takes the scaled products of one weight or of two")
    element = spec.codes.new_empty((), dtype=spec.product_dtype)
    return [element.expand(spec.codes.shape[0], weight.shape[1]) for weight in spec.weights]


def _activated_in_the_kernel(op: MatmulOp[Tensor], like: RowOp[Tensor]) -> dict[str, Tensor]:
    """A tile holds only part of a token's row, so a scale for all of it is left to a second kernel."""
    quant = op.epilogue
    assert quant is not None
    can_encode = runs_kernels(op.producer.codes.device, quant.code_dtype.is_floating_point)
    if can_encode and quant.granularity in ("static", "group"):
        products.launch(op, [], outputs := empty_outputs(like))
        return outputs
    products.launch(MatmulOp(op.producer, op.activation), [], outputs := empty_outputs(RowOp(like.producer)))
    return outputs | rows.call(RowOp(Producer(outputs["value"]), quant))


def _decode(kinds: Sequence[type], arguments: Sequence[Any]) -> MatmulOp[Any]:
    return MatmulOp(*schemas.unflatten(kinds, arguments))


def _prefers_ours(spec: Matmul[Tensor]) -> bool:
    """On a GPU where the two were not timed, PyTorch keeps the matmuls that it has a kernel for."""
    codes = spec.codes
    pytorch_has_it = codes.is_cuda and codes.is_floating_point() and spec.block is None
    return len(codes) <= MOST_TOKENS and (not pytorch_has_it or is_measured(codes.device))


def _run(kinds: Sequence[type], *arguments: Any) -> list[Tensor]:
    op = _decode(kinds, arguments)
    spec, stand_ins = op.producer, _stand_ins(op)
    prefers_ours = _prefers_ours(spec)
    if op.activation is None:
        return products.compute(spec, prefers_ours)
    like = _row_op(op, stand_ins)
    if prefers_ours and products.runs_on_gpu(spec):
        outputs = _activated_in_the_kernel(op, like)
    else:
        outputs = rows.call(_row_op(op, products.compute(spec, prefers_ours=False)))
    return [outputs[name] for name in output_names(like)]


def _fake(kinds: Sequence[type], *arguments: Any) -> list[Tensor]:
    op = _decode(kinds, arguments)
    if op.activation is None:
        return [each.new_empty(each.shape) for each in _stand_ins(op)]
    return list(empty_outputs(_row_op(op, _stand_ins(op))).values())


def _define(name: str, kinds: Sequence[type]) -> OpOverload:
    return define(name, schemas.declare(kinds), "Tensor[]", *(functools.partial(f, kinds) for f in (_run, _fake)))


_TARGETS = {
    kinds: _define(name, kinds)
    for name, kinds in (("matmul", (Matmul, Absent, Absent)), ("matmul_act_quant", (Matmul, Activate, Quantize)))
}


def encode(op: MatmulOp[T]) -> tuple[OpOverload, list[Any]]:
    """The registered op that computes `op`, and its arguments."""
    stages = (op.producer, op.activation, op.epilogue)
    return _TARGETS[tuple(map(type, stages))], schemas.flatten(stages, op.store_value)  # type: ignore[index]
