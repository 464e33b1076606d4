"""The row ops: one registered op for each combination of an add, a producer and an epilogue."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from torchweld import _reference
from torchweld._compat import OpOverload
from torchweld._ir.specs import EPILOGUES, PRODUCERS, Add, Norm, Producer, Quantize, RMSNorm, RowOp, T, output_names
from torchweld._kernels.common.target import target_of
from torchweld._ops import schemas
from torchweld._ops.library import define, needs_derivative, only_references, runs_kernels
from torchweld._ops.schemas import Absent
from torchweld._ops.shapes import empty_outputs, output_layouts

_Kinds = tuple[type, type, type]  # of the producer, the epilogue and the add


def _table() -> Iterator[tuple[str, _Kinds]]:
    yield "quantize", (Producer, Quantize, Absent)
    yield "rms_norm", (RMSNorm, Absent, Absent)
    yield "add_rms_norm", (RMSNorm, Absent, Add)
    for producer, epilogue in itertools.product(PRODUCERS, EPILOGUES):
        yield (name := f"{producer.op_name}_{epilogue.op_name}"), (producer, epilogue, Absent)
        if issubclass(producer, Norm):
            yield f"add_{name}", (producer, epilogue, Add)


def _decode(kinds: _Kinds, arguments: Sequence[Any]) -> RowOp[Any]:
    return RowOp(*schemas.unflatten(kinds, arguments))


def _run(name: str, kinds: _Kinds, *arguments: Any) -> list[Tensor]:
    op = _decode(kinds, arguments)
    outputs = empty_outputs(op)
    x = op.producer.x
    needs_fp8 = "codes" in outputs and outputs["codes"].is_floating_point()
    if x.numel() and runs_kernels(x.device, needs_fp8) and not only_references():
        from torchweld._kernels.common import launcher as launching
        from torchweld._kernels.rows import plan as launch  # a CPU needs no Triton

        launching.run(launch.plan(name, op, outputs, target_of(x.device)))
    else:
        results = _reference.run(op)
        for output_name, output in outputs.items():
            output.copy_(results[output_name])
    return list(outputs.values())


def _fake(kinds: _Kinds, *arguments: Any) -> list[Tensor]:
    return list(empty_outputs(_decode(kinds, arguments)).values())


def _define(name: str, kinds: _Kinds) -> OpOverload:
    run, fake = functools.partial(_run, name, kinds), functools.partial(_fake, kinds)
    return define(name, schemas.declare(kinds), "Tensor[]", run, fake)


_TARGETS = {kinds: _define(name, kinds) for name, kinds in _table()}
_KINDS = {target: kinds for kinds, target in _TARGETS.items()}
TARGETS = frozenset(_KINDS)


def name_of(kinds: _Kinds) -> str:
    return _TARGETS[kinds].overloadpacket.__name__


def encode(op: RowOp[T]) -> tuple[OpOverload, list[Any]]:
    """The registered op that computes `op`, and its arguments."""
    arguments = schemas.flatten((op.producer, op.epilogue, op.add), op.store_value)
    return _TARGETS[type(op.producer), type(op.epilogue), type(op.add)], arguments


def decode(target: Any, arguments: Sequence[Any]) -> RowOp[Any]:
    """The inverse of `encode`."""
    return _decode(_KINDS[target], arguments)


def run(op: RowOp[Tensor]) -> dict[str, Tensor]:
    """Runs `op`, with no gradient."""
    target, arguments = encode(op)
    return dict(zip(output_names(op), target(*arguments), strict=True))


def call(op: RowOp[Tensor]) -> dict[str, Tensor]:
    """Runs `op`. Where a derivative is needed, the producer runs as plain PyTorch, which has one."""
    target, arguments = encode(op)
    if not needs_derivative(arguments):
        return dict(zip(output_names(op), target(*arguments), strict=True))
    output_layouts(op)
    outputs = _reference.run(RowOp(op.producer, None, op.add))
    if op.epilogue is not None:
        with torch.no_grad():
            outputs.update(run(RowOp(Producer(outputs["value"].detach()), op.epilogue)))
    return outputs
