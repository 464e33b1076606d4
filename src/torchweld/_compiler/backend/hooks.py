"""Passes as Inductor's hooks take them, with the keys that keep its caches valid."""

from collections.abc import Callable, Iterable
from typing import Any

from torch.fx import Graph

from torchweld._compat.compiler import CustomGraphPass, InferenceAwarePass, inductor_config
from torchweld._ir import source

Pass = Callable[[Graph], object]

# The hook that runs before Inductor merges chains of casts, which would hide roundings from the passes.
REWRITE_HOOK = "joint_custom_pre_pass"


class _Chain(CustomGraphPass):
    def __init__(self, passes: Iterable[Pass], key: str | None) -> None:
        self._passes = tuple(passes)
        self._key = key

    def __call__(self, graph: Graph) -> None:
        for graph_pass in self._passes:
            if isinstance(graph_pass, InferenceAwarePass):
                graph_pass(graph, is_inference=True)  # graphs that need gradients get no pass of ours
            else:
                graph_pass(graph)

    def uuid(self) -> str | None:
        return self._key


def add(patches: dict[str, Any], hook: str, passes: Iterable[Pass], key: str | None) -> None:
    """Runs `passes` at `hook`, after any that the user put there. Without a `key`, nothing is cached."""
    existing = patches.get(hook, getattr(inductor_config, hook)) or []
    earlier = list(existing) if isinstance(existing, list | tuple) else [existing]
    keys = [key, *(p.uuid() if isinstance(p, CustomGraphPass) else None for p in earlier)]
    patches[hook] = _Chain([*earlier, *passes], repr([source.digest(), *keys]) if all(keys) else None)
