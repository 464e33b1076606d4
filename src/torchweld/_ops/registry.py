"""Registers each family's ops with PyTorch, and keeps their plans.

An op takes its tensors, and its spec as text. A graph so holds all that the op needs, which matters because a hit in a
compile cache skips the passes.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchweld import _compat
from torchweld._ir import operands, specs
from torchweld._ops.family import ALL_AXES, LAST_AXIS, Family, Plan, described

MOST_TENSORS = 16  # each has a parameter, since Inductor would not keep the strides of those in a list

# The low-level API: a call costs a quarter of what it does through `torch.library.custom_op`.
_LIBRARY = torch.library.Library("torchweld", "DEF")

_by_kind: dict[type, Family] = {}
_by_target: dict[object, Family] = {}


class Planner:
    """Runs one op of operands. It prepares a plan for each layout of its tensors, which no token count is part of."""

    def __init__(self, op: specs.Op) -> None:
        self.op, self.family = op, _by_kind[type(op)]
        fixed = {each.index: self.family.fixed_axes(stage, field) for stage, field, each in operands.tensors_of(op)}
        self.fixed_axes = [fixed[index] for index in range(len(fixed))]
        self._plans: dict[object, Plan] = {}

    def __call__(self, *tensors: Tensor) -> list[Tensor]:
        plan, first = self.plan_for(tensors), tensors[0]
        if not first.is_cuda or first.get_device() == _compat.current_device():
            return plan(*tensors)
        with torch.cuda.device(first.device):  # a kernel is launched there, wherever its tensors are
            return plan(*tensors)

    def plan_for(self, tensors: Sequence[Tensor]) -> Plan:
        """To be called with the first tensor's device as the current one."""
        layouts: list[object] = []
        for x, axes in zip(tensors, self.fixed_axes):  # noqa: B905
            shape = x.shape
            if axes is LAST_AXIS:  # a slice of a shape is slow to make
                layouts += x.dtype, x.device, len(shape), shape and shape[-1]
            elif axes is ALL_AXES:
                layouts += x.dtype, x.device, shape, x.stride()
            else:
                layouts += x.dtype, x.device, len(shape), shape[axes]
        return self._plans.get(key := tuple(layouts)) or self._plans.setdefault(key, self.prepare(*tensors))

    def prepare(self, *tensors: Tensor) -> Plan:
        self.family.empty_outputs(operands.bind(self.op, tensors))
        return self.family.prepare(described(self.op, self.family, tensors), tensors[0].device)


@functools.lru_cache(maxsize=4096)
def planner_of(text: str) -> Planner:
    """For the `spec` of a registered op. Code that Inductor generates calls it when it is loaded."""
    return Planner(operands.from_text(text))


class CallSite:
    """For generated code that sets the device, and passes `run` tensors of one layout. So no call looks its plan up."""

    def __init__(self, spec: str) -> None:
        self.planner = planner_of(spec)

    def run(self, *tensors: Tensor, **shared: Any) -> list[Tensor]:
        self.run = plan = self.planner.plan_for(tensors)  # type: ignore[method-assign]
        return plan(*tensors, **shared)


def family_of(target: object) -> Family | None:
    """None unless `target` is one of our registered ops."""
    return _by_target.get(target)


def targets() -> list[Any]:
    return list(_by_target)


def encode(op: specs.Op) -> tuple[_compat.OpOverload, list[Any], dict[str, str]]:
    """The registered op that computes `op`, its arguments and its keywords."""
    family = _by_kind[type(op)]
    of_operands, tensors = operands.split(op, family.written)
    return getattr(torch.ops.torchweld, family.name_of(op)).default, tensors, {"spec": operands.to_text(of_operands)}


def _results(family: Family, outputs: list[Tensor]) -> Any:
    return tuple(outputs) if family.fixed_results else outputs


def _run(family: Family, *tensors: Tensor | None, spec: str) -> Any:
    return _results(family, planner_of(spec)(*[each for each in tensors if each is not None]))


def _fake(family: Family, *tensors: Tensor, spec: str) -> Any:
    return _results(family, family.empty_outputs(operands.bind(planner_of(spec).op, tensors)))


def register(family: Family) -> None:
    """Its ops have no derivative. Each runs on the device of its first tensor."""
    written = [f"Tensor({name}!) {name}" for name in family.written]
    read = [f"Tensor? t{index}=None" for index in range(len(written), MOST_TENSORS)]
    results = f"({', '.join(['Tensor'] * family.fixed_results)})" if family.fixed_results else "Tensor[]"
    _by_kind[family.kind] = family
    for name in family.op_names:
        schema = f"{name}({', '.join(written + read)}, *, str spec) -> {results}"
        _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_fixed_stride_order))
        _LIBRARY.impl(name, functools.partial(_run, family), "CompositeExplicitAutograd")
        torch.library.register_fake(f"torchweld::{name}", functools.partial(_fake, family), lib=_LIBRARY)
        _by_target[getattr(torch.ops.torchweld, name).default] = family


def run_oracle(target: Any, *tensors: Tensor | None, spec: str) -> Any:
    """What the registered op `target` gives, with no kernel of ours."""
    family, present = _by_target[target], [each for each in tensors if each is not None]
    return _results(family, family.run_reference(planner_of(spec).op, *present, as_oracle=True))


class Oracles(_compat.TorchDispatchMode):
    """Inside this block no op runs a kernel of ours, so that its result can be held against one's."""

    supports_higher_order_operators = True

    def __torch_dispatch__(self, target: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        run = functools.partial(run_oracle, target) if target in _by_target else target
        return run(*args, **(kwargs or {}))
