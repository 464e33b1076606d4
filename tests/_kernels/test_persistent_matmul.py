"""The FP8 matmul kernel for many tokens. Gluon has no interpreter, so a CPU can only build it."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import pytest
import torch
from support import calls
from support.cases import EPILOGUES
from support.checks import assert_same_bits, relative_error
from support.matmul import FP8, check_activation, exact_products, make_matmul, run_guarded
from support.processes import launched_kernels

from torchweld import _compat
from torchweld._ir.gpus import installed
from torchweld._ir.specs import Activate, MatmulOp, RowOp
from torchweld._kernels.matmul import tiling
from torchweld._kernels.matmul.plan import MatmulKernel

pytestmark = pytest.mark.gpu

BLOCKS = [None, [128, 128]]


@pytest.fixture(autouse=True)
def gpu(fresh_plans):
    gpu = installed(torch.device("cuda"))
    if not (gpu.is_measured and _compat.has_known_gluon()):
        pytest.skip("needs sm_90 and Triton 3.6")
    return gpu


@pytest.fixture(params=tiling.PERSISTENT, ids=lambda each: f"{each.tokens}x{each.columns}")
def each_tiling(request):
    """With enough tokens, a second launch takes the last 50."""

    def choose(tokens, *_):
        return [(request.param, count) for count in ([tokens - 50, 50] if tokens > 2000 else [tokens])]

    with mock.patch.object(tiling, "choose_persistent", choose):
        yield


@pytest.mark.parametrize("block", BLOCKS, ids=str)
@pytest.mark.parametrize(
    ("tokens", "widths", "depth", "dtype", "flags"),
    [
        (257, [8], 16, torch.float16, {}),
        (33, [200, 64], 4608, torch.bfloat16, {}),
        (100, [520], 1536, torch.bfloat16, {"biased": True}),
        (700, [264, 128, 40, 1000], 1168, torch.bfloat16, {"biased": True}),
        (2307, [1536, 200], 384, torch.float16, {"static": True}),
    ],
    ids=str,
)
def test_ragged_products_have_the_bits_of_the_other_kernel(
    tokens, widths, depth, dtype, flags, block, each_tiling, gpu
):
    """Batch invariance rests on that. With three programs, each goes round its ring through many tiles."""
    from torchweld._kernels.matmul.persistent_plan import PersistentKernel

    spec = make_matmul(tokens, widths, depth, FP8, block, dtype, "cuda", **flags)
    others, exacts = run_guarded(MatmulKernel, spec, gpu, warm_up=True, batch_invariant=True), exact_products(spec)
    for programs in (gpu.multiprocessors, 3):
        products = run_guarded(PersistentKernel, spec, gpu._replace(multiprocessors=programs), warm_up=True)
        for product, other, exact in zip(products, others, exacts, strict=True):
            assert relative_error(product, exact) < max(torch.finfo(dtype).eps, 1e-3)
            assert_same_bits(product, other)


@pytest.mark.parametrize("block", BLOCKS, ids=str)
@pytest.mark.parametrize(
    ("function", "gated", "epilogue", "tokens", "width", "store_value"),
    [
        ("silu", True, "token", 500, 4096, False),
        ("silu", True, "group128", 300, 384, True),
        ("gelu", True, "static", 513, 200, False),
        ("gelu_tanh", False, "token", 1100, 4104, True),
        ("relu2", True, "int8_token", 129, 72, False),
    ],
)
def test_an_activation_is_that_of_the_products(function, gated, epilogue, tokens, width, store_value, block):
    spec = make_matmul(tokens, [width] * (1 + gated), 2048, FP8, block, device="cuda", biased=True)
    op = check_activation(spec, function, epilogue, store_value)
    assert f"torchweld_matmul{'_act' * gated}_persistent" in launched_kernels(lambda: calls.call(op))


@pytest.mark.parametrize("block", BLOCKS, ids=str)
def test_each_tiling_activates_with_the_bits_of_the_row_kernel(block, each_tiling):
    spec = make_matmul(384, [8448] * 2, 2048, FP8, block, device="cuda", biased=True)
    silu = Activate("silu", torch.float32, torch.bfloat16, torch.bfloat16)
    fused, products = MatmulOp(spec, silu, EPILOGUES["group128"](spec.codes)), calls.call(MatmulOp(spec)).values()
    assert "torchweld_matmul_act_persistent" in launched_kernels(lambda: calls.call(fused))
    for name, expected in calls.call(RowOp(silu.of(*products), fused.epilogue)).items():
        assert_same_bits(calls.call(fused)[name], expected)


@pytest.mark.parametrize(("tokens", "width"), [(33, 1536), (64, 3200), (64, 8448), (100, 8448)])
def test_blocks_take_it_from_33_tokens(tokens, width):
    spec = make_matmul(tokens, [width] * 2, 2048, FP8, [128, 128], device="cuda")
    op = check_activation(spec, "silu", "group128", store_value=True)
    assert launched_kernels(lambda: calls.call(op)) == ["torchweld_matmul_act_persistent", "torchweld_quantize"]
    fewer = MatmulOp(replace(spec, codes=spec.codes[:32], scale=spec.scale[:32]))
    assert launched_kernels(lambda: calls.call(fewer)) == ["torchweld_matmul"]


def test_the_layout_of_block_scales_changes_no_bit(each_tiling):
    spec = make_matmul(300, [256], 1024, FP8, [128, 128], device="cuda")
    for scale in spec.scale.t().contiguous().t(), spec.scale[:, :1], spec.scale[:1]:
        both = (replace(spec, scale=each) for each in (scale, scale.expand(300, 8).contiguous()))
        assert_same_bits(*(calls.call(MatmulOp(each))["product0"] for each in both))


def test_operands_in_other_layouts_are_copied():
    spec = make_matmul(300, [256], 512, device="cuda")
    shifted = torch.cat([spec.codes.new_zeros(1), spec.codes.flatten()])[1:].view_as(spec.codes)
    odd = replace(spec, codes=shifted, weights=[spec.weights[0].contiguous()], scale=spec.scale.repeat(1, 2)[:, :1])
    assert_same_bits(*(calls.call(MatmulOp(each))["product0"] for each in (odd, spec)))


def test_it_may_be_a_new_threads_first_use_of_the_gpu():
    op = MatmulOp(make_matmul(300, [256], 512, device="cuda"))
    expected = calls.call(op)["product0"].clone()
    with ThreadPoolExecutor(1) as pool:
        assert_same_bits(pool.submit(calls.call, op).result()["product0"], expected)


@pytest.mark.parametrize("block", BLOCKS, ids=str)
def test_later_launches_follow_their_tensors_and_their_token_count(block):
    """A launcher keeps its tensor maps. Fewer tokens at the same addresses need other ones."""
    specs = [make_matmul(300, [256, 128], 512, FP8, block, device="cuda") for _ in range(2)]
    specs[1].codes.view(torch.uint8).copy_(specs[0].codes.view(torch.uint8).flip(0))
    for _, spec, tokens in itertools.product(range(2), specs, (290, 300, 291)):
        part = replace(spec, codes=spec.codes[:tokens], scale=spec.scale[:tokens])
        for actual, expected in zip(calls.call(MatmulOp(part)).values(), exact_products(part), strict=True):
            assert relative_error(actual, expected) < torch.finfo(torch.bfloat16).eps
    assert set(launched_kernels(lambda: calls.call(MatmulOp(part)))) == {"torchweld_matmul_persistent"}


def test_a_nan_spoils_its_own_token_alone():
    spec = make_matmul(300, [128], 512, device="cuda")
    spec.codes.view(torch.uint8)[257, 5] = 0x7F
    assert calls.call(MatmulOp(spec))["product0"].isnan().sum(1).tolist() == [0] * 257 + [128] + [0] * 42
