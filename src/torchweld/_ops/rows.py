"""The row ops: one registered op for each pair of a producer and an epilogue."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from torchweld import _reference
from torchweld._ops.library import define, runs_kernels
from torchweld._ops.shapes import empty_outputs, output_layouts
from torchweld._specs import AddRMSNorm, Producer, Quantize, RMSNorm, RowOp, T, output_names

_PRODUCER_NAMES: dict[type, str] = {RMSNorm: "rms_norm", AddRMSNorm: "add_rms_norm"}
# An epilogue's name when it stands alone, and its suffix after a producer's name.
_EPILOGUE_NAMES: dict[type, tuple[str, str]] = {Quantize: ("quantize", "_quant")}

_SCHEMA_TYPES: dict[object, str] = {
    T: "Tensor",
    T | None: "Tensor?",
    float: "float",
    bool: "bool",
    torch.dtype: "ScalarType",
}

_Kinds = tuple[type, type | None]
_FIELDS = {
    kind: tuple(field.name for field in dataclasses.fields(kind))
    for kind in (Producer, *_PRODUCER_NAMES, *_EPILOGUE_NAMES)
}


def _decode(kinds: _Kinds, arguments: Sequence[Any]) -> RowOp[Any]:
    producer, epilogue = kinds
    split = len(_FIELDS[producer])
    if epilogue is None:
        return RowOp(producer(*arguments), None, store_value=True)
    return RowOp(producer(*arguments[:split]), epilogue(*arguments[split:-1]), arguments[-1])


def _run(name: str, kinds: _Kinds, *arguments: Any) -> list[Tensor]:
    op = _decode(kinds, arguments)
    outputs = empty_outputs(op)
    if runs_kernels(op.producer.x.device):
        from torchweld._kernels.launch import launch_on_gpu  # a CPU needs no Triton

        launch_on_gpu(name, op, outputs)
    else:
        results = _reference.run(op)
        for output_name, output in outputs.items():
            output.copy_(results[output_name])
    return list(outputs.values())


def _fake(kinds: _Kinds, *arguments: Any) -> list[Tensor]:
    return list(empty_outputs(_decode(kinds, arguments)).values())


def _define(name: str, kinds: _Kinds) -> OpOverload:
    fields = [field for kind in kinds if kind is not None for field in dataclasses.fields(kind)]
    parameters = [f"{_SCHEMA_TYPES[field.type]} {field.name}" for field in fields]
    if kinds[1] is not None:
        parameters.append("bool store_value")
    signature = f"({', '.join(parameters)}) -> Tensor[]"
    return define(name, signature, functools.partial(_run, name, kinds), functools.partial(_fake, kinds))


def _names() -> dict[_Kinds, str]:
    names: dict[_Kinds, str] = {(producer, None): name for producer, name in _PRODUCER_NAMES.items()}
    for epilogue, (alone, suffix) in _EPILOGUE_NAMES.items():
        names[Producer, epilogue] = alone
        names.update({(producer, epilogue): name + suffix for producer, name in _PRODUCER_NAMES.items()})
    return names


_TARGETS = {kinds: _define(name, kinds) for kinds, name in _names().items()}
_KINDS = {target: kinds for kinds, target in _TARGETS.items()}


def encode(op: RowOp[T]) -> tuple[OpOverload, list[Any]]:
    """The registered op that computes `op`, and its arguments."""
    arguments = [getattr(op.producer, name) for name in _FIELDS[type(op.producer)]]
    if op.epilogue is None:
        return _TARGETS[type(op.producer), None], arguments
    arguments += [getattr(op.epilogue, name) for name in _FIELDS[type(op.epilogue)]]
    return _TARGETS[type(op.producer), type(op.epilogue)], [*arguments, op.store_value]


def decode(target: object, arguments: Sequence[Any]) -> RowOp[Any] | None:
    """The inverse of `encode`; None for any other call."""
    return _decode(_KINDS[target], arguments) if target in _KINDS else None


def _needs_gradient(producer: Producer[Tensor]) -> bool:
    operands = [getattr(producer, name) for name in _FIELDS[type(producer)]]
    return torch.is_grad_enabled() and any(isinstance(t, Tensor) and t.requires_grad for t in operands)


def call(op: RowOp[Tensor]) -> dict[str, Tensor]:
    """Runs `op`. Where a gradient is needed, the producer runs as plain PyTorch, which has one."""
    if not _needs_gradient(op.producer):
        target, arguments = encode(op)
        return dict(zip(output_names(op), target(*arguments), strict=True))
    output_layouts(op)
    outputs = _reference.produce(op.producer)
    if op.epilogue is not None:
        outputs.update(call(RowOp(Producer(outputs["value"].detach()), op.epilogue, store_value=False)))
    return outputs
