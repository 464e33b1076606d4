"""`rope_cache` and its kin, with a norm for each head before the rotation and a quantization after it."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from torchweld._compat import OpOverload
from torchweld._ir.specs import ACTIVATION_DTYPES, CacheWrite, Producer, Quantize, RMSNorm, RopeOp, Rotation, RowOp, T
from torchweld._kernels.common.target import target_of
from torchweld._ops import schemas
from torchweld._ops.library import check_dtype, check_operand, check_shape, define, only_references, runs_kernels
from torchweld._ops.schemas import Absent
from torchweld._ops.shapes import output_layouts
from torchweld._reference import rope as reference

OUTPUTS = ("queries", "keys", "values")  # [batch, tokens, heads, head size]; empty if they are not wanted
_PREFIXES = ("query_", "key_", "", "", "key_", "value_")
_INDICES = (torch.int32, torch.int64)


def _table() -> Iterator[tuple[str, tuple[type, ...]]]:
    for rows, before in ((Producer, ""), (RMSNorm, "norm_")):
        for quant, after in ((Absent, ""), (Quantize, "_quant")):
            yield f"{before}rope{after}_cache", (rows, rows, Rotation, CacheWrite, quant, quant)


def _check(op: RopeOp[Tensor]) -> None:
    q, k, write, cos = op.queries.x, op.keys.x, op.write, op.rotation.cos
    if not (q.dim() == k.dim() == write.key_cache.dim() == write.value_cache.dim() == 4):
        raise ValueError("queries, keys and caches must be [batch, heads, tokens, head size]")
    batch, _, tokens, size = q.shape
    check_shape("keys", k, (batch, k.shape[1], tokens, size))
    check_shape("values", write.values, k.shape)
    for name, angles in (("cos", cos), ("sin", op.rotation.sin)):
        check_operand(name, angles, ACTIVATION_DTYPES, q)
        *sizes, width = (1, 1, 1, 1, *angles.shape)[-4:]
        broadcasts = all(have in (1, want) for have, want in zip(sizes, (batch, 1, tokens), strict=True))
        if not (broadcasts and angles.dim() <= 4 and width == cos.shape[-1] <= size and width % 2 == 0):
            raise ValueError(f"{name} must broadcast to {[batch, 1, tokens]} by an even width of at most {size}")
    output_layouts(RowOp(op.queries))
    for name, rows, quant, cache in (
        ("key_cache", op.keys, op.key_quant, write.key_cache),
        ("value_cache", Producer(write.values), op.value_quant, write.value_cache),
    ):
        check_operand("keys and values", rows.x, ACTIVATION_DTYPES, q)
        output_layouts(RowOp(rows, quant))
        check_operand(name, cache, (quant.code_dtype, torch.uint8) if quant else (_dtypes(op)[name[:-6] + "s"],), q)
        check_shape(name, cache, (batch if write.rows is None else len(cache), k.shape[1], cache.shape[2], size))
        if cache.stride(3) != 1 or (quant and quant.granularity != "static"):
            raise ValueError(f"{name} must have dense heads, and a static scale if it holds codes")
    check_dtype("rotated_dtype", op.rotation.rotated_dtype, ACTIVATION_DTYPES)
    for name, indices in (("slots", write.slots), ("rows", write.rows)):
        if indices is not None:
            check_operand(name, indices, _INDICES, q)
            check_shape(name, indices, (tokens if write.rows is None else batch,))
    if write.rows is not None and tokens != 1:
        raise ValueError(f"with rows, each sequence has one token, but there are {tokens}")


def _dtypes(op: RopeOp[Tensor]) -> dict[str, torch.dtype]:
    return {
        "queries": op.rotation.rotated_dtype,
        "keys": op.key_quant.code_dtype if op.key_quant else op.rotation.rotated_dtype,
        "values": op.value_quant.code_dtype if op.value_quant else op.write.values.dtype,
    }


def output_names(op: RopeOp[T]) -> tuple[str, ...]:
    """Values that are not quantized are there already."""
    return OUTPUTS[: 1 if not op.store_value else 3 if op.value_quant else 2]


def _empty_outputs(op: RopeOp[Tensor]) -> dict[str, Tensor]:
    outputs = {}
    for name, dtype in _dtypes(op).items():
        batch, heads, tokens, size = (x := op.queries.x if name == "queries" else op.keys.x).shape
        outputs[name] = x.new_empty((batch, tokens, heads, size) if name in output_names(op) else 0, dtype=dtype)
    return outputs


def _decode(kinds: Sequence[type], arguments: Sequence[Any]) -> RopeOp[Any]:
    return RopeOp(*schemas.unflatten(kinds, arguments))


def _run(kinds: Sequence[type], *arguments: Any) -> tuple[Tensor, ...]:
    op = _decode(kinds, arguments)
    _check(op)
    outputs, q = _empty_outputs(op), op.queries.x
    by_head = {name: outputs[name].transpose(1, 2) for name in output_names(op)}
    needs_fp8 = any(quant.code_dtype.is_floating_point for quant in (op.key_quant, op.value_quant) if quant)
    if q.numel() and op.keys.x.numel() and runs_kernels(q.device, needs_fp8) and not only_references():
        from torchweld._kernels.common import launcher as launching  # a CPU needs no Triton
        from torchweld._kernels.rope import kernel as rope

        launching.run(rope.plan(op, by_head, target_of(q.device)))
    else:
        results = reference.run(op)
        for name, output in by_head.items():
            output.copy_(results[name])
    return tuple(outputs.values())


def _fake(kinds: Sequence[type], *arguments: Any) -> tuple[Tensor, ...]:
    return tuple(_empty_outputs(_decode(kinds, arguments)).values())


def _define(name: str, kinds: Sequence[type]) -> OpOverload:
    # PyTorch cannot make an op functional that writes to its arguments and returns a list.
    parameters = schemas.declare(kinds, _PREFIXES)
    return define(name, parameters, "(Tensor, Tensor, Tensor)", *(functools.partial(f, kinds) for f in (_run, _fake)))


_TARGETS = {kinds: _define(name, kinds) for name, kinds in _table()}


def encode(op: RopeOp[T]) -> tuple[OpOverload, list[Any]]:
    """The registered op that computes `op`, and its arguments."""
    stages = (op.queries, op.keys, op.rotation, op.write, op.key_quant, op.value_quant)
    return _TARGETS[tuple(map(type, stages))], schemas.flatten(stages, op.store_value)
