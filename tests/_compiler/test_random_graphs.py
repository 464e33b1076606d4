"""The passes keep the values, dtypes, strides and aliasing of random programs, and make them recompile no more often.

TORCHWELD_GRAPHS and TORCHWELD_SEED ask for more graphs, or others.
"""

import os
from collections import Counter

import pytest
import torch
from hypothesis import HealthCheck, given, reject, seed, settings
from support.graphs import aliasing, strides
from support.random_graphs import PROGRAMS, Program
from torch._functorch.aot_autograd import aot_module_simplified, make_boxed_func
from torch._inductor.decomposition import select_decomp_table
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext

from torchweld._compiler import report as _report
from torchweld._compiler.backend import entry
from torchweld._compiler.graph import edit

GRAPHS, SEED = int(os.getenv("TORCHWELD_GRAPHS", "150")), int(os.getenv("TORCHWELD_SEED", "0"))
SETTINGS = settings(deadline=None, database=None, suppress_health_check=list(HealthCheck), report_multiple_bugs=False)


class Traced(torch.nn.Module):
    """Lowers a function as `torch.compile` does, but without Dynamo, which would take most of the time."""

    def __init__(self, function, program, passes):
        super().__init__()
        self.forward, self.program, self.passes, self.sizes = function, program, passes, ShapeEnv()
        mode = FakeTensorMode(shape_env=self.sizes)
        self.fakes = [self._fake(mode, tensor, program.dynamic) for tensor in program.inputs()]
        options = {"decompositions": select_decomp_table(), "keep_inference_input_mutations": True}
        self.run = aot_module_simplified(self, self.fakes, self._rewrite, **options)

    @staticmethod
    def _fake(mode, tensor, dynamic):
        varying = {"none": 0, "tokens": tensor.dim() - 1, "all": tensor.dim()}[dynamic] * (tensor.dim() > 1)
        axes = [DimDynamic.DUCK if axis < varying else DimDynamic.STATIC for axis in range(tensor.dim())]
        return mode.from_tensor(tensor, symbolic_context=StatelessSymbolicContext(axes))

    def _rewrite(self, module, _):
        served = self.token_counts_served()
        for graph_pass in self.passes:
            graph_pass(module.graph)
        assert self.token_counts_served() == served, [guard.expr for guard in self.sizes.guards]
        module.recompile()
        return make_boxed_func(module.forward)

    def token_counts_served(self):
        """PyTorch's own views may ask whether a symbolic count of groups is 1, so not every new guard is a fault."""
        if self.program.dynamic == "none":
            return []
        guards = self.sizes.produce_guards_expression(self.fakes, ignore_static=False) or "True"
        with unset_fake_temporarily():
            inputs = {more: self.program.inputs(more, device="meta") for more in (1, 3, 4, 60, 100_003)}
        return [more for more in inputs if self.sizes.evaluate_guards_expression(guards, inputs[more])]


def difference(run, function, program, more_tokens):
    """A last bit of an exp or a sum can flip a rounding on some data. A faulty rewrite differs on any."""
    for data in range(3):
        ours, theirs = (program.inputs(more_tokens, data) for _ in range(2))
        actual, expected = [*ours, *run(*ours)], [*theirs, *function(*theirs)]
        layouts = [[(each.dtype, each.shape, strides(each)) for each in tensors] for tensors in (actual, expected)]
        if layouts[0] != layouts[1] or aliasing(actual) != aliasing(expected):
            return f"layouts {layouts}, aliasing {aliasing(actual)} for {aliasing(expected)}"
        if not (unequal := [at for at, pair in enumerate(zip(actual, expected, strict=True)) if differs(*pair)]):
            return None
    return f"values of tensors {unequal}, counting the inputs"


def differs(actual, expected):
    is_close = torch.isclose(actual.float(), expected.float(), rtol=1e-5, atol=2e-6, equal_nan=True)
    return is_close.logical_not().sum() > actual.numel() / 1000


@torch.no_grad()
def check(program, seen):
    function = program.fitted()
    with _report.collecting() as report:
        traced = Traced(function, program, entry.pipeline(()))
    counts = [0, 3] if 3 in traced.token_counts_served() else [0]
    for more_tokens in counts:
        if problem := difference(traced.run, function, program, more_tokens):
            if difference(Traced(function, program, []).run, function, program, more_tokens):
                seen["unlike eager with no pass at all"] += 1
                reject()
            pytest.fail(problem)
    seen.update(["graphs", *report.counts, *["with a miss"] * bool(report.missed), *["rerun"] * (len(counts) - 1)])


def explore(count, seen):
    @seed(SEED)
    @settings(SETTINGS, max_examples=count)
    @given(PROGRAMS)
    def every(program):
        check(program, seen)

    every()


def test_rewritten_graphs_equal_eager():
    explore(GRAPHS, seen := Counter())
    print(dict(seen))
    assert seen["graphs"] >= GRAPHS
    assert seen["unlike eager with no pass at all"] < GRAPHS / 20
    assert min(seen[kind] for kind in ("norm_quant", "act_quant", "with a miss", "rerun")) >= GRAPHS / 20


def test_a_planted_fault_is_found(monkeypatch):
    monkeypatch.setattr(edit, "insert_clone", lambda before, node: node)
    program = Program((("llama norm", 0, 0), *[("per token", 0, 0)] * 2), (5,), 64, *[torch.bfloat16] * 2, "none")
    with pytest.raises(pytest.fail.Exception, match="aliasing"):
        check(program, Counter())
