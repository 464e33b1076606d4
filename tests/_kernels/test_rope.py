"""The kernel and the op that rotate queries and keys and write to the cache."""

import copy
from dataclasses import replace

import pytest
import torch
from support import calls
from support.checks import assert_same_bits, steps_apart
from support.interpreter import running_kernels
from support.rope import make_rope, make_rotate

from torchweld._reference import rope as reference


def call(op):
    return {name: result.transpose(1, 2) for name, result in calls.call(op).items()}


def with_caches(op, outputs):
    return {**outputs, "key_cache": op.write.key_cache, "value_cache": op.write.value_cache}


@pytest.mark.parametrize(
    "case",
    [
        {},
        {"tokens": 5, "dtype": torch.float16, "heads": (3, 3), "size": 64},
        {"tokens": 2, "size": 80, "rotated": 40, "heads": (20, 10), "batch": 1},
        {"dtype": torch.float32, "size": 6, "heads": (7, 1)},
        {"wide": True, "size": 128, "heads": (32, 8), "batch": 1},
        {"halved": True, "size": 64, "fp8": True},
        {"halved": True, "tokens": 2, "size": 48, "rotated": 20},
        {"interleaved": True, "tokens": 2, "size": 48, "rotated": 20, "token_major": True},
        {"interleaved": True, "halved": True, "strided": True, "wide": True, "token_major": True},
        {"fp8": True},
        {"fp8": True, "tokens": 3, "size": 48},
    ],
    ids=str,
)
def test_ragged_heads_get_the_bits_of_eager_code(case, kernel_device):
    op = make_rope(**case, device=kernel_device)
    twin = copy.deepcopy(op)
    with running_kernels(kernel_device):
        actual, expected = with_caches(op, call(op)), with_caches(twin, reference.run(twin))
    for name, tensor in actual.items():
        assert_same_bits(tensor, expected[name])


@pytest.mark.parametrize("case", [{"size": 128}, {"tokens": 4, "size": 96, "rotated": 32, "fp8": True}], ids=str)
def test_a_norm_for_each_head_differs_only_by_the_order_of_its_sum(case, kernel_device):
    op = make_rope(**case, batch=8, normed=True, device=kernel_device)
    twin = copy.deepcopy(op)
    with running_kernels(kernel_device):
        actual, expected = with_caches(op, call(op)), with_caches(twin, reference.run(twin))
    for name, tensor in actual.items():
        assert (steps_apart(tensor, expected[name]) > 0).float().mean() < 1e-3, name
    torch.testing.assert_close(actual["queries"], expected["queries"], rtol=2**-7, atol=2**-6)


@pytest.mark.parametrize(
    "case",
    [
        {"size": 64, "heads": (16, 16), "wide": True, "batch": 1},
        {"lead_tokens": 2, "tokens": 1, "size": 24, "interleaved": True, "halved": True},
        {"lead_tokens": 1, "tokens": 2, "size": 128, "heads": (9, 9), "batch": 1, "interleaved": True, "normed": True},
    ],
    ids=str,
)
def test_with_no_cache(case, kernel_device):
    op = make_rotate(**case, device=kernel_device)
    with running_kernels(kernel_device):
        actual, expected = call(op), reference.rotate(op)
    for name, tensor in actual.items():
        assert (steps_apart(tensor, expected[name]) > 0).float().mean() <= 1e-3 * case.get("normed", 0), name
        step = 2**-7 * float(expected[name].abs().max())  # of a term, since the two may cancel
        torch.testing.assert_close(tensor, expected[name], rtol=2**-7, atol=step)


@pytest.mark.gpu
def test_with_no_cache_at_the_sizes_of_flux():
    case = {"size": 128, "heads": (24, 24), "batch": 2, "interleaved": True, "normed": True, "wide": True}
    test_with_no_cache({"lead_tokens": 512, "tokens": 4096, **case}, "cuda")


@pytest.mark.sweep
@pytest.mark.parametrize("normed", [False, True])
def test_the_ops_with_no_cache_pass_opcheck(normed, device):
    assert calls.passes_opcheck(make_rotate(2, device=device, normed=normed))


def test_leads_that_do_not_fit():
    op = make_rotate(2)
    with pytest.raises(ValueError, match="leads must have shape"):
        call(replace(op, leads=op.leads[::-1]))
    with pytest.raises(ValueError, match="cos must broadcast"):
        call(replace(op, leads=[]))


def test_negative_places_count_from_the_end(kernel_device):
    op = make_rope(device=kernel_device)
    twin = copy.deepcopy(op)
    rows, _, slots, _ = op.write.key_cache.shape
    with running_kernels(kernel_device):
        call(replace(op, write=replace(op.write, rows=op.write.rows - rows, slots=(op.write.slots - slots).int())))
    reference.run(twin)
    assert_same_bits(op.write.key_cache, twin.write.key_cache)


@pytest.mark.sweep
@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("normed", [False, True])
def test_the_ops_pass_opcheck(normed, fp8, device):
    assert calls.passes_opcheck(make_rope(tokens=2, device=device, normed=normed, fp8=fp8))


@pytest.mark.parametrize(
    ("stage", "change", "message"),
    [
        ("write", lambda write: {"slots": write.slots[:2]}, r"slots must have shape \[3\]"),
        ("write", lambda write: {"slots": write.slots.float()}, "slots must be torch.int32 or torch.int64"),
        ("write", lambda write: {"key_cache": write.key_cache.float()}, "key_cache must be torch.bfloat16"),
        ("write", lambda write: {"value_cache": write.value_cache[:, :1]}, "value_cache must have shape"),
        ("write", lambda write: {"values": write.values[:1]}, "values must have shape"),
        ("rotation", lambda rotation: {"cos": rotation.cos[:2]}, "cos must broadcast"),
        ("rotation", lambda rotation: {"sin": rotation.sin[..., :8]}, "sin must broadcast"),
    ],
)
def test_bad_operands(stage, change, message):
    op = make_rope()
    with pytest.raises((TypeError, ValueError), match=message):
        call(replace(op, **{stage: replace(getattr(op, stage), **change(getattr(op, stage)))}))
