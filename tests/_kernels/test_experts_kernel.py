"""The experts kernel, in every format, against the reference and against float64."""

import contextlib
import dataclasses

import pytest
import torch
from support.calls import call, passes_opcheck
from support.cases import EPILOGUES
from support.checks import Contract, assert_same_bits, relative_error
from support.experts import ALL_FORMATS, CLAMPED, REAL, SILU, exact_products, make_experts, real_layer, with_biases
from support.interpreter import INTERPRETED, DividingLikeAGpu, exact_arithmetic, on_this_gpu

from torchweld import _reference
from torchweld._ir.specs import FP8, ExpertsOp, Gating, Producer, RowOp, SortOp
from torchweld._kernels.experts import tiling
from torchweld._ops.experts import EXPERTS
from torchweld._reference import experts as reference

SORTING = pytest.mark.parametrize("is_sorted", [False, True], ids=["unsorted", "sorted"])


@pytest.fixture
def run(kernel_device, fresh_plans):
    """`is_sorted` overrides the plan's choice. Other keywords are fields of the op."""

    def run(spec, is_sorted=None, **fields):
        with contextlib.ExitStack() as stack:
            if kernel_device == "cpu":
                stack.enter_context(on_this_gpu(INTERPRETED._replace(shared_bytes=227 << 10)))  # for an H100's tiles
                stack.enter_context(exact_arithmetic())
            patch = stack.enter_context(pytest.MonkeyPatch.context())
            if spec.chosen.numel():
                patch.delattr(type(EXPERTS), "reference")
            if is_sorted is not None:
                patch.setattr(tiling, "are_few", lambda *_: not is_sorted)
            return list(call(ExpertsOp(spec, **fields)).values())

    return run


def assert_meets_contract(products, spec):
    references = EXPERTS.reference(ExpertsOp(spec)).values()
    for actual, expected, exact in zip(products, references, exact_products(spec), strict=True):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        assert relative_error(expected, exact) < 2 * torch.finfo(spec.dtype).eps + 1e-6
        assert relative_error(actual, exact) <= 2 * relative_error(expected, exact)


@pytest.mark.sweep
@SORTING
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("sizes", [(1, 2, 5, 64, 512), (2, 3, 3, 70, 320), (3, 1, 4, 130, 136)], ids=str)
@pytest.mark.parametrize("name", ALL_FORMATS)
def test_products_meet_the_contract(name, sizes, dtype, is_sorted, run, kernel_device):
    spec = make_experts(name, *sizes, dtype, kernel_device, stacks=1 + (sizes[1] > 1))
    assert_meets_contract(run(spec, is_sorted), spec)


@pytest.mark.sweep(name=["fp8_block_codes", "values"], epilogue=["group128", "token", "int8_group32"])
@SORTING
@pytest.mark.parametrize("epilogue", ["none", "group128", "token", "int8_group32", "group64_pow2_column"])
@pytest.mark.parametrize(
    "gating",
    [SILU, CLAMPED, *(Gating(each, *[torch.bfloat16] * 2) for each in ("relu2", "tanh x; bfloat16 v0; mul v1 x"))],
    ids=["silu", "clamped", "relu2", "a formula"],
)
@pytest.mark.parametrize(("name", "width"), [("fp8_block_codes", 128), ("mxfp4", 136), ("values", 72)])
def test_the_activation_is_that_of_the_products(name, width, gating, epilogue, is_sorted, run, kernel_device):
    spec = with_biases(
        make_experts(name, 2, 2, 3, width, 320, device=kernel_device, stacks=1 + (gating.function == "silu"))
    )
    quant = EPILOGUES[epilogue](spec.x)
    value, *codes = run(spec, is_sorted, activation=gating, epilogue=quant, store_value=True)
    expected = reference.activation(gating, run(spec, is_sorted))
    with Contract(fewest_codes=0) as contract, DividingLikeAGpu():
        assert (value == expected).float().mean() > 0.99  # a skipped rounding would change a third
        contract.check({"value": value}, {"value": expected}, spec.dtype)
        outputs = dict(zip(quant.outputs() if quant else (), codes, strict=True))
        contract.check(outputs, _reference.run(RowOp(Producer(value), quant)), spec.dtype)


@pytest.mark.sweep
@SORTING
@pytest.mark.parametrize("factor_dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(
    "sizes", [(1, 8, 9, 24, 256), (2, 3, 4, 70, 320), (2, 1, 3, 16, 512), (1, 17, 3, 8, 128)], ids=str
)
@pytest.mark.parametrize("name", ["fp8_block_codes", "int8_codes", "mxfp4", "nvfp4", "values"])
def test_the_weighted_sum_meets_the_contract(name, sizes, factor_dtype, is_sorted, run, kernel_device):
    spec = with_biases(make_experts(name, *sizes, device=kernel_device, per_pair=True))
    factors, (exact,) = torch.rand(sizes[:2]).to(kernel_device, factor_dtype), exact_products(spec)
    if sizes[1] > 1:
        spec.chosen[0, 1], exact[1] = -1, 0
    exact = reference.weighted_sum(exact, factors.double())
    (actual,), expected = run(spec, is_sorted, factors=factors), EXPERTS.reference(ExpertsOp(spec, factors=factors))
    assert (actual.shape, actual.dtype) == (exact.shape, spec.dtype)
    assert relative_error(expected["value"], exact) < 2 * torch.finfo(spec.dtype).eps
    assert relative_error(actual, exact) <= 2 * relative_error(expected["value"], exact)


@pytest.mark.parametrize("shape", [(2, 3), (300, 2), pytest.param((1500, 3), marks=pytest.mark.full)], ids=str)
def test_the_sort_is_stable_and_puts_choices_of_no_expert_last(shape, kernel_device):
    chosen = torch.randint(-1, 7, shape, device=kernel_device)
    with on_this_gpu(INTERPRETED) if kernel_device == "cpu" else contextlib.nullcontext():
        order = call(SortOp(chosen, 5))["order"]
    ids = [each if 0 <= each < 5 else 5 for each in chosen.flatten().tolist()]
    bounds = [sum(each < expert for each in ids) for expert in range(7)]
    assert (
        order.tolist() == reference.order(chosen, 5).tolist() == bounds + sorted(range(len(ids)), key=ids.__getitem__)
    )


@pytest.mark.parametrize("name", ["int4_zeros", "nvfp4", "mxfp4", "values"])
def test_fp32_inputs_meet_values_in_fp32(name, run, kernel_device):
    spec = make_experts(name, 3, 2, 3, 24, 160, torch.float32, kernel_device)
    assert relative_error(run(spec)[0], next(exact_products(spec))) < 1e-6


@SORTING
@pytest.mark.parametrize("depth", [192, 256], ids=["half words of scales", "whole words"])
def test_mxfp4_scales_are_exact_over_their_range_and_never_wrap(depth, is_sorted, run, kernel_device):
    spec = make_experts("mxfp4", 1, 1, 1, 8, depth, device=kernel_device)
    scales = spec.weights[0].scales.view(torch.uint8)
    scales.fill_(127)
    (plain,) = run(spec, is_sorted)
    exponents = torch.tensor([-102, -60, -1, 0, 30, 31, 32, 127], device=kernel_device)
    scales.copy_(127 + exponents[:, None])
    # The smallest products would leave fp32's range.
    (scaled,) = run(dataclasses.replace(spec, x=spec.x * 2.0**20), is_sorted)
    assert_same_bits(scaled[:, :6], (plain.double() * 2.0 ** (exponents.double() + 20)).bfloat16()[:, :6])
    assert not scaled[:, 6:].isfinite().any()


@SORTING
def test_an_infinite_weight_gives_an_infinite_product_at_any_depth(is_sorted, run, kernel_device):
    spec = make_experts("values", 1, 1, 1, 8, 384, device=kernel_device)
    spec.weights[0].codes[0, 3, -1], spec.x[0, -1] = torch.inf, 1
    (product,) = run(spec, is_sorted)
    assert product[0, 3] == torch.inf
    assert product.isfinite().sum() == 7


@pytest.mark.sweep(rows=[5, 17, 129])
@pytest.mark.parametrize("rows", [5, 17, 129, 300])
@pytest.mark.parametrize("routing", ["balanced", "one-sided"])
def test_any_routing_and_any_number_of_rows(rows, routing, run, kernel_device):
    spec = make_experts("fp8_block_codes", rows, 2, 8, 128, 128, device=kernel_device)
    if routing == "one-sided":
        spec.chosen[:] = torch.tensor([6, 1])
    assert_meets_contract(run(spec), spec)


@pytest.mark.parametrize(
    ("name", "depth", "stacks"),
    [("fp8_block_codes", 256, 1), *(pytest.param("mxfp4", 320, count, marks=pytest.mark.full) for count in (1, 2))],
)
def test_what_is_left_after_a_large_tile_takes_a_narrow_one(name, depth, stacks, run, kernel_device):
    spec = make_experts(name, 360, 1, 2, 128, depth, device=kernel_device, stacks=stacks)
    spec.chosen[:, 0] = torch.randperm(360) < 92  # 256 + 12, and 92
    assert_meets_contract(run(spec), spec)


@pytest.mark.sweep
@SORTING
@pytest.mark.parametrize("name", ["int8_codes", "int4"])
def test_padding_and_choices_of_no_expert_reach_no_other_row(name, is_sorted, run, kernel_device):
    spec = with_biases(make_experts(name, 4, 2, 8, 24, 128, device=kernel_device))
    (clean,) = run(spec, is_sorted)
    (spec.x if spec.scale is None else spec.scale)[3] = torch.nan
    spec.chosen[2] = torch.tensor([-1, 8])
    spec.chosen[3] = torch.tensor([1 << 32, int(spec.chosen[0, 0])])
    for (actual,) in (run(spec, is_sorted), EXPERTS.reference(ExpertsOp(spec)).values()):
        assert not actual[4:7].any()
        assert actual[7].isnan().all()
    assert_same_bits(run(spec, is_sorted)[0][:4], clean[:4])


def test_no_rows(run, kernel_device):
    assert [each.shape for each in run(make_experts("int4", 0, 2, 3, 8, 128, device=kernel_device))] == [(0, 8)]


def test_any_layout_of_the_choices_is_taken(run, kernel_device):
    spec = make_experts("int4", 4, 2, 3, 8, 128, device=kernel_device)
    other = dataclasses.replace(spec, chosen=spec.chosen.int().t().contiguous().t())
    assert_same_bits(run(other)[0], run(spec)[0])


@pytest.mark.gpu
@pytest.mark.parametrize("routing", ["balanced", "one-sided"])
@pytest.mark.parametrize("tokens", [1, 16, 128, 512, 2048, 4096])
@pytest.mark.parametrize("model", REAL)
def test_a_layer_of_real_size_is_right_and_repeats_its_bits(model, tokens, routing):
    """A race between the tensor cores and the decoding of their next operand shows only in long loops."""
    first, down = real_layer(model, tokens, "cuda")
    if routing == "one-sided":
        first.producer.chosen[:] = first.producer.chosen[0].clone()
    for op in (first, down):
        actual, expected = call(op), EXPERTS.reference(op)
        for name, again in call(op).items():
            assert_same_bits(again, actual[name])
        if op.epilogue:  # a value that rounds the other way may flip a code, which is a step of an eighth
            assert relative_error(actual["scales"], expected["scales"]) < torch.finfo(torch.bfloat16).eps
            assert relative_error(actual["codes"], expected["codes"]) < torch.finfo(FP8).eps / 4
        else:
            assert relative_error(actual["value"], expected["value"]) < torch.finfo(torch.bfloat16).eps


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 200])
def test_a_cuda_graph_follows_new_choices(rows):
    spec = make_experts("fp8_block_codes", rows, 2, 8, 128, 256, device="cuda")
    call(ExpertsOp(spec))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        products = call(ExpertsOp(spec)).values()
    spec.chosen.random_(8)
    graph.replay()
    assert_meets_contract(products, spec)


@pytest.mark.parametrize("name", ["int8_block_codes", "awq"])
def test_the_op_is_well_registered(name):
    assert passes_opcheck(ExpertsOp(spec := make_experts(name, 3, 2, 3, 8, 128)))
    assert passes_opcheck(SortOp(spec.chosen, 3))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda spec: {"chosen": spec.chosen[:2]}, "x has 3 rows, but the chosen experts have shape"),
        (lambda spec: {"chosen": spec.chosen.float()}, "the chosen experts must be"),
        (lambda spec: {"x": spec.x[:, :64]}, "weight must have shape"),
        (lambda spec: {"scale": spec.scale[:1]}, "scale must have shape"),
        (lambda spec: {"order": spec.chosen.flatten().int()}, "the order must have shape"),
        (lambda spec: {"scale": None}, "8-bit codes on both sides"),
    ],
)
def test_operands_that_do_not_fit_are_refused(change, message):
    spec = make_experts("int8_codes", 3, 2, 3, 8, 128)
    with pytest.raises((ValueError, TypeError), match=message):
        call(ExpertsOp(dataclasses.replace(spec, **change(spec))))
