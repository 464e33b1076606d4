"""`attention` and `attention_quant`: their checks, and the choice among our kernels, PyTorch's and the reference."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_cudnn_attention, can_use_flash_attention

from torchweld._compat import OpOverload
from torchweld._ir.specs import (
    ACTIVATION_DTYPES,
    FP8,
    Attention,
    AttentionOp,
    Producer,
    Quantize,
    RowOp,
    T,
    output_names,
)
from torchweld._ops import rows, schemas
from torchweld._ops.library import (
    check_dtype,
    check_operand,
    check_shape,
    define,
    is_measured,
    needs_derivative,
    only_references,
    runs_kernels,
)
from torchweld._ops.shapes import empty_outputs
from torchweld._reference import attention as reference

HEAD_SIZES = range(8, 257, 8)  # that the kernels take

# Measured on an H100. Up to these sizes our kernel with its epilogue is ahead of cuDNN and a quantize kernel.
_MOST_QUERIES = 127
_MOST_CAUSAL_ROWS = 32768  # queries of all heads; twice as many if heads share their keys
_MOST_SCORES = 2**21
_RECURRING_LENGTHS = 256  # cuDNN takes 80 ms to plan for each new length, so varying ones must be multiples of this


def _check(spec: Attention[Tensor]) -> None:
    q, k, v = spec.queries, spec.keys, spec.values
    check_dtype("queries", q.dtype, ACTIVATION_DTYPES)
    check_operand("keys", k, (q.dtype, FP8), q)
    check_operand("values", v, (k.dtype,), q)
    if q.dim() != 4 or k.dim() != 4:
        shapes = f"{list(q.shape)} and {list(k.shape)}"
        raise ValueError(f"queries and keys must be [batch, heads, tokens, head size], but have shapes {shapes}")
    check_shape("keys", k, (q.shape[0], *k.shape[1:3], q.shape[3]))
    check_shape("values", v, k.shape)
    if q.shape[1] == 0 or q.shape[3] == 0:
        raise ValueError(f"queries need heads that are not empty, but have shape {list(q.shape)}")
    if k.shape[1] == 0 or q.shape[1] % k.shape[1]:
        raise ValueError(f"the keys' {k.shape[1]} heads must divide the queries' {q.shape[1]}")
    for name, scale in (("key_scale", spec.key_scale), ("value_scale", spec.value_scale)):
        if (scale is None) == (k.dtype == FP8):
            raise ValueError(f"FP8 keys and values need a {name}, and others take none")
        if scale is not None:
            check_operand(name, scale, (torch.float32,), q)
            if scale.numel() != 1:
                raise ValueError(f"{name} must have one element, but has shape {list(scale.shape)}")
    _check_visibility(spec)


def _check_visibility(spec: Attention[Tensor]) -> None:
    q = spec.queries
    if spec.lengths is not None:
        check_operand("lengths", spec.lengths, (torch.int32, torch.int64), q)
        check_shape("lengths", spec.lengths, q.shape[:1])
    if spec.mask is not None:
        check_operand("mask", spec.mask, (torch.bool, *ACTIVATION_DTYPES), q)
        full = [*q.shape[:3], spec.keys.shape[2]]
        sizes = zip(reversed(spec.mask.shape), reversed(full), strict=False)
        if spec.mask.dim() > 4 or not all(have == want or have == 1 for have, want in sizes):
            raise ValueError(f"mask must broadcast to {full}, but has shape {list(spec.mask.shape)}")
    if spec.window is not None and not (spec.causal and 0 < spec.window < 2**31):
        raise ValueError(f"window must be a count of 1 or more and needs causal=True, but is {spec.window}")
    if spec.softcap is not None and not 0 < spec.softcap < math.inf:
        raise ValueError(f"softcap must be positive and finite, but is {spec.softcap}")


def stand_in_for_rows(spec: Attention[Tensor]) -> Tensor:
    """Checks `spec`, and gives a tensor of its result's shape that takes no memory."""
    operands = [each for each in (spec.queries, spec.keys, spec.values, spec.mask, spec.lengths) if each is not None]
    if all(isinstance(size, int) for each in operands for size in each.shape):  # or else at run time, with no guard
        _check(spec)
    batch, heads, count, head_size = spec.queries.shape
    return spec.queries.new_empty(()).expand(batch, count, heads * head_size)


def _empty_outputs(op: AttentionOp[Tensor], like: Tensor) -> dict[str, Tensor]:
    return empty_outputs(RowOp(Producer(like), op.epilogue, store_value=op.store_value))


def _pytorch_is_faster(spec: Attention[Tensor]) -> bool:
    """Never looks at the epilogue, so that fusing one changes no bit."""
    q, k, bias = spec.queries, spec.keys, spec.mask
    (batch, heads, count, head_size), slots = q.shape, k.shape[2]
    if k.dtype == FP8 or spec.lengths is not None or spec.window or spec.softcap:
        return False
    # Our kernel skips what a boolean mask hides, and PyTorch's does not.
    if (bias is not None and bias.dtype != q.dtype) or (spec.causal and (bias is not None or count != slots)):
        return False
    if bias is None and count <= _MOST_QUERIES:
        return False
    if is_measured(q.device):
        if spec.sizes_vary and (count % _RECURRING_LENGTHS or slots % _RECURRING_LENGTHS):
            return False
        rows, most_causal_rows = batch * heads * count, _MOST_CAUSAL_ROWS * (1 + (heads > k.shape[1]))
        is_small = rows <= most_causal_rows if spec.causal else rows * slots <= _MOST_SCORES
        if is_small and bias is None and head_size in (64, 128):
            return False
    parameters = SDPAParams(q, k, spec.values, bias, 0.0, spec.causal, True)
    # On some other GPUs, PyTorch would build the whole matrix of scores rather than call cuDNN.
    return (is_measured(q.device) and can_use_cudnn_attention(parameters)) or can_use_flash_attention(parameters)


def _with_epilogue(op: AttentionOp[Tensor], value: Tensor) -> dict[str, Tensor]:
    quantized = {} if op.epilogue is None else rows.call(RowOp(Producer(value), op.epilogue))
    return {"value": value, **quantized}


def _compute(op: AttentionOp[Tensor]) -> dict[str, Tensor]:
    spec, quant = op.producer, op.epilogue
    device, like = spec.queries.device, stand_in_for_rows(spec)
    has_work = spec.queries.numel() and spec.keys.numel()
    if not (has_work and spec.queries.shape[3] in HEAD_SIZES and runs_kernels(device, spec.keys.dtype == FP8)):
        return _with_epilogue(op, _fresh(reference.attend(spec, may_look=device.type == "cpu")))
    if only_references():  # in fp32, since the kernels do not round an FP8 cache's values to 16 bits
        keys, values = (each if each.dtype == FP8 else each.float() for each in (spec.keys, spec.values))
        wide = dataclasses.replace(spec, queries=spec.queries.float(), keys=keys, values=values)
        return _with_epilogue(op, _fresh(reference.attend(wide).to(like.dtype)))
    if spec.mask is not None:
        spec = dataclasses.replace(spec, mask=spec.mask[(None,) * (4 - spec.mask.dim())])  # as PyTorch's kernels need
    if _pytorch_is_faster(spec):
        return _with_epilogue(
            op, _fresh(reference.through_pytorch(spec, spec.keys, spec.values, spec.mask, spec.causal))
        )
    from torchweld._kernels.attention import plan as launch  # a CPU needs no Triton

    can_encode = quant is not None and runs_kernels(device, quant.code_dtype.is_floating_point)
    fused = op if quant and can_encode and launch.takes(quant, spec, launch.target_of(device)) else AttentionOp(spec)
    outputs = _empty_outputs(fused, like)
    launch.launch(fused, outputs)
    return outputs if fused is op else _with_epilogue(op, outputs["value"])


def _fresh(rows: Tensor) -> Tensor:
    """With the strides that the shape rule promises, even on axes of one element."""
    return rows.contiguous().view(-1).view(rows.shape).detach()


def _decode(kinds: Sequence[type], arguments: Sequence[Any]) -> AttentionOp[Any]:
    return AttentionOp(*schemas.unflatten(kinds, arguments))


def _run(kinds: Sequence[type], *arguments: Any) -> list[Tensor]:
    op = _decode(kinds, arguments)
    outputs = _compute(op)
    return [outputs[name] for name in output_names(op)]


def _fake(kinds: Sequence[type], *arguments: Any) -> list[Tensor]:
    op = _decode(kinds, arguments)
    return list(_empty_outputs(op, stand_in_for_rows(op.producer)).values())


_TARGETS: dict[tuple[type, ...], OpOverload] = {
    kinds: define(name, schemas.declare(kinds), "Tensor[]", *(functools.partial(f, kinds) for f in (_run, _fake)))
    for name, kinds in (("attention", (Attention, schemas.Absent)), ("attention_quant", (Attention, Quantize)))
}
_KINDS = {target: kinds for kinds, target in _TARGETS.items()}
TARGETS = frozenset(_KINDS)


def encode(op: AttentionOp[T]) -> tuple[OpOverload, list[Any]]:
    """The registered op that computes `op`, and its arguments."""
    return _TARGETS[Attention, type(op.epilogue)], schemas.flatten((op.producer, op.epilogue), op.store_value)


def decode(target: Any, arguments: Sequence[Any]) -> AttentionOp[Any]:
    """The inverse of `encode`."""
    return _decode(_KINDS[target], arguments)


def call(op: AttentionOp[Tensor]) -> dict[str, Tensor]:
    """Runs `op`. For derivatives of either direction and under `vmap`, attention runs as plain PyTorch."""
    target, arguments = encode(op)
    if not needs_derivative(arguments):
        return dict(zip(output_names(op), target(*arguments), strict=True))
    _check(op.producer)
    return _with_epilogue(op, reference.attend(op.producer))
