"""The Gated DeltaNet kernels, against the reference."""

import dataclasses
import math

import pytest
import torch
from support.calls import call, passes_opcheck
from support.checks import assert_same_bits
from support.interpreter import running_kernels
from support.recurrent import QWEN, make_gated_delta

from torchweld._ir.operands import mapped
from torchweld._ir.recurrent import LOG_ROWS, Span
from torchweld._ops.recurrent import RECURRENT

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
CASES = {
    "decode": {"chunks": [(1, 0), (1, 2), (1, 9)], "padding": 1},
    "mixed": {"chunks": [(1, 5), (2, 1), (70, 0)], "padding": 3, "spare": 1},
    "resumed": {"chunks": [(130, 7), (3, 0)], "heads": (2, 2), "sizes": (24, 40), "taps": 3, "bias": True},
    "whole_tiles": {"chunks": [(1, 1), (128, 64)], "heads": (2, 4), "sizes": (32, 128), "padding": 70},
}


@pytest.fixture
def run(kernel_device):
    def run(op):
        with running_kernels(kernel_device), pytest.MonkeyPatch.context() as patch:
            patch.delattr(type(RECURRENT), "reference")
            return call(op)["value"]

    return run


def assert_agrees(run, op):
    """Each head's output and state, by its length. A product rounds its operands, so 16 bits allow two steps.

    A decay is the difference of two sums of logarithms, which reach 250 here. fp32 allows three steps of those.
    """
    own = mapped(op, torch.clone)
    actual, expected = run(op), RECURRENT.reference(own)["value"].to(op.qkv.dtype)
    tolerance, heads = max(2 * torch.finfo(op.qkv.dtype).eps, 3 * 2**-16), op.states.shape[1]
    by_head = (each.float().unflatten(1, (heads, -1)).transpose(0, 1).flatten(1) for each in (actual, expected))
    for ours, theirs in (by_head, (op.states.flatten(2), own.states.flatten(2))):
        assert ((ours - theirs).norm(dim=-1) / theirs.norm(dim=-1)).max() <= tolerance
    assert torch.equal(actual.abs().sum(1) == 0, expected.abs().sum(1) == 0)  # the padding
    assert_same_bits(op.states[0], own.states[0])
    for first, tokens, position, slot, *_ in op.spans.tolist():
        if slot > 0 and tokens:
            assert_same_bits(
                op.conv_states[slot, (position + tokens - 1) % op.conv_states.shape[1]], op.qkv[first + tokens - 1]
            )
    return own


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [F32, BF16, F16], ids=str)
@pytest.mark.parametrize("name", CASES)
def test_outputs_and_states_are_the_references(name, dtype, run, kernel_device):
    op = make_gated_delta(kernel_device, **CASES[name], dtype=dtype)
    own = assert_agrees(run, op)
    # What the convolution has kept shows in the next token.
    chunks = [(1, position + tokens) for tokens, position in CASES[name]["chunks"]]
    following = make_gated_delta(
        kernel_device, **CASES[name] | {"chunks": chunks, "padding": 0, "spare": 0}, dtype=dtype
    )
    ours, theirs = (
        RECURRENT.reference(dataclasses.replace(following, conv_states=each.conv_states, states=own.states.clone()))
        for each in (op, own)
    )
    assert_same_bits(ours["value"], theirs["value"])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
def test_with_the_heads_of_qwen(dtype, run):
    chunks = [*((1, position) for position in range(40)), (700, 0), (65, 300), (2, 0)]
    op = make_gated_delta("cuda", chunks, **QWEN, dtype=dtype, padding=89, spare=3)
    again = mapped(op, torch.clone)
    assert_agrees(run, op)
    run(again)
    assert_same_bits(again.states, op.states)


@pytest.mark.parametrize(
    "layer", [{"sizes": (24, 40), "dtype": F32}, pytest.param(QWEN, marks=pytest.mark.gpu)], ids=["small", "qwen"]
)
def test_logged_updates_change_no_bit(layer, run, kernel_device):
    first = make_gated_delta(kernel_device, [(1, 3)], **layer)
    first.logs[1] = math.nan
    stored, logging, exact = (mapped(first, torch.clone) for _ in range(3))
    for rows in range(LOG_ROWS + 1):
        step = make_gated_delta(kernel_device, [(1, 3 + rows)], **layer)
        span = Span(0, 1, 3 + rows, 1, 0, logged=rows, defers=int(rows < LOG_ROWS))

        def on(held, spans, step=step):
            return dataclasses.replace(held, qkv=step.qkv, a=step.a, b=step.b, spans=spans)

        assert_same_bits(logging.states, first.states)
        assert_same_bits(run(on(logging, spans := step.spans.new_tensor([span]))), run(on(stored, step.spans)))
        RECURRENT.reference(on(exact, spans))
    assert_same_bits(logging.states, stored.states)
    for ours, theirs in ((logging.states, exact.states), (logging.logs[..., :-7], exact.logs[..., :-7])):
        assert (ours - theirs).norm() / theirs.norm() <= max(2 * torch.finfo(first.qkv.dtype).eps, 3 * 2**-16)


@pytest.mark.parametrize("dtype", [F32, pytest.param(BF16, marks=pytest.mark.full)], ids=str)
def test_one_key_written_in_full_again_and_again(dtype, run, kernel_device):
    """The powers of such a tile's matrix reach 1e17, though its inverse is small."""
    op = make_gated_delta(kernel_device, [(64, 4)], heads=(1, 1), dtype=dtype)
    op.qkv[:, :32], op.b[:], op.a[:] = op.qkv[0, :32].clone(), 9, -12
    op.conv_states[:, :, :32] = op.qkv[0, :32]
    assert_agrees(run, op)


def test_a_slot_starts_clean_and_no_nan_reaches_a_neighbour(run, kernel_device):
    op = make_gated_delta(kernel_device, [(1, 0), (1, 3), (5, 0), (4, 2)], heads=(1, 1), padding=2)
    expected = run(mapped(op, torch.clone))
    op.states[:], op.conv_states[:], op.qkv[11:], op.gate[11:] = (math.nan,) * 4
    op.qkv[7:11] = math.nan
    actual, clean = run(op), [0, *range(2, 7), 11, 12]
    assert_same_bits(actual[clean], expected[clean])
    assert actual[[1, *range(7, 11)]].isnan().all()


def test_the_op_is_well_registered():
    assert passes_opcheck(make_gated_delta("cpu", [(1, 3), (2, 0)]))


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("states", lambda x: x.bfloat16(), "states must be torch.float32"),
        ("states", lambda x: x.mT, "must be contiguous"),
        ("qkv", lambda x: x[:, 1:], "63 channels do not hold"),
        ("a", lambda x: x[1:], "a must have shape"),
    ],
)
def test_operands_that_do_not_fit_are_refused(name, change, message):
    op = make_gated_delta("cpu", [(2, 0)])
    with pytest.raises((TypeError, ValueError), match=message):
        call(dataclasses.replace(op, **{name: change(getattr(op, name))}))
