"""The backends that Dynamo calls."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch.fx import GraphModule

from torchweld._compat.compiler import reset_cuda_graphs
from torchweld._compiler.backend import hooks, lowering
from torchweld._compiler.backend.options import parse
from torchweld._compiler.graph.edit import Watcher
from torchweld._compiler.passes.all_reduce import force_path
from torchweld._compiler.passes.batch_invariant import BatchInvariantPass, EveryLinearPass
from torchweld._compiler.passes.cleanup import CleanupPass
from torchweld._compiler.passes.dependent_launch import DependentLaunchPass
from torchweld._compiler.passes.experts import ExpertsPass
from torchweld._compiler.passes.fusion import FusionPass
from torchweld._compiler.passes.gating import GatingPass
from torchweld._compiler.passes.in_place import write_in_place
from torchweld._compiler.passes.lora import LoraPass
from torchweld._compiler.passes.matmul import LinearPass, MatmulPass
from torchweld._compiler.passes.noop import NoOpEliminationPass
from torchweld._compiler.passes.norm import NormPass
from torchweld._compiler.passes.rope import RopePass
from torchweld._compiler.passes.router import RouterPass
from torchweld._ir.gpus import Gpu


def pipeline(
    disabled: Iterable[str], gpu: Gpu | None = None, watcher: Watcher | None = None, batch_invariant: bool = False
) -> list[hooks.Pass]:
    """The passes, in order. They treat every device as `gpu`, if that is given, and show each rewrite to `watcher`."""
    fusions = (
        RouterPass,
        GatingPass,
        RopePass,
        FusionPass,
        MatmulPass,
        EveryLinearPass if batch_invariant else LinearPass,
        LoraPass,
        ExpertsPass,
        NormPass,
        DependentLaunchPass,
    )
    passes: list[hooks.Pass] = [NoOpEliminationPass(), *(each(disabled)._set_up(gpu, watcher) for each in fusions)]
    return [*passes, CleanupPass(), *[BatchInvariantPass()] * batch_invariant]


class _Backend:
    __name__ = "torchweld"

    def __call__(
        self,
        module: GraphModule,
        inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: Mapping[str, Any] | None = None,
        name: str | None = None,
    ) -> lowering.Compiled:
        chosen = parse(mode, options)
        if lowering.declines_for_gradients(module):
            return lowering.as_stock(module, inputs, chosen.inductor)
        passes: list[hooks.Pass] = [*pipeline(chosen.disabled), functools.partial(force_path, chosen.all_reduce)]
        key = repr((sorted(chosen.disabled), chosen.all_reduce))
        return lowering.through_inductor(module, inputs, passes, key, chosen.inductor)

    def reset(self) -> None:
        """Frees recorded CUDA graphs on `torch.compiler.reset()`, as the stock backend does."""
        reset_cuda_graphs()


backend = _Backend()


def for_cpu_engine(module: GraphModule, inputs: Sequence[Any], disabled: Iterable[str]) -> lowering.Compiled:
    """`uncompiled`, for layers whose caches share memory with no other input."""
    return lowering.directly(module, inputs, [*pipeline(disabled), write_in_place])


def for_invariant_engine(
    module: GraphModule, inputs: Sequence[Any], disabled: Iterable[str], is_cpu: bool
) -> lowering.Compiled:
    """Inductor would choose among its ways to sum by timing them, and so perhaps another in the next process."""
    passes = pipeline(disabled, batch_invariant=True)
    if is_cpu:
        return lowering.directly(module, inputs, [*passes, write_in_place])
    key = repr((sorted(disabled), BatchInvariantPass.__name__))
    return lowering.through_inductor(module, inputs, passes, key, {"deterministic": True})


def uncompiled(
    module: GraphModule, inputs: Sequence[Any], disabled: Iterable[str] = (), gpu: Gpu | None = None
) -> lowering.Compiled:
    """The same rewrite as `backend`, run without generating code."""
    if lowering.declines_for_gradients(module):
        return module.forward
    return lowering.directly(module, inputs, pipeline(disabled, gpu))
