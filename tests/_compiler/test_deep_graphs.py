"""Inductor prints an op's result with all the ops behind it, once for each path, and fused graphs have many paths."""

import pytest
import torch
from support.cases import activations, norm_weight
from support.checks import assert_same_bits
from torch._inductor import config, ir, lowering

from torchweld import ops

LAYERS = 32


@pytest.fixture
def new_op(monkeypatch):
    """One that Inductor has not met. Printing a result fails at once, where it would take years."""
    for name in "__str__", "__repr__":
        monkeypatch.setattr(ir.ExternKernel, name, lambda node: pytest.fail("Inductor printed a graph", pytrace=False))
    with torch.library._scoped_library("deep_graphs", "FRAGMENT") as library, config.patch(force_disable_caches=True):
        library.define("negate(Tensor x, Tensor[] others, *, Tensor named) -> Tensor")
        library.impl("negate", lambda x, others, *, named: -x, "CompositeExplicitAutograd")
        op = torch.ops.deep_graphs.negate.default
        yield op
        lowering.lowerings.pop(op, None)


def ending_in(op):
    def function(x, residual, weight):
        for _ in range(LAYERS):
            x, residual = ops.rms_norm(x, weight, 1e-5, residual=residual)
        return op(x, [residual + 1], named=residual)

    return function, (activations(3, 64), activations(3, 64), norm_weight(64))


def test_an_op_that_first_occurs_after_many_layers_compiles(new_op):
    function, inputs = ending_in(new_op)
    assert_same_bits(torch.compile(function, backend="torchweld", fullgraph=True)(*inputs), function(*inputs))


def test_an_error_after_many_layers_names_its_cause_and_its_op(new_op):
    def refuse(*args, **kwargs):
        raise ValueError("no lowering for this")

    lowering.lowerings[new_op] = refuse
    function, inputs = ending_in(new_op)
    with pytest.raises(
        Exception, match=r"no lowering for this\s+target: deep_graphs.negate.*\s+args\[0\]: torch.bfloat16\[3, 64\]"
    ):
        torch.compile(function, backend="torchweld", fullgraph=True)(*inputs)
