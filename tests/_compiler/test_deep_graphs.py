"""Inductor prints an op's result with all the ops behind it, once for each path, and fused graphs have many paths."""

import itertools
import logging

import pytest
import torch
from support.cases import activations, norm_weight
from support.checks import assert_same_bits
from torch._inductor import config, ir, lowering

from torchweld import ops

LAYERS = 32


@pytest.fixture(autouse=True)
def _bounded_printing(monkeypatch):
    """Fails soon, where printing would take years."""
    count, join = itertools.count(), ir.IRNode.str_helper

    def counted(*args, **kwargs):
        if next(count) > 20 * LAYERS:
            pytest.fail("Inductor printed the graph behind an op", pytrace=False)
        return join(*args, **kwargs)

    monkeypatch.setattr(ir.IRNode, "str_helper", counted)
    with config.patch(force_disable_caches=True):
        yield


@pytest.fixture
def new_op():
    """One that Inductor has not met."""
    with torch.library._scoped_library("deep_graphs", "FRAGMENT") as library:
        library.define("negate(Tensor x) -> Tensor")
        library.impl("negate", torch.neg, "CompositeExplicitAutograd")
        yield (op := torch.ops.deep_graphs.negate.default)
        lowering.lowerings.pop(op, None)


def compile_and_check(last_op):
    def function(x, residual, weight):
        for _ in range(LAYERS):
            x, residual = ops.rms_norm(x, weight, 1e-5, residual=residual)
        return last_op(x)

    inputs = activations(3, 64), activations(3, 64), norm_weight(64)
    assert_same_bits(torch.compile(function, backend="torchweld", fullgraph=True)(*inputs), function(*inputs))


def test_an_op_that_first_occurs_after_many_layers_compiles(new_op):
    compile_and_check(new_op)


def test_many_layers_compile_with_inductors_debug_log(caplog):
    with caplog.at_level(logging.DEBUG, "torch._inductor.scheduler"):
        compile_and_check(torch.clone)


def test_an_error_after_many_layers_names_its_cause_and_its_op(new_op):
    def refuse(x):
        raise ValueError("no lowering for this")

    lowering.lowerings[new_op] = refuse
    with pytest.raises(Exception, match=r"no lowering for this\s+target: deep_graphs.negate"):
        compile_and_check(new_op)
