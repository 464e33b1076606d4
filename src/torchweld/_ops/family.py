"""An op family: the one owner of what a kind of op means, and of how it runs."""

import functools
import importlib.util
import warnings
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from torchweld._ir import operands
from torchweld._ir.gpus import Gpu, Needs, installed

Plan = Callable[..., list[Tensor]]  # takes an op's tensors, allocates its outputs and fills them

ALL_AXES, NO_AXES, LAST_AXIS = slice(None), slice(0), slice(-1, None)


class Family:
    """A method's `op` holds tensors, unless it says otherwise. Those that read no tensor take any `op`."""

    kind: ClassVar[type]  # of its specs
    op_names: ClassVar[tuple[str, ...]]  # under `torch.ops.torchweld`
    fusion_names: ClassVar[tuple[str, ...]]
    written: ClassVar[tuple[str, ...]] = ()  # the fields of the tensors that it writes to
    fixed_results: ClassVar[int] = 0  # PyTorch needs a number of them from an op that writes
    communicates: ClassVar[bool] = False  # with other ranks, so all must run it in one order
    # What `verify` allows for.
    reorders_sums: ClassVar[bool] = False
    terms_cancel: ClassVar[bool] = False

    def name_of(self, op: Any) -> str:
        """One of `op_names`."""
        raise NotImplementedError

    def output_names(self, op: Any) -> list[str]:
        """The tensors that `op` returns, in order."""
        raise NotImplementedError

    def empty_outputs(self, op: Any) -> list[Tensor]:
        """The shape rule. Raises unless the operands fit together."""
        raise NotImplementedError

    def reference(self, op: Any) -> dict[str, Tensor]:
        """The outputs from plain PyTorch, in any layout."""
        raise NotImplementedError

    def oracle(self, op: Any) -> dict[str, Tensor]:
        """What a kernel is held against. It runs none of ours."""
        return self.reference(op)

    def differentiable(self, op: Any) -> dict[str, Tensor]:
        """The outputs that have a derivative, from plain PyTorch."""
        return {}

    def fixed_axes(self, stage: Any, field: str) -> slice:
        """Those of the tensor in `field` that a plan depends on. The others count tokens, and may vary."""
        return ALL_AXES

    def digested(self, op: Any) -> operands.Operand | None:
        """The operand that a plan digests first. Calls on equal values of it may share a dict, as `digests=`."""
        return None

    def plan_kernels(self, op: Any, device: torch.device) -> Plan | None:
        """For an `op` of operands that has passed the shape rule. None if no kernel runs it on `device`."""
        raise NotImplementedError

    def prepare(self, op: Any, device: torch.device) -> Plan:
        """Makes every choice for an `op` of operands that does not depend on the number of tokens."""
        plan = self.plan_kernels(op, device)
        if plan is None and getattr(op, "batch_invariant", False) and installed(device):
            name = self.name_of(op)
            raise ValueError(f"batch_invariant=True needs a kernel for this model's {name} op, and {device} has none")
        return plan or functools.partial(self.run_reference, op)

    def run_reference(self, op: Any, *tensors: Tensor, as_oracle: bool = False, digests: Any = None) -> list[Tensor]:
        """The plan that needs no kernel. Other plans fall back to it for sizes that are empty or do not fit."""
        outputs = self.empty_outputs(bound := operands.bind(op, tensors))
        results = self.oracle(bound) if as_oracle else self.reference(bound)
        for name, output in zip(self.output_names(op), outputs, strict=False):
            output.copy_(results[name].detach())
        return outputs


def described(op: Any, family: Family, tensors: Sequence[Tensor]) -> Any:
    """`op` with the dtype and the fixed sizes of each of `tensors` in its operands."""
    axes = iter([family.fixed_axes(stage, field) for stage, field, _ in operands.tensors_of(op)])

    def describe(operand: operands.Operand) -> operands.Operand:
        tensor, fixed = tensors[operand.index], next(axes)
        shape = tuple(size if axis in range(tensor.dim())[fixed] else None for axis, size in enumerate(tensor.shape))
        return operands.Operand(operand.index, tensor.dtype, shape, tensor.stride() if fixed == ALL_AXES else ())

    return operands.mapped(op, describe)


def gpu_for(device: torch.device, needs: Needs) -> Gpu | None:
    """The GPU at `device`, if our kernels can do there what an op `needs`. If they cannot, a warning says why."""
    if (gpu := installed(device)) is None:
        return None
    lack = gpu.lack(needs) if importlib.util.find_spec("triton") else "Triton is not installed"
    if lack is not None:
        warn_of_fallback(device, "FP8 ops" if needs is Needs.FP8 else "ops", lack)
    return gpu if lack is None else None


@functools.cache
def warn_of_fallback(device: torch.device, what: str, reason: str) -> None:
    warnings.warn(f"torchweld's {what} run as plain, slow PyTorch on {device}: {reason}", stacklevel=2)
