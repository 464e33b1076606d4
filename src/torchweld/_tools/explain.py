"""`explain`: what the backend would fuse."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from torchweld._checkpoint import skipped_inputs
from torchweld._compat import tree_leaves
from torchweld._compiler import report as _report
from torchweld._compiler.backend import entry, isolation


def explain(model_or_fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> _report.Report:
    """Runs `model_or_fn(*args, **kwargs)` once through torchweld's passes, and reports on each fusion.

    Needs no GPU and no C++ compiler. The call runs under `torch.no_grad()`, unless an argument itself
    requires a gradient.
    """
    model = isolation.uncompiled("explain", model_or_fn)

    def reporting_backend(module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        with _report.collecting() as found:
            compiled = entry.uncompiled(module, inputs)

        def run(*graph_inputs: Any) -> Any:
            # Counted for each run: after a graph break, many layers can share one graph.
            _report.publish(found)
            return compiled(*graph_inputs)

        return run

    wants_gradients = any(getattr(leaf, "requires_grad", False) for leaf in _plain_tensors(args, kwargs))
    with torch.set_grad_enabled(wants_gradients and torch.is_grad_enabled()), _report.collecting() as report:
        isolation.run_once(model, args, kwargs, reporting_backend)
    report.missed += getattr(getattr(model, "_torchweld_attention", None), "remarks", ())  # left there by `load`
    if isinstance(model, torch.nn.Module):
        report.missed += skipped_inputs.remarks(model)
    return report


def _plain_tensors(*trees: object) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(trees) if type(leaf) is torch.Tensor]
