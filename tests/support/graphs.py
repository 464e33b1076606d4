"""Runs passes on the graph that Inductor would get, without building C++."""

from dataclasses import dataclass

import torch
from torch.utils._pytree import tree_leaves

from support.checks import Contract, assert_same_bits
from torchweld._compiler import report as _report
from torchweld._compiler.backend import lowering
from torchweld.passes import CleanupPass, FusionPass, NoOpEliminationPass
from torchweld.testing import find_op_nodes

OPS = torch.ops.torchweld


@dataclass
class Rewritten:
    function: object = None
    graphs: list = None
    report: object = None

    def count(self, op):
        return len(find_op_nodes(op, self.graphs[-1]))

    @property
    def fused(self):
        return [remark.reason for remark in self.report.fused]

    @property
    def missed(self):
        """With the misses that are expected."""
        return " | ".join(remark.reason for remark in self.report.missed + self.report.expected)


def rewrite(function, *args, passes=None, dynamic=None, check=None):
    """Compiles `function` and checks it against eager, by default to the bit."""
    result = Rewritten(graphs=[])
    passes = [*(passes or [NoOpEliminationPass(), FusionPass(), CleanupPass()]), result.graphs.append]
    result.function = torch.compile(
        function, backend=lambda *graph: lowering.directly(*graph, passes), dynamic=dynamic, fullgraph=True
    )
    with _report.collecting() as result.report:
        (check or assert_like_eager)(result.function, function, *args)
    return result


@torch.no_grad()
def assert_like_eager(compiled, eager, *args):
    """Equal bits, strides and aliasing. On a CPU a fused op runs as its reference, so nothing may differ."""
    actual, expected = tree_leaves(compiled(*args)), tree_leaves(eager(*args))
    for one, other in zip(actual, expected, strict=True):
        assert_same_bits(one, other)
        assert strides(one) == strides(other)
    assert aliasing([*tree_leaves(args), *actual]) == aliasing([*tree_leaves(args), *expected])


@torch.no_grad()
def assert_meets_contract(compiled, eager, *args, fewest_codes=100_000):
    """For a function that returns a dict of a row op's outputs."""
    actual, expected = compiled(*args), eager(*args)
    assert {name: strides(each) for name, each in actual.items()} == {n: strides(e) for n, e in expected.items()}
    with Contract(fewest_codes) as contract:
        contract.check(actual, expected, args[0].dtype)


def strides(tensor):
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def aliasing(tensors):
    storages = [tensor.untyped_storage().data_ptr() for tensor in tensors if isinstance(tensor, torch.Tensor)]
    return [storages.index(storage) for storage in storages]


def rewrites(report):
    """The report's counts that are the same on every device."""
    return {name: count for name, count in report.counts.items() if name != "dependent_launch"}


def in_layers(layers, *others):
    """The counts for a quantized Llama. Each of the `others` comes once in a layer."""
    each = {"norm_quant": 2, "act_quant": 1, "matmul": 7, "matmul_group": 2, "matmul_act": 1} | dict.fromkeys(others, 1)
    return {name: count * layers for name, count in each.items()}
