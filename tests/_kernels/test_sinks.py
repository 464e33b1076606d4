"""Attention with sinks, on a dense and on a paged cache: the kernels and the reference."""

import dataclasses

import pytest
import torch
from support.attention import assert_within_contract, exact, make_attention
from support.calls import call
from support.cases import EPILOGUES
from support.checks import assert_same_bits, relative_error
from support.interpreter import DividingLikeAGpu, interpret_attention
from support.paging import make_paged

from torchweld import _reference
from torchweld._ir.paging import WorkSizes
from torchweld._ir.specs import Attention, AttentionOp, Producer, RowOp
from torchweld._kernels.attention import tiling

SMALL = {"heads": (2, 1), "size": 32}
GPT_OSS = {"heads": (64, 8), "size": 64, "dtype": torch.bfloat16}
SHARERS = [(1, 273 + row) for row in range(32)]

DENSE = {
    "one split": {"lengths": [0, 1, 60], "slots": 60},
    "splits": {"lengths": [0, 70, 300], "slots": 300},
    "fp8 splits": {"lengths": [300], "slots": 300, "fp8": True},
    "window and cap": {"lengths": [3, 150], "window": 40, "softcap": 3.0, "scale": 0.2},
    "prefill": {"queries": 100, "slots": 100, "batch": 1, "heads": (3, 1)},
    "prefill after a long past": {"lengths": [1000], "slots": 1030, "queries": 35, **SMALL},
    "mask": {"mask": "padded", "causal": False, "queries": 135, **SMALL},
    "bias fp32": {"mask": "bias", "causal": False, "dtype": torch.float32, "size": 16},
}
PAGED = {
    "decode": {"chunks": [(1, 17), (1, 300), (1, 1)], "padded": True},
    "mixed fp8 window": {"chunks": [(20, 20), (1, 33), (135, 160)], "fp8": True, "window": 21, **SMALL},
    "shared prefix": {"chunks": [*SHARERS, (1, 9), (5, 280)], "shared": 272, **SMALL},
    "padded shared fp8": {"chunks": [*SHARERS, (1, 9)], "shared": 256, "padded": True, "fp8": True, **SMALL},
}
LARGE_PAGED = {
    "long decode": {"chunks": [(1, 9000), (1, 40), (1, 4100)], "padded": True},
    "many fp8 decodes": {"chunks": [(1, 1 + 25 * row) for row in range(20)], "padded": True, "fp8": True},
    "mixed window": {"chunks": [(700, 1500), (1, 2000), (300, 300)], "window": 128},
    "whole prompt": {"chunks": [(2200, 2200)], "padded": True},
}


def run(op):
    return call(op) if op.producer.queries.is_cuda else interpret_attention(op)


def rows_of(spec):
    return run(AttentionOp(spec))["value"]


def check(rows, paged):
    for dense, places in paged.sequences:
        assert_within_contract(rows[places].transpose(0, 1), dense)
    assert rows.isfinite().all()  # the padding too


@pytest.mark.sweep(name=["splits", "window and cap", "prefill", "bias fp32"])
@pytest.mark.parametrize("name", DENSE)
def test_a_dense_cache_meets_the_contract(name, kernel_device):
    spec = make_attention(kernel_device, **DENSE[name], sinks=True)
    assert relative_error(exact(dataclasses.replace(spec, sinks=None)), exact(spec)) > 0.1
    assert_within_contract(rows_of(spec), spec)
    if spec.key_scale is None:  # or else it rounds what it dequantizes
        assert_within_contract(_reference.attention.attend(spec), spec)


@pytest.mark.sweep(name=list(PAGED)[:3])
@pytest.mark.parametrize("name", PAGED)
def test_a_paged_cache_meets_the_contract(name, kernel_device):
    heads = {"heads": (16, 2)} if kernel_device == "cuda" else {}  # the interpreter has time only for a few
    paged = make_paged(kernel_device, **PAGED[name] | heads, sinks=True)
    assert bool(WorkSizes(*paged.spec.paging.sizes.tolist()).prefixes) == ("shared" in name)
    check(rows_of(paged.spec), paged)


@pytest.mark.gpu
@pytest.mark.parametrize("name", LARGE_PAGED)
def test_a_paged_cache_at_a_real_models_sizes(name):
    paged = make_paged("cuda", **LARGE_PAGED[name], **GPT_OSS, sinks=True)
    check(rows_of(paged.spec), paged)


@pytest.mark.gpu
@pytest.mark.parametrize("case", [{"lengths": [9000, 3], "slots": 9000}, {"queries": 2048, "slots": 2048}], ids=str)
def test_a_dense_cache_at_a_real_models_sizes(case):
    """Without sinks, cuDNN would take the second."""
    spec = make_attention("cuda", **case, **GPT_OSS, batch=1, sinks=True)
    assert_within_contract(rows_of(spec), spec)


@pytest.mark.parametrize("splits", [1, 8])
@pytest.mark.parametrize("is_paged", [False, True])
@pytest.mark.usefixtures("fresh_plans")
def test_a_sink_counts_once(is_paged, splits, kernel_device, monkeypatch):
    """Seven other splits would each add the sink again, whether they see a slot or not."""
    monkeypatch.setattr(tiling, "choose", lambda *_: tiling.Tiling(16, 32, 4, 2, None, splits, splits))
    case = {"window": 8, "dtype": torch.float32, "sinks": True, **SMALL}
    if is_paged:
        spec = make_paged(kernel_device, [(1, 100)], **case).spec
    else:
        spec = make_attention(kernel_device, batch=1, slots=100, **case)
    spec.queries.zero_(), spec.sinks.zero_(), spec.keys.fill_(1), spec.values.fill_(1)
    for rows in (rows_of(spec), call(AttentionOp(spec))["value"]):
        torch.testing.assert_close(rows, torch.full_like(rows, 8 / 9), rtol=1e-6, atol=0)


def test_sinks_at_the_extremes(kernel_device):
    spec = make_attention(kernel_device, lengths=[0, 300], slots=300, heads=(4, 1), size=32)
    sinks = torch.tensor([-torch.inf, -1e4, 1e4, torch.nan], device=kernel_device)  # wider than the queries
    plain, spec = rows_of(spec).unflatten(-1, (4, -1)), dataclasses.replace(spec, sinks=sinks)
    for rows in (rows_of(spec), _reference.attention.attend(spec)):
        empty, heads = rows.unflatten(-1, (4, -1))[:, 0]
        assert relative_error(heads[:2], plain[1, 0, :2]) < 2**-10
        assert not empty[:3].any()
        assert not heads[2].any()
        assert heads[3].isnan().all()


@pytest.mark.parametrize(("name", "quantizer"), [("fp8 splits", "token"), ("one split", "static")])
def test_an_epilogue_changes_no_bit(name, quantizer, kernel_device):
    spec = make_attention(kernel_device, **DENSE[name], sinks=True)
    quant, rows = EPILOGUES[quantizer](spec.queries), rows_of(spec)
    with DividingLikeAGpu():
        expected = _reference.run(RowOp(Producer(rows), quant))
    outputs = run(AttentionOp(spec, quant, store_value=True))
    assert_same_bits(outputs["value"], rows)
    assert_same_bits(outputs["codes"], expected["codes"])


@pytest.mark.parametrize(
    ("sinks", "message"),
    [(torch.ones(2), r"sinks must have shape \[4\]"), (torch.ones(4).int(), "sinks must be torch.float16 or")],
)
def test_bad_sinks(sinks, message):
    keys = torch.ones(1, 2, 9, 16)
    with pytest.raises((TypeError, ValueError), match=message):
        call(AttentionOp(Attention(torch.ones(1, 4, 1, 16), keys, keys, sinks=sinks)))
