"""The kernel and the op that rotate queries and keys and write to the cache."""

import copy
from dataclasses import replace

import pytest
import torch
from support import calls
from support.checks import assert_same_bits, steps_apart
from support.interpreter import running_kernels
from support.rope import make_rope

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
