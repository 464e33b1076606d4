"""The passes keep the values, dtypes, strides and aliasing of random programs, and make them recompile no more often.

A few of them also run through Inductor. TORCHWELD_GRAPHS and TORCHWELD_SEED ask for more graphs, or others.
"""

import os
from collections import Counter
from dataclasses import replace

import pytest
import torch
from hypothesis import HealthCheck, given, reject, seed, settings
from support.graphs import aliasing, strides
from support.random_caches import CACHE_PROGRAMS, CacheProgram
from support.random_graphs import PROGRAMS, Program
from torch._functorch.aot_autograd import aot_module_simplified, make_boxed_func
from torch._inductor.decomposition import select_decomp_table
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext

from torchweld._compiler import report as _report
from torchweld._compiler.backend import entry, lowering
from torchweld._compiler.graph import edit, walk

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


def storages(tensors):
    return [each.new_empty(0).set_(each.untyped_storage()) for each in tensors]


def differences(run, function, program, more_tokens=0):
    """A last bit of an exp or a sum can flip a rounding on some data. A faulty rewrite differs on any."""
    for data in range(3):
        ours, theirs = (program.inputs(more_tokens, data) for _ in range(2))
        expected = [*storages(theirs), *function(*theirs)]
        try:
            actual = [*storages(ours), *run(*ours)]
        except (AssertionError, RuntimeError) as error:  # PyTorch's own wrappers fail on some inputs that overlap
            return {f"{error!r:.60}"}
        layouts = [[(each.dtype, each.shape, strides(each)) for each in tensors] for tensors in (actual, expected)]
        found = {f"layouts {layouts}"} if layouts[0] != layouts[1] else set()
        if aliasing(actual) != aliasing(expected):
            found.add(f"aliasing {aliasing(actual)} for {aliasing(expected)}")
        for at, (one, other) in enumerate(zip(actual, expected, strict=True)):
            if one.shape == other.shape and differs(one, other):
                found.add(f"the storage of input {at}" if at < len(ours) else f"result {at - len(ours)}")
        if not found:
            break
    return found


def differs(actual, expected):
    is_close = torch.isclose(actual.float(), expected.float(), rtol=1e-5, atol=2e-6, equal_nan=True)
    return is_close.logical_not().sum() > actual.numel() / 1000


@torch.no_grad()
def check(program, seen):
    function = program.fitted()
    try:
        with _report.collecting() as report:
            traced = Traced(function, program, entry.pipeline(()))
    except RuntimeError:
        try:  # PyTorch cannot trace some writes to inputs that overlap
            Traced(function, program, [])
        except RuntimeError:
            seen["unlike eager with no pass at all"] += 1
            reject()
        raise
    counts = [0, 3] if 3 in traced.token_counts_served() else [0]
    for more_tokens in counts:
        if found := differences(traced.run, function, program, more_tokens):
            if ours := found - differences(Traced(function, program, []).run, function, program, more_tokens):
                pytest.fail(f"{sorted(ours)} of {program}")
            seen["unlike eager with no pass at all"] += 1
            reject()
    seen.update(["graphs", *report.counts, *["with a miss"] * bool(report.missed), *["rerun"] * (len(counts) - 1)])
    seen["with offsets or aliases"] += program.memory != "own"
    return report.counts


@torch.no_grad()
def check_through_inductor(program, seen):
    """In fp32, since a CPU's generated code skips 16-bit roundings. Uncached, since cache keys ignore offsets."""
    program = replace(program, dtype=torch.float32, weight_dtype=torch.float32, dynamic="none")
    function = program.fitted()

    def found_with(passes):
        torch.compiler.reset()
        backend = lambda *graph: lowering.through_inductor(*graph, passes, None, {})  # noqa: E731
        return differences(torch.compile(function, backend=backend, fullgraph=True, dynamic=False), function, program)

    with _report.collecting() as report:
        found = found_with(entry.pipeline(()))
    if ours := found and found - found_with([]):
        pytest.fail(f"through Inductor, {sorted(ours)} of {program}")
    seen.update(["through Inductor", *(f"{name} through Inductor" for name in report.counts)])
    seen["unlike eager through stock Inductor"] += bool(found)


def explore(programs, count, seen):
    """Gives those in which something fused. Inputs with offsets or aliases come first."""
    fused = []

    @seed(SEED)
    @settings(SETTINGS, max_examples=count)
    @given(programs)
    def every(program):
        if check(program, seen):
            fused.append(program)

    every()
    fused.reverse()  # the first that Hypothesis draws are the simplest
    return sorted(fused, key=lambda program: program.memory == "own")


def test_rewritten_graphs_equal_eager():
    seen = Counter()
    try:
        others, writers = explore(PROGRAMS, GRAPHS, seen), explore(CACHE_PROGRAMS, GRAPHS // 5, seen)
        for program in writers[: 1 + GRAPHS // 400] + others[: 1 + GRAPHS // 1000]:
            check_through_inductor(program, seen)
    finally:
        print(dict(seen))
    assert seen["graphs"] >= GRAPHS
    assert seen["unlike eager with no pass at all"] < GRAPHS / 20
    assert min(seen[kind] for kind in ("norm_quant", "act_quant", "with a miss", "rerun")) >= GRAPHS / 20
    assert seen["with offsets or aliases"] >= GRAPHS / 5
    assert seen["rope_cache through Inductor"]


def test_a_planted_fault_is_found(monkeypatch):
    monkeypatch.setattr(edit, "insert_clone", lambda before, node: node)
    program = Program((("llama norm", 0, 0), *[("per token", 0, 0)] * 2), (5,), 64, *[torch.bfloat16] * 2, "none")
    with pytest.raises(pytest.fail.Exception, match="aliasing"):
        check(program, Counter())


def test_a_planted_write_to_a_view_is_found(monkeypatch):
    monkeypatch.setattr(walk, "starts_its_memory", lambda node: True)
    programs = explore(CACHE_PROGRAMS, 20, seen := Counter())
    with pytest.raises(pytest.fail.Exception, match="through Inductor"):  # noqa: PT012
        for program in programs:
            check_through_inductor(program, seen)


def test_a_copy_of_a_view_is_a_view_once_inductor_has_dropped_it():
    check_through_inductor(CacheProgram("offsets", "copies", "read"), seen := Counter())
    assert not seen["unlike eager through stock Inductor"]
