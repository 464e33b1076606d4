"""Two ways to turn Dynamo's graph into a function, with passes on the way: through Inductor, or directly."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from torch.fx import GraphModule

from torchweld._compat.compiler import (
    aot_autograd,
    brief_opaque_ops,
    compile_fx,
    inductor_config,
    make_boxed_func,
    select_decomp_table,
)
from torchweld._compiler import report as _report
from torchweld._compiler.backend import codegen, dynamo_graph, fallbacks, hooks, report_cache, roundings
from torchweld._compiler.graph import remarks
from torchweld._compiler.passes.fusion import needs_gradients

Compiled = Callable[..., Any]

_log = logging.getLogger("torchweld")


def through_inductor(
    module: GraphModule,
    inputs: Sequence[Any],
    passes: Iterable[hooks.Pass],
    key: str | None,
    inductor_options: Mapping[str, Any],
) -> Compiled:
    """`key` tells these passes from others in the compile caches; None turns the caches off."""
    dynamo_graph.pin_constants(module)
    patches = roundings.with_emulation(inductor_options)
    if patches.get("cpp_wrapper", inductor_config.cpp_wrapper):  # it crashes on an op that returns a list of one
        _log.warning("torchweld's ops are Python calls, so it compiles without Inductor's cpp_wrapper")
        patches["cpp_wrapper"] = False
    stored = None
    if key is not None and (_report.is_collecting() or _log.isEnabledFor(logging.INFO)):
        stored = report_cache.path_for(module, key)
        key += stored.name
    hooks.add(patches, hooks.REWRITE_HOOK, [*passes, codegen.share_masks], key)
    roundings.add_hooks(patches)
    with _report.collecting() as fresh, codegen.calling_plans(patches), remarks.noting_break(module):
        compiled = as_stock(module, inputs, patches)
    report = fresh if stored is None else report_cache.exchange(stored, fresh)
    _log.info("compiled a graph:\n%s", report)
    _report.publish(report)
    return compiled


def as_stock(module: GraphModule, inputs: Sequence[Any], inductor_options: dict[str, Any]) -> Compiled:
    fallbacks.add_hooks(patches := dict(inductor_options))
    with brief_opaque_ops():
        return compile_fx(module, inputs, config_patches=patches)  # type: ignore[return-value]


def directly(module: GraphModule, inputs: Sequence[Any], passes: Iterable[hooks.Pass]) -> Compiled:
    """Runs the rewritten graph op by op. It is the graph that Inductor would get, and needs no compiler."""

    def rewrite(lowered: GraphModule, _inputs: Sequence[Any]) -> Compiled:
        for part in lowered.modules():
            if isinstance(part, GraphModule):
                for graph_pass in passes:
                    graph_pass(part.graph)
                part.recompile()
        return make_boxed_func(lowered.forward)

    dynamo_graph.pin_constants(module)
    lower = aot_autograd(fw_compiler=rewrite, decompositions=select_decomp_table(), keep_inference_input_mutations=True)
    with inductor_config.patch(roundings.with_emulation({})), remarks.noting_break(module):
        return lower(module, inputs)


def declines_for_gradients(module: GraphModule) -> bool:
    """Whether the graph must stay stock. If so, says why."""
    if not dynamo_graph.needs_gradients(module):
        return False
    report = needs_gradients(module.graph)
    if _report.is_collecting():
        _report.publish(report)
    else:
        (miss,) = report.missed
        _log.warning("torchweld fused nothing at %s: %s; %s", miss.source, miss.reason, miss.suggestion)
    return True
