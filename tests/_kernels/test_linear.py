"""The linear kernel and the one that unpacks, in every format, against the reference and against float64."""

import contextlib
import dataclasses

import pytest
import torch
from support.calls import call
from support.checks import assert_same_bits, relative_error, steps_apart
from support.interpreter import INTERPRETED, exact_arithmetic, on_this_gpu
from support.weight_only import FORMATS, exact_products, make_layer, make_linear

from torchweld._ir.gpus import NAMED
from torchweld._ir.specs import Activate, Linear, LinearOp, Weight
from torchweld._kernels.linear import tiling
from torchweld._ops import linear_family
from torchweld._ops.linear_family import LINEAR
from torchweld._reference import weights

HALVES = [torch.bfloat16, torch.float16]


@pytest.fixture
def run(kernel_device):
    """Calls an op on its kernels. With more multiprocessors the interpreter has more and smaller tiles."""

    def run(op, multiprocessors=1):
        with contextlib.ExitStack() as stack:
            if kernel_device == "cpu":
                stack.enter_context(
                    on_this_gpu(INTERPRETED._replace(multiprocessors=multiprocessors, shared_bytes=227 << 10))
                )
                stack.enter_context(exact_arithmetic())
            stack.enter_context(pytest.MonkeyPatch.context()).delattr(type(LINEAR), "reference")
            return list(call(op).values())

    return run


@pytest.fixture
def unpacking(monkeypatch, fresh_plans):
    monkeypatch.setattr(linear_family, "most_tokens", lambda *_: 0)


def assert_meets_contract(products, spec):
    references = LINEAR.reference(LinearOp(spec)).values()
    for actual, reference, exact in zip(products, references, exact_products(spec), strict=True):
        assert (actual.shape, actual.dtype) == (reference.shape, reference.dtype)
        assert relative_error(actual, exact) <= 2 * relative_error(reference, exact)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("name", FORMATS)
def test_every_code_in_every_place_has_its_value(name, dtype, run, kernel_device):
    """Rows of the identity pick the weight's values. A scale that is applied to sums may differ by a rounding."""
    spec = make_linear(name, 1, [64], 128, dtype, kernel_device)
    spec = dataclasses.replace(spec, x=torch.eye(128, dtype=dtype, device=kernel_device))
    (actual,), expected = run(LinearOp(spec)), weights.values(spec, spec.weights[0]).t()
    assert steps_apart(actual + 0, expected + 0).max() <= (name == "nvfp4")


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [*HALVES, torch.float32], ids=str)
@pytest.mark.parametrize("name", FORMATS)
def test_unpacking_gives_the_reference_values(name, dtype, run, unpacking, kernel_device):
    spec = make_linear(name, 1, [35], 328, dtype, kernel_device)
    spec = dataclasses.replace(spec, x=torch.eye(328, dtype=dtype, device=kernel_device))
    assert torch.equal(run(LinearOp(spec))[0], weights.values(spec, spec.weights[0]).t())


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize(
    ("tokens", "widths", "depth"),
    [(1, [32], 2048), (3, [21, 5, 40], 1160), (9, [70], 640), (17, [64, 16], 99), (70, [33], 512), (5, [200], 16)],
    ids=str,
)
@pytest.mark.parametrize("name", [*FORMATS, None])
def test_ragged_products_meet_the_contract(name, tokens, widths, depth, dtype, run, kernel_device):
    spec = make_linear(name, tokens, widths, depth, dtype, kernel_device, biased=tokens % 2)
    assert_meets_contract(run(LinearOp(spec), 4), spec)


@pytest.mark.sweep
@pytest.mark.parametrize("depth", [1024, 1160])
@pytest.mark.parametrize("name", [*FORMATS, None])
def test_every_format_folds(name, depth, run, kernel_device):
    spec = make_linear(name, 4, [13], depth, device=kernel_device)
    assert_meets_contract(run(LinearOp(spec)), spec)


@pytest.mark.sweep
@pytest.mark.parametrize("folds", [1, 2])
@pytest.mark.parametrize("name", [*FORMATS, None])
def test_every_format_splits_its_depth(name, folds, run, monkeypatch, fresh_plans, kernel_device):
    tiles = tiling.Tiling(16 // folds, 64 // folds, folds, 128, 3, 256, splits=2)
    monkeypatch.setattr(tiling, "choose", lambda *_: tiles)
    spec = make_linear(name, 3, [70, 9], 1024, device=kernel_device, biased=True)
    assert_meets_contract(run(LinearOp(spec)), spec)


@pytest.mark.parametrize("name", ["int4_zeros", "nvfp4", None])
def test_many_rows_go_through_a_bounded_workspace(name, run, monkeypatch, fresh_plans, kernel_device):
    monkeypatch.setattr(linear_family, "WORKSPACE_BYTES", 256 * 160 * 2)
    spec, sizes, addmm = make_linear(name, 257, [300, 8], 160, device=kernel_device, biased=True), [], torch.addmm
    monkeypatch.setattr(torch, "addmm", lambda *args, out: sizes.append(args[2].shape[1]) or addmm(*args, out=out))
    assert_meets_contract(run(LinearOp(spec)), spec)
    assert sizes == ([256, 44, 8] if name else [])


@pytest.mark.parametrize(
    ("name", "tokens", "count", "function"),
    [
        ("int4", 2, 2, "silu"),
        ("nvfp4", 20, 2, "gelu_tanh"),
        ("int8", 3, 1, "gelu"),
        (None, 5, 2, "relu2"),
        (None, 65, 2, "silu"),
    ],
)
def test_an_activation_reads_the_rounded_products(name, tokens, count, function, run, kernel_device):
    spec = make_linear(name, tokens, [40] * count, 512, device=kernel_device, biased=True)
    act = Activate(function, torch.float32, torch.bfloat16, torch.bfloat16)
    (actual,) = run(LinearOp(spec, act))
    expected = LINEAR.reference(LinearOp(spec, act))["value"]
    assert relative_error(actual, expected) < 2**-7
    assert actual.dtype == expected.dtype


def test_tokens_do_not_reach_one_another_and_any_layout_is_taken(run, kernel_device):
    spec = make_linear("int4_zeros", 4, [24], 1160, device=kernel_device)
    (clean,) = run(LinearOp(spec))
    wide = torch.full((4, 1200), torch.nan, dtype=spec.x.dtype, device=kernel_device)
    wide[:3, 1:1161] = spec.x[:3]
    by_column = Weight(
        *(None if each is None else each.t().contiguous().t() for each in vars(spec.weights[0]).values())
    )
    (actual,) = run(LinearOp(dataclasses.replace(spec, x=wide[:, 1:1161], weights=[by_column])))
    assert_same_bits(actual[:3], clean[:3])
    assert actual[3].isnan().all()


@pytest.mark.parametrize("depth", [512, 576, 640])
def test_an_infinite_value_gives_an_infinite_product(depth, run, kernel_device):
    x, values = (torch.ones(rows, depth, dtype=torch.float16, device=kernel_device) for rows in (1, 8))
    values[0, -1] = torch.inf
    assert run(LinearOp(Linear(x, [Weight(values)])), 132)[0].tolist() == [[torch.inf, *[depth] * 7]]


@pytest.mark.parametrize("name", ["int4", None])
def test_a_narrow_deep_layer_is_folded_and_split(name, run, kernel_device):
    tiles = tiling.choose(tiling.Problem(2, 8, 8192, 4 if name else 16, 0, False), NAMED["h100"])
    spec = make_linear(name, 2, [8], 8192, device=kernel_device, biased=True)
    assert (tiles.folds, tiles.splits) == (4, 2)
    assert_meets_contract(run(LinearOp(spec), 132), spec)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_no_rows_unpack_no_weight(dtype, run, kernel_device):
    products = run(LinearOp(make_linear("int4", 0, [24, 8], 128, dtype, kernel_device)))
    assert [(each.shape, each.dtype) for each in products] == [((0, 24), dtype), ((0, 8), dtype)]


@pytest.mark.parametrize("name", ["nvfp4", "mxfp4"])
def test_every_finite_8_bit_scale_has_its_value(name, run, kernel_device):
    spec = make_linear(name, 1, [256], 32, device=kernel_device)
    (weight,), bits = spec.weights, torch.arange(256, dtype=torch.uint8, device=kernel_device)[:, None]
    usable = bits < 253 if name == "mxfp4" else bits & 127 < 127  # times 6, the rest overflow or are NaN
    weight.scales.view(torch.uint8).copy_(bits * usable)
    spec = dataclasses.replace(spec, x=torch.eye(32, dtype=torch.bfloat16, device=kernel_device))
    assert steps_apart(run(LinearOp(spec))[0] + 0, weights.values(spec, weight).t() + 0).max() <= 1


def test_llama_8b_keeps_an_h100_busy_at_one_token():
    for channels, depth, is_gated in [
        (6144, 4096, False),
        (4096, 4096, False),
        (14336, 4096, True),
        (4096, 14336, False),
    ]:
        tiles = tiling.choose(tiling.Problem(1, channels, depth, 4, 1 / 8, is_gated), gpu := NAMED["h100"])
        assert channels / tiles.channels > 1.9 * gpu.multiprocessors
        assert tiles.stages >= 3


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 16, 64, 256, 2048])
@pytest.mark.parametrize("name", [*FORMATS, None])
def test_a_models_widths_meet_the_contract(name, tokens):
    spec = make_linear(name, tokens, [4096, 1024, 1024], 4096, device="cuda")
    assert_meets_contract(list(call(LinearOp(spec)).values()), spec)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [2, 16, 300])
def test_a_cuda_graph_sees_a_stored_weight(tokens):
    layer, other = (make_layer("int4_zeros", 256, 4096, device="cuda") for _ in range(2))
    layer(x := torch.randn(tokens, 4096, device="cuda").bfloat16())
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        product = layer(x)
    layer.store_(other.unpacked())
    graph.replay()
    assert_same_bits(product, other(x))
