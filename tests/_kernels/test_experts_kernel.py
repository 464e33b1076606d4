"""The experts kernel, in every format, against the reference and against float64."""

import contextlib
import dataclasses

import pytest
import torch
from support.calls import call, passes_opcheck
from support.checks import assert_same_bits, relative_error
from support.experts import ALL_FORMATS, exact_products, make_experts
from support.interpreter import INTERPRETED, exact_arithmetic, on_this_gpu

from torchweld._ir.specs import ExpertsOp
from torchweld._kernels.experts import tiling
from torchweld._ops.experts import EXPERTS

SORTING = pytest.mark.parametrize("is_sorted", [False, True], ids=["unsorted", "sorted"])


@pytest.fixture
def run(kernel_device):
    def run(spec, is_sorted=False):
        with contextlib.ExitStack() as stack:
            if kernel_device == "cpu":
                stack.enter_context(on_this_gpu(INTERPRETED))
                stack.enter_context(exact_arithmetic())
            patch = stack.enter_context(pytest.MonkeyPatch.context())
            patch.delattr(type(EXPERTS), "reference")
            if is_sorted:
                patch.setattr(tiling, "MOST_UNSORTED", 0)
            return list(call(ExpertsOp(spec)).values())

    return run


def assert_meets_contract(products, spec):
    references = EXPERTS.reference(ExpertsOp(spec)).values()
    for actual, reference, exact in zip(products, references, exact_products(spec), strict=True):
        assert (actual.shape, actual.dtype) == (reference.shape, reference.dtype)
        assert relative_error(reference, exact) < 2 * torch.finfo(spec.dtype).eps + 1e-6
        assert relative_error(actual, exact) <= 2 * relative_error(reference, exact)


@pytest.mark.sweep
@SORTING
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("sizes", [(1, 2, 5, 64, 256), (9, 3, 3, 70, 328), (5, 1, 4, 130, 128)], ids=str)
@pytest.mark.parametrize("name", ALL_FORMATS)
def test_products_meet_the_contract(name, sizes, dtype, is_sorted, run, fresh_plans, kernel_device):
    spec = make_experts(name, *sizes, dtype, kernel_device, stacks=1 + (sizes[1] > 1))
    assert_meets_contract(run(spec, is_sorted), spec)


@pytest.mark.parametrize("name", ["int4_zeros", "nvfp4", "mxfp4"])
def test_fp32_inputs_meet_values_in_fp32(name, run, kernel_device):
    spec = make_experts(name, 3, 2, 3, 24, 160, torch.float32, kernel_device)
    assert relative_error(run(spec)[0], next(exact_products(spec))) < 1e-6


@pytest.mark.parametrize("rows", [5, 17, 128, 129, 300])
@pytest.mark.parametrize("routing", ["balanced", "one-sided"])
def test_any_routing_and_any_number_of_rows(rows, routing, run, kernel_device):
    spec = make_experts("fp8_block_codes", rows, 2, 8, 16, 128, device=kernel_device)
    if routing == "one-sided":
        spec.chosen[:] = torch.tensor([6, 1])
    assert_meets_contract(run(spec), spec)


@SORTING
@pytest.mark.parametrize("name", ["int8_codes", "int4"])
def test_padding_and_choices_of_no_expert_reach_no_other_row(name, is_sorted, run, fresh_plans, kernel_device):
    spec = make_experts(name, 4, 2, 8, 24, 128, device=kernel_device)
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
@pytest.mark.parametrize("rows", [4, 200])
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
    assert passes_opcheck(ExpertsOp(make_experts(name, 3, 2, 3, 8, 128)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda spec: {"chosen": spec.chosen[:2]}, "the chosen experts must have shape"),
        (lambda spec: {"chosen": spec.chosen.float()}, "the chosen experts must be"),
        (lambda spec: {"x": spec.x[:, :64]}, "weight must have shape"),
        (lambda spec: {"scale": spec.scale[:1]}, "scale must have shape"),
        (lambda spec: {"scale": None}, "8-bit codes on both sides"),
    ],
)
def test_operands_that_do_not_fit_are_refused(change, message):
    spec = make_experts("int8_codes", 3, 2, 3, 8, 128)
    with pytest.raises((ValueError, TypeError), match=message):
        call(ExpertsOp(dataclasses.replace(spec, **change(spec))))
