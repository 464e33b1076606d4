"""Attention of a packed batch over a paged cache: its kernels, on the GPU or in the interpreter, and its reference."""

import contextlib

import pytest
import torch
from support.attention import assert_within_contract
from support.calls import call
from support.cases import EPILOGUES
from support.checks import Contract, assert_same_bits
from support.interpreter import DividingLikeAGpu, interpret_attention
from support.paging import make_paged

from torchweld import _reference
from torchweld._ir.paging import WorkSizes
from torchweld._ir.specs import AttentionOp, Producer, RowOp

DECODES = [(1, 17), (1, 150), (1, 1)]
MIXED = [(20, 20), (1, 33), (135, 160), (1, 16), (2, 70)]
SHARERS = [(1, 273 + row) for row in range(32)]
SMALL = {"heads": (2, 1), "size": 32}

CASES = {
    "decode": {"chunks": DECODES},
    "padded decode": {"chunks": DECODES, "padded": True, "heads": (7, 1), "size": 80},
    "fp8 decode": {"chunks": DECODES, "fp8": True},
    "one key head": {"chunks": DECODES[:2], "heads": (24, 1)},
    "mixed": {"chunks": MIXED, "heads": (3, 1)},
    "wide heads": {"chunks": MIXED[:2], "heads": (8, 1), "size": 512},
    "padded mixed": {"chunks": MIXED, "padded": True, **SMALL},
    "mixed fp8": {"chunks": MIXED, "fp8": True, **SMALL},
    "mixed fp32": {"chunks": MIXED[:2], "dtype": torch.float32, "size": 16},
    "window and cap": {"chunks": MIXED, "window": 21, "softcap": 3.0, **SMALL},
    "shared prefix": {"chunks": [*SHARERS, (1, 9), (5, 280)], "shared": 272, **SMALL},
    "padded shared fp8": {"chunks": [*SHARERS, (1, 9)], "shared": 256, "padded": True, "fp8": True, **SMALL},
    "shared with a window": {"chunks": SHARERS, "shared": 272, "window": 30, **SMALL},
}
LLAMA = {"heads": (32, 8), "size": 128, "dtype": torch.bfloat16}
LARGE_CASES = {
    "long decode": {"chunks": [(1, 9000), (1, 40), (1, 4100)], "padded": True},
    "many decodes": {"chunks": [(1, 1 + 7 * row) for row in range(70)], "padded": True},
    "mixed": {"chunks": [(700, 1500), (1, 2000), (300, 300)]},
    "whole prompt": {"chunks": [(2200, 2200)], "padded": True},
    "whole prompt fp8": {"chunks": [(2200, 2200)], "padded": True, "fp8": True},
    "shared prefix": {"chunks": [(1, 1030 + row) for row in range(140)], "shared": 1024, "padded": True},
}


def run(op):
    return call(op) if op.producer.queries.is_cuda else interpret_attention(op)


def check(rows, paged):
    for dense, places in paged.sequences:
        assert_within_contract(rows[places].transpose(0, 1), dense)
    assert rows.isfinite().all()  # the padding too


@pytest.mark.parametrize("name", CASES)
def test_the_kernels_meet_the_contract(name, kernel_device):
    paged = make_paged(kernel_device, **CASES[name])
    assert bool(WorkSizes(*paged.spec.paging.sizes.tolist()).prefixes) == ("shared" in name)
    check(run(AttentionOp(paged.spec))["value"], paged)


@pytest.mark.gpu
@pytest.mark.parametrize("name", LARGE_CASES)
def test_a_real_models_sizes_meet_the_contract(name):
    paged = make_paged("cuda", **LARGE_CASES[name], **LLAMA)
    check(run(AttentionOp(paged.spec))["value"], paged)


@pytest.mark.parametrize("name", ["padded mixed", "window and cap", "shared prefix"])
def test_the_reference_meets_the_contract(name):
    paged = make_paged("cpu", **CASES[name], dtype=torch.float32)
    check(call(AttentionOp(paged.spec))["value"], paged)


@pytest.mark.parametrize("chunk", [(1, 17), (17, 17)])
def test_the_unused_end_of_a_page_changes_no_bit(chunk, kernel_device):
    def rows(unused):
        torch.manual_seed(0)
        return run(AttentionOp(make_paged(kernel_device, [chunk], unused=unused).spec))["value"]

    zeros = rows(0.0)
    assert zeros.abs().sum() > 0
    assert_same_bits(rows(torch.nan), zeros)
    assert_same_bits(rows(1e4), zeros)


@pytest.mark.parametrize(("chunks", "epilogue"), [(DECODES, "token"), (MIXED[:2], "token"), (MIXED[:2], "static")])
def test_a_fused_quantization_is_that_of_the_plain_rows(chunks, epilogue, kernel_device):
    spec = make_paged(kernel_device, chunks).spec
    quant, rows = EPILOGUES[epilogue](spec.queries), run(AttentionOp(spec))["value"]
    is_pytorchs = kernel_device == "cpu" and (chunks, epilogue) == (MIXED[:2], "token")  # it quantizes after the kernel
    with contextlib.nullcontext() if is_pytorchs else DividingLikeAGpu():
        expected = _reference.run(RowOp(Producer(rows), quant))
    outputs = run(AttentionOp(spec, quant))
    assert_same_bits(outputs.pop("codes"), expected["codes"])
    Contract().check(outputs, expected, rows.dtype)
