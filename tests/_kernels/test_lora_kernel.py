"""The LoRA kernels against the reference and against float64, and the pass that joins their launches."""

import dataclasses

import pytest
import torch
from support.calls import call, passes_opcheck
from support.checks import assert_same_bits, relative_error
from support.graphs import OPS, rewrite
from support.interpreter import running_kernels
from support.weight_only import make_layer

import torchweld
from torchweld._compiler.backend import entry
from torchweld._hf.live import adapters
from torchweld._ir.specs import Adapter, Lora, LoraOp
from torchweld._ops.lora import LORA

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def matrices(rank, depth, channels, dtype, device):
    down, up = torch.randn(rank, depth) * depth**-0.5, torch.randn(channels, rank) * rank**-0.5
    return down.to(device, dtype), up.to(device, dtype), 1 + torch.rand(()).to(device)


def make_lora(tokens, widths, depth, rank, dtypes=(BF16, BF16), device="cpu"):
    x, *bases = (torch.randn(tokens, width).to(device, dtypes[0]) for width in (depth, *widths))
    return LoraOp(Lora(x, [Adapter(each, *matrices(rank, depth, each.shape[1], dtypes[1], device)) for each in bases]))


def run(op, device):
    with running_kernels(device), pytest.MonkeyPatch.context() as patch:
        patch.delattr(type(LORA), "reference")
        return list(call(op).values())


@pytest.mark.sweep
@pytest.mark.parametrize("dtypes", [(BF16, BF16), (BF16, FP32), (FP16, FP16), (FP32, BF16), (FP32, FP32)], ids=str)
@pytest.mark.parametrize(
    ("tokens", "widths", "depth", "rank"),
    [(1, [256, 40, 130], 4200, 8), (3, [77], 99, 3), (17, [130, 64], 128, 16), (40, [200], 64, 72)],
    ids=str,
)
def test_updates_meet_the_contract(tokens, widths, depth, rank, dtypes, kernel_device):
    op = make_lora(tokens, widths, depth, rank, dtypes, kernel_device)
    results = zip(run(op, kernel_device), LORA.reference(op).values(), op.producer.adapters, strict=True)
    for actual, reference, each in results:
        exact = each.base + op.producer.x.double() @ each.down.double().t() @ each.up.double().t() * each.scale
        assert (actual.shape, actual.dtype) == (reference.shape, reference.dtype)
        assert relative_error(actual, exact) <= 2 * relative_error(reference, exact)


def test_tokens_do_not_reach_one_another_and_any_layout_is_taken(kernel_device):
    op = make_lora(3, [40], 72, 4, device=kernel_device)
    (clean,), (adapter,) = run(op, kernel_device), op.producer.adapters
    x, base, down, up = (each.t().contiguous().t() for each in (op.producer.x, adapter.base, adapter.down, adapter.up))
    x[1] = torch.nan
    (actual,) = run(LoraOp(Lora(x, [Adapter(base, down, up, adapter.scale)])), kernel_device)
    assert_same_bits(actual[::2], clean[::2])
    assert actual[1].isnan().all()


def test_no_rows_and_tensors_that_do_not_fit(kernel_device):
    assert run(make_lora(0, [40], 72, 4, device=kernel_device), kernel_device)[0].shape == (0, 40)
    op = make_lora(3, [40], 72, 4, device=kernel_device)
    assert passes_opcheck(op)
    (adapter,) = op.producer.adapters
    for name, wrong in (("base", adapter.base[:2]), ("up", adapter.up[:, :3]), ("down", adapter.down[:, :8])):
        with pytest.raises(ValueError, match=name):
            call(LoraOp(Lora(op.producer.x, [dataclasses.replace(adapter, **{name: wrong})])))


class Projections(torch.nn.ModuleList):
    def __init__(self, ranks, device="cpu"):
        super().__init__(adapters.Lora(make_layer("int4", 24, 128, device=device)) for _ in ranks)
        for layer, rank in zip(self, ranks, strict=True):
            down, up, scale = matrices(rank, 128, 24, BF16, device)
            layer.terms = [(down, up, None, scale)]

    def forward(self, x):
        return [layer(x) for layer in self]


@pytest.mark.parametrize(("ranks", "dynamic", "launches"), [((4, 4, 4), True, 1), ((4, 2, 4, 4), False, 3)], ids=str)
def test_updates_of_one_input_and_rank_share_a_launch(ranks, dynamic, launches):
    """The fourth base layer takes a later launch, which its update must wait for."""
    result = rewrite(Projections(ranks), torch.randn(2, 3, 128).bfloat16(), passes=entry.pipeline(()), dynamic=dynamic)
    assert result.count(OPS.lora) == launches


def test_verify_checks_the_kernels(kernel_device):
    with running_kernels(kernel_device):
        result = torchweld.verify(Projections((4, 4), kernel_device), torch.randn(2, 128).to(kernel_device, BF16))
    assert (result.passed, [each.op for each in result.checks]) == (True, ["linear", "lora"])
