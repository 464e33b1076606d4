"""The ops that all-reduce their input and then run a row op with an RMSNorm."""

import functools
import itertools
from typing import Any

from torch import Tensor

from torchweld._compat import OpOverload
from torchweld._ir.specs import EPILOGUES, Add, AllReduce, AllReduceOp, RMSNorm, RowOp, T, output_names
from torchweld._ops import rows, schemas
from torchweld._ops.all_reduce import choice, collective
from torchweld._ops.library import define
from torchweld._ops.schemas import Absent
from torchweld._ops.shapes import empty_outputs

_Kinds = tuple[type, type, type, type]


def results_of(op: AllReduceOp[T]) -> list[str]:
    """The tensors that `op` returns, in order."""
    return output_names(op.rows) + ["reduced"] * op.all_reduce.store_reduced


def _decode(kinds: _Kinds, arguments: tuple[Any, ...]) -> AllReduceOp[Tensor]:
    producer, epilogue, add, all_reduce, store_value = schemas.unflatten(kinds, arguments)
    return AllReduceOp(all_reduce, RowOp(producer, epilogue, add, store_value))


def _run(name: str, kinds: _Kinds, *arguments: Any) -> list[Tensor]:
    op = _decode(kinds, arguments)
    workspace = choice.workspace_for(op)
    outputs = collective.run(op) if workspace is None else workspace.run(name, op)
    return [outputs[result] for result in results_of(op)]


def _fake(kinds: _Kinds, *arguments: Any) -> list[Tensor]:
    op = _decode(kinds, arguments)
    x = op.rows.producer.x
    outputs = empty_outputs(op.rows) | {"reduced": x.new_empty(x.shape)}
    return [outputs[result] for result in results_of(op)]


def _define(kinds: _Kinds) -> OpOverload:
    name = "all_reduce_" + rows.name_of(kinds[:3])
    run, fake = functools.partial(_run, name, kinds), functools.partial(_fake, kinds)
    # A replay would outlive the group that the name stood for.
    return define(name, schemas.declare(kinds), "Tensor[]", run, fake, replays=False)


_TARGETS = {
    kinds: _define(kinds) for kinds in itertools.product([RMSNorm], [Absent, *EPILOGUES], [Absent, Add], [AllReduce])
}
TARGETS = frozenset(_TARGETS.values())


def encode(op: AllReduceOp[T]) -> tuple[OpOverload, list[Any]]:
    """The registered op that computes `op`, and its arguments."""
    stages = (op.rows.producer, op.rows.epilogue, op.rows.add, op.all_reduce)
    kinds: Any = tuple(map(type, stages))
    return _TARGETS[kinds], schemas.flatten(stages, op.rows.store_value)
