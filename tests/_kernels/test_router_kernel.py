"""The router kernel, against the reference."""

import contextlib
import dataclasses
import math

import pytest
import torch
from support.calls import call, passes_opcheck
from support.checks import assert_same_bits
from support.interpreter import INTERPRETED, exact_arithmetic, on_this_gpu

from torchweld._ir.specs import Groups, RouterOp
from torchweld._ir.steps import parse
from torchweld._ops.router import ROUTER

F32, BF16 = torch.float32, torch.bfloat16
GROUPED = {"normalize": "sum", "sum_steps": parse("add 1e-20"), "steps": parse("mul 2.5")}
ROUTERS = {
    "softmax": lambda x: RouterOp(x, 8, "softmax", F32, BF16, normalize="sum", steps=parse("bfloat16")),
    "softmax_after": lambda x: RouterOp(x, 4, None, BF16, BF16, normalize="softmax", steps=parse("bfloat16")),
    "sigmoid": lambda x: RouterOp(x, 1, "sigmoid", BF16, BF16),
    "groups": lambda x: RouterOp(x, 6, "sigmoid", F32, F32, x[0].float() / 4, Groups(3, 2, 2, -math.inf), **GROUPED),
    "groups_by_best": lambda x: RouterOp(x, 3, "softmax", F32, F32, None, Groups(6, 2, 1, 0.0)),
}


@pytest.fixture
def run(kernel_device):
    def run(op):
        with contextlib.ExitStack() as stack:
            if kernel_device == "cpu":
                stack.enter_context(on_this_gpu(INTERPRETED))
                stack.enter_context(exact_arithmetic())
            stack.enter_context(pytest.MonkeyPatch.context()).delattr(type(ROUTER), "reference")
            return call(op)

    return run


def assert_agrees(actual, op):
    expected = ROUTER.reference(op)
    assert torch.equal(actual["chosen"], expected["chosen"])
    step = max(torch.finfo(op.dtype).eps, 1e-5)
    torch.testing.assert_close(actual["weights"], expected["weights"], rtol=step, atol=0, equal_nan=True)


@pytest.mark.sweep
@pytest.mark.parametrize("experts", [24, 96, 384])
@pytest.mark.parametrize("name", ROUTERS)
def test_choices_and_weights_are_the_references(name, experts, run, kernel_device):
    op = ROUTERS[name](torch.randn(4, experts + 1).to(kernel_device, BF16)[:, 1:])
    assert_agrees(run(op), op)


@pytest.mark.parametrize("name", ROUTERS)
def test_rows_that_are_not_finite_name_real_experts_and_reach_no_other(name, run, kernel_device):
    op = ROUTERS[name](torch.randn(5, 24).to(kernel_device, BF16))
    op.logits[1], op.logits[2], op.logits[3, 7], op.logits[4, 1:] = math.nan, -math.inf, math.nan, -math.inf
    assert_agrees(run(op), op)


@pytest.mark.parametrize("rows", [1, pytest.param(257, marks=pytest.mark.full)])
@pytest.mark.parametrize("function", [None, "softmax", "sigmoid"])
def test_ties_go_to_the_lower_index(function, rows, run, kernel_device):
    op = RouterOp(torch.zeros(rows, 8, device=kernel_device), 2, function, F32, F32, normalize="softmax")
    op.logits[:, 0] = -0.0
    for result in (run(op), ROUTER.reference(op)):
        assert result["chosen"].tolist() == [[0, 1]] * rows
        assert_same_bits(result["weights"], torch.full((rows, 2), 0.5, device=kernel_device))


def test_no_rows(run, kernel_device):
    result = run(ROUTERS["softmax"](torch.zeros(0, 8, device=kernel_device)))
    assert [each.shape for each in result.values()] == [(0, 8)] * 2


def test_the_op_is_well_registered():
    assert passes_opcheck(ROUTERS["groups"](torch.randn(3, 12)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"choices": 13}, "cannot make 13 choices"),
        ({"bias": torch.zeros(3)}, "bias must have shape"),
        ({"groups": Groups(5, 1, 1, 0.0)}, "12 experts do not form"),
        ({"function": "tanh"}, "cannot score with 'tanh'"),
    ],
)
def test_operands_that_do_not_fit_are_refused(change, message):
    with pytest.raises(ValueError, match=message):
        call(dataclasses.replace(ROUTERS["groups"](torch.randn(3, 12)), **change))
