"""The backends that Dynamo calls."""

import functools
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch.fx import GraphModule

from torchweld._backend import hooks, lowering
from torchweld._backend.options import parse
from torchweld._passes.all_reduce import force_path
from torchweld._passes.launching import DependentLaunchPass
from torchweld._passes.matmul import MatmulPass
from torchweld._passes.rope import RopePass
from torchweld.passes import CleanupPass, FusionPass, NoOpEliminationPass


def pipeline(disabled: Iterable[str]) -> list[hooks.Pass]:
    fusions = (RopePass, FusionPass, MatmulPass, DependentLaunchPass)
    return [NoOpEliminationPass(), *(fusion(disabled) for fusion in fusions), CleanupPass()]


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
        if trees := sys.modules.get("torch._inductor.cudagraph_trees"):
            trees.reset_cudagraph_trees()


backend = _Backend()


def uncompiled(module: GraphModule, inputs: Sequence[Any], disabled: Iterable[str] = ()) -> lowering.Compiled:
    """The same rewrite as `backend`, run without generating code."""
    if lowering.declines_for_gradients(module):
        return module.forward
    return lowering.directly(module, inputs, pipeline(disabled))
