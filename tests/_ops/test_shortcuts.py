"""An op's recorded calls do what the op would have done."""

import pytest
import torch
from support.checks import assert_same_bits

from torchweld import ops
from torchweld._ir import shortcuts as _shortcuts


class Op:
    """Its kernel takes tensors at first, and addresses when it is replayed."""

    def __init__(self, prepare=lambda x: x):
        self.runs, self.replayed, self.prepare = 0, [], prepare
        self.shortcuts = _shortcuts.Shortcuts(self.run)

    def run(self, x, others, number):
        self.runs += 1
        output = x.new_empty(x.shape)
        arguments = (self.prepare(x), (others[0][1:], number), output)
        _shortcuts.note_launch(lambda *given: self.replayed.append(given), arguments)
        return [output.view(-1)]

    def __call__(self, *arguments, setting=None):
        return self.shortcuts(arguments, setting)


def test_the_third_call_is_replayed_on_its_own_tensors():
    op = Op(prepare=lambda x: x.t())
    for _ in range(4):
        x, other = torch.ones(2, 3), torch.ones(5)
        (output,) = op(x, [other], 7)
    assert (op.runs, output.shape) == (2, (6,))
    assert op.replayed[-1] == (x.data_ptr(), (other.data_ptr() + 4, 7), output.data_ptr())


@pytest.mark.parametrize(
    "change",
    [
        {"x": torch.ones(3, 3)},
        {"x": torch.ones(3, 2).t()},
        {"x": torch.ones(7)[1:].view(2, 3)},
        {"x": torch.ones(2, 3).int()},
        {"others": [torch.ones(5), torch.ones(5)]},
        {"number": 8},
        {"setting": "another"},
    ],
)
def test_any_difference_runs_the_op_itself(change):
    op, usual = Op(), {"x": torch.ones(2, 3), "others": [torch.ones(5)], "number": 7, "setting": None}
    for arguments in (usual, usual, usual | change):
        op(arguments["x"], arguments["others"], arguments["number"], setting=arguments["setting"])
    assert (op.runs, op.replayed) == (3, [])


@pytest.mark.parametrize("prepare", [lambda x: x + 1, lambda x, kept=torch.ones(3): kept, lambda x: x[int(x[0])]])  # noqa: B008
def test_other_work_or_other_tensors_are_never_replayed(prepare):
    op = Op(prepare)
    for _ in range(4):
        op(torch.ones(3), [torch.ones(5)], 7)
    assert (op.runs, op.replayed) == (4, [])


def test_a_tensor_that_comes_twice_is_not_recorded():
    op, x = Op(), torch.ones(5)
    for _ in range(3):
        op(x, [x], 7)
    assert op.runs == 3


@pytest.mark.gpu
def test_replays_follow_their_data_and_their_stream():
    weight = torch.rand(1024, device="cuda")
    inputs = [torch.randn(7, 1024, device="cuda") for _ in range(3)]
    first = [ops.rms_norm_dynamic_per_token_quant(x, weight, 1e-6, torch.int8) for x in inputs]
    graph, x = torch.cuda.CUDAGraph(), inputs[2].clone()
    with torch.cuda.graph(graph):
        outputs = ops.rms_norm_dynamic_per_token_quant(x, weight, 1e-6, torch.int8)
    x.copy_(inputs[0])
    graph.replay()
    for actual, expected in zip(outputs, first[0], strict=True):
        assert_same_bits(actual, expected)
