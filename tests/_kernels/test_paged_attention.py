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
from support.processes import launched_kernels

from torchweld import _compat, _reference
from torchweld._ir import gpus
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
    "whole prompt, small heads": {"chunks": [(2200, 2200)], "padded": True, "size": 64},
    "whole prompt fp8": {"chunks": [(2200, 2200)], "padded": True, "fp8": True},
    "shared prefix": {"chunks": [(1, 1030 + row) for row in range(140)], "shared": 1024, "padded": True},
}
PERSISTENT_CASES = {
    "one prompt": {"chunks": [(1500, 1500)], "padded": True},
    "chunks with a past": {"chunks": [(1, 50), (700, 1507), (1, 300), (2, 129), (300, 300), (129, 4000)]},
    "short prompts": {"chunks": [(count, count + count % 3) for count in range(2, 70)]},
    "padded mixed": {"chunks": [(1, 9)] * 20 + [(430, 430), (470, 777)], "padded": True},
    "groups of seven": {"chunks": [(900, 1000), (333, 333)], "heads": (28, 4), "dtype": torch.float16},
    "no groups": {"chunks": [(900, 1061), (333, 333)], "heads": (24, 24), "scale": 0.3},
    "one key head": {"chunks": [(300, 421), (5, 5)], "heads": (160, 1)},
}
needs_gluon = pytest.mark.skipif(
    not (torch.cuda.is_available() and gpus.installed(torch.device("cuda")).is_measured and _compat.has_known_gluon()),
    reason="the persistent kernel needs sm_90 and Triton 3.6",
)


@pytest.fixture
def always_persistent(monkeypatch):
    """A padded step here has room for as many decode tokens as it has tokens, which leaves none to count as prompts."""
    monkeypatch.setattr("torchweld._kernels.attention.tiling.fills_persistent", lambda *_: True)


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
    paged = make_paged("cuda", **LLAMA | LARGE_CASES[name])
    check(run(AttentionOp(paged.spec))["value"], paged)


@pytest.mark.gpu
@needs_gluon
@pytest.mark.usefixtures("always_persistent")
@pytest.mark.parametrize("name", PERSISTENT_CASES)
def test_the_persistent_kernel_meets_the_contract_with_the_same_bits_each_time(name):
    paged = make_paged("cuda", **LLAMA | PERSISTENT_CASES[name])
    check(rows := run(op := AttentionOp(paged.spec))["value"], paged)
    assert "torchweld_attention_prefill_persistent" in launched_kernels(lambda: run(op))
    for _ in range(20):
        assert_same_bits(run(op)["value"], rows)


@pytest.mark.gpu
@needs_gluon
@pytest.mark.usefixtures("always_persistent")
def test_a_quantization_follows_the_persistent_kernel():
    spec = make_paged("cuda", **LLAMA | PERSISTENT_CASES["padded mixed"]).spec
    quant = EPILOGUES["group128"](spec.queries)
    expected = call(RowOp(Producer(run(AttentionOp(spec))["value"]), quant))
    assert_same_bits(run(AttentionOp(spec, quant))["codes"], expected["codes"])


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
