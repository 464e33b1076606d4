"""fp32 attention with heads of 256, on GPUs that give a program 99 KB of shared memory."""

import pytest
import torch
from support.attention import assert_within_contract, make_attention
from support.calls import call
from support.interpreter import interpret_attention, on_this_gpu

from torchweld._ir.gpus import NAMED
from torchweld._ir.specs import AttentionOp


@pytest.mark.parametrize("mask", [None, "padded"])
def test_its_smaller_tiles_meet_the_contract(mask, kernel_device):
    sizes = {"batch": 1, "heads": (2, 1), "queries": 35, "slots": 50, "size": 256}
    spec = make_attention(kernel_device, **sizes, dtype=torch.float32, mask=mask, causal=mask is None)
    with on_this_gpu(NAMED["l4"]):
        outputs = (interpret_attention if kernel_device == "cpu" else call)(AttentionOp(spec))
    assert_within_contract(outputs["value"], spec)
