"""Attention over paged latents: its kernels, on the GPU or in the interpreter, and its reference."""

import pytest
import torch
import torch.nn.functional as F
from support.attention import assert_within_contract
from support.calls import call
from support.interpreter import interpret_attention
from support.paging import make_latent

from torchweld._ir.specs import AttentionOp

DECODES, MIXED = [(1, 17), (1, 150), (1, 1)], [(20, 20), (1, 33), (9, 70)]
CASES = {
    "decode": {"chunks": DECODES, "padded": True},
    "mixed fp8": {"chunks": MIXED, "fp8": True, "dtype": torch.bfloat16},
    "more heads than rows": {"chunks": DECODES, "heads": 20, "latent_size": 40, "rotary_size": 8},
    "fp32": {"chunks": MIXED, "dtype": torch.float32},
    "shared prefix": {"chunks": [(1, 273 + row) for row in range(32)], "shared": 272, "heads": 2},
}
DEEPSEEK = {"latent_size": 512, "rotary_size": 64, "dtype": torch.bfloat16}
LARGE_CASES = {
    "16 heads": {"chunks": [(1, 4096), (1, 40), (1, 1100)], "padded": True, "heads": 16},
    "20 heads, some splits idle": {"chunks": [(1, 1), (1, 64), (1, 65), (1, 9000)], "padded": True, "heads": 20},
    "32 heads, no splits": {"chunks": [(1, 1 + 3 * row) for row in range(140)], "padded": True, "heads": 32},
    "5 heads in fp16": {"chunks": [(1, 700)], "heads": 5, "latent_size": 256, "dtype": torch.float16},
    "shared prefix": {"chunks": [(1, 273 + row) for row in range(32)], "shared": 272, "heads": 20},
    "128 heads": {"chunks": [(1, 1 + 37 * row) for row in range(20)], "heads": 128},
    "mixed": {"chunks": [(300, 900), (1, 2000), (130, 130)], "heads": 20},
    "mixed fp8": {"chunks": [(300, 900), (1, 2000)], "heads": 16, "fp8": True},
}


def check(run, paged):
    spec = paged.spec
    rows = run(AttentionOp(spec))["value"]
    assert rows.isfinite().all()
    widened = F.pad(rows.unflatten(2, (spec.queries.shape[1], -1)), (0, spec.keys.shape[3])).flatten(2)
    for dense, places in paged.sequences:
        assert_within_contract(widened[places].transpose(0, 1), dense)


@pytest.mark.sweep(name=["decode", "mixed fp8"])
@pytest.mark.parametrize("name", CASES)
def test_the_kernels_meet_the_contract(name, kernel_device):
    check(call if kernel_device == "cuda" else interpret_attention, make_latent(kernel_device, **CASES[name]))


@pytest.mark.gpu
@pytest.mark.parametrize("name", LARGE_CASES)
def test_deepseeks_sizes_meet_the_contract(name):
    check(call, make_latent("cuda", **DEEPSEEK | LARGE_CASES[name]))


@pytest.mark.parametrize("fp8", [False, True])
def test_the_reference_meets_the_contract(fp8):
    check(call, make_latent("cpu", MIXED, fp8=fp8, dtype=torch.float32))


def test_a_cached_part_and_a_new_one_are_weighed_alike(kernel_device):
    """Eight cached latents of 1, a new one of 0, and equal scores."""
    spec = make_latent(kernel_device, [(1, 9)]).spec
    spec.queries.zero_()
    spec.values[1, 0, :8], spec.values[1, 0, 8] = 1, 0
    rows = (call if kernel_device == "cuda" else interpret_attention)(AttentionOp(spec))["value"]
    assert torch.equal(rows, torch.full_like(rows, 8 / 9))
