import pytest
import torch
from support.graphs import assert_like_eager, rewrite
from torch.fx.experimental.proxy_tensor import make_fx

from torchweld.passes import CleanupPass, FusionPass, NoOpEliminationPass
from torchweld.testing import find_op_nodes

aten = torch.ops.aten


def simplify(function, *args, dynamic=None):
    return rewrite(function, *args, passes=[NoOpEliminationPass()], dynamic=dynamic)


@pytest.mark.parametrize("dynamic", [False, True])
def test_chains_shrink_to_one_reshape_and_whole_slices_go(dynamic):
    def function(x):
        y = x.reshape(-1, 4, 8).reshape(-1, 32).reshape(-1, 32).reshape(-1, 8, 4)
        y = aten.slice(y, 0, 0, y.shape[0])
        return torch.slice_scatter(torch.ones_like(y), y, 0, 0, y.shape[0])

    x = torch.randn(6, 32)
    if dynamic:
        torch._dynamo.mark_dynamic(x, 0)
    result = simplify(function, x)
    assert [result.count(op) for op in (aten.view, aten.slice, aten.slice_scatter)] == [1, 0, 0]
    if dynamic:
        assert_like_eager(result.function, function, torch.randn(11, 32))
        assert len(result.graphs) == 1


def test_a_reshape_and_its_inverse_cancel():
    result = simplify(lambda x: x.view(-1, 4, 8).view(x.shape) + 1, torch.randn(6, 32), dynamic=True)
    assert result.count(aten.view) == 0


def test_a_reshape_with_another_reader_stays_for_it():
    def function(x):
        inner = x.view(3, 64)
        return inner.sum(-1), inner.view(6, 32) + 1

    assert simplify(function, torch.randn(6, 32)).count(aten.view) == 1


@pytest.mark.parametrize(
    ("function", "op"),
    [
        (lambda x: x[1:] + 1, aten.slice),
        (lambda x: x[:-1] + 1, aten.slice),
        (lambda x: x[::2] + 1, aten.slice),
        (lambda x: torch.slice_scatter(x, x[1:] * 2, 0, 1), aten.slice_scatter),
        (lambda x: torch.slice_scatter(x, x.t(), 0, 0, x.shape[0]), aten.slice_scatter),
        (lambda x: x.view(3, -1) + 1, aten.view),
    ],
)
def test_what_changes_something_stays(function, op):
    assert simplify(function, torch.randn(6, 6)).count(op) == 1


def test_sizes_that_are_equal_only_in_the_example_prove_nothing():
    def function(x, y):
        return x[: y.shape[0]] + 1

    x, y = torch.randn(8, 8), torch.randn(8)
    torch._dynamo.maybe_mark_dynamic(x, [0, 1])
    torch._dynamo.maybe_mark_dynamic(y, 0)
    result = simplify(function, x, y)
    assert result.count(aten.slice) == 1
    assert_like_eager(result.function, function, torch.randn(9, 4), torch.randn(5))


def test_an_output_that_was_a_copy_stays_one():
    def function(base, source):
        doubled = source * 2
        return (
            doubled,
            torch.slice_scatter(base, doubled, 0, 0, 4),
            torch.slice_scatter(base, source, 0, 0, 4)[1:],
        )

    assert simplify(function, torch.randn(4, 8), torch.randn(4, 8)).count(aten.slice_scatter) == 0


def test_swapping_two_inputs_in_place_still_swaps():
    def swap(a, b):
        old_a, old_b = torch.slice_scatter(b, a, 0, 0, 4), torch.slice_scatter(a, b, 0, 0, 4)
        a.copy_(old_b)
        b.copy_(old_a)
        return a + 0

    graph = make_fx(torch.func.functionalize(swap), tracing_mode="fake")(torch.zeros(4), torch.zeros(4))
    NoOpEliminationPass()(graph.graph)
    graph.recompile()
    a, b = torch.zeros(4), torch.ones(4)
    graph(a, b)
    assert (a.tolist(), b.tolist()) == ([1] * 4, [0] * 4)


@pytest.mark.parametrize("graph_pass", [NoOpEliminationPass(), FusionPass(), CleanupPass()])
def test_a_graph_that_writes_in_place_is_left_alone(graph_pass):
    def function(x):
        source = x * 2
        copy = torch.slice_scatter(x, source, 0, 0, 4)
        source.add_(1)
        return copy * source

    graph = make_fx(function, tracing_mode="fake")(torch.zeros(4)).graph
    before = str(graph)
    graph_pass(graph)
    assert str(graph) == before


def test_cleanup_erases_unread_nodes():
    graph = make_fx(lambda x: (x.sin().cos(), x + 1)[1], tracing_mode="fake")(torch.zeros(4)).graph
    assert find_op_nodes(aten.sin, graph)
    CleanupPass()(graph)
    assert [node.target for node in graph.nodes if node.op == "call_function"] == [aten.add.Tensor]
