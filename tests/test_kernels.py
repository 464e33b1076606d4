"""The Triton kernels against the reference: on the GPU if there is one, or else in the interpreter."""

import contextlib
import dataclasses
import json

import pytest
import torch
from support.cases import CELLS, DTYPES, activations, make_epilogue, make_op, make_producer
from support.checks import Contract, assert_same_bits, saturated_share
from support.interpreter import DividingLikeAGpu, interpret
from support.processes import run_python

from torchweld import _reference
from torchweld._kernels.launch import launch_on_gpu
from torchweld._ops.shapes import empty_outputs
from torchweld._specs import FP8, Producer, Quantize, RowOp


def run_kernel(op, outputs=None):
    outputs = outputs or empty_outputs(op)
    if op.producer.x.is_cuda:
        launch_on_gpu("test", op, outputs)
        return outputs
    return interpret(op, outputs)


def reference(op):
    with contextlib.nullcontext() if op.producer.x.is_cuda else DividingLikeAGpu():
        return _reference.run(op)


def static_quantize(x, scale):
    return RowOp(Producer(x), Quantize(FP8, torch.tensor([scale], device=x.device), None), False)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("producer", "epilogue"), CELLS)
def test_every_cell_meets_the_contract(producer, epilogue, dtype, kernel_device):
    rows = 533 if kernel_device == "cuda" else 8
    op = make_op(producer, epilogue, activations(rows, 13000, dtype=dtype, device=kernel_device))
    outputs = run_kernel(op)
    with Contract() as contract:
        contract.check(outputs, reference(op), dtype)
    if "codes" in outputs:
        share = saturated_share(outputs["codes"])
        assert 0.001 < share < 0.2 if epilogue == "bounded" else share < 0.001


@pytest.mark.parametrize("epilogue", ["none", "static", "token"])
def test_ragged_widths_write_all_of_their_outputs_and_nothing_else(epilogue, kernel_device):
    margin = 64
    with Contract() as contract:
        for width in (1, 64, 769, 3392, 5137, 16385, 131072):
            x = activations(3, width, dtype=torch.float16, device=kernel_device)
            op = make_op("add_norm", epilogue, x, store_value=True)
            arenas, outputs = [], {}
            for name, empty in empty_outputs(op).items():
                arenas.append(torch.full((empty.nbytes + 2 * margin,), 0xFF, dtype=torch.uint8, device=kernel_device))
                outputs[name] = arenas[-1][margin:-margin].view(empty.dtype).view(empty.shape)
            contract.check(run_kernel(op, outputs), reference(op), x.dtype)
            assert all((arena[:margin] == 0xFF).all() and (arena[-margin:] == 0xFF).all() for arena in arenas)


@pytest.mark.parametrize(
    "view",
    [
        lambda base: base[..., :1536],
        lambda base: base[..., 1:1537],
        lambda base: base[:, 1, :1536],
        lambda base: base[..., :1536].transpose(0, 1),
        lambda base: base[..., :2048:2],
        lambda base: base[:1, :1, :1536].expand(2, 3, -1),
        lambda base: base.flatten()[: 3 * 1537].view(3, 1537)[:, :1536],
    ],
    ids=["columns", "odd offset", "one position", "transposed", "every other", "expanded", "odd stride"],
)
def test_a_strided_input_gives_the_bits_of_a_dense_one(view, kernel_device):
    x = view(activations(2, 3, 2112, dtype=torch.float32, device=kernel_device))
    dense = make_op("add_norm", "token", x.contiguous().clone())
    residual = view(activations(2, 3, 2112, dtype=torch.float32, device=kernel_device))
    dense = dataclasses.replace(dense, producer=dataclasses.replace(dense.producer, residual=residual.contiguous()))
    strided = dataclasses.replace(dense, producer=dataclasses.replace(dense.producer, x=x, residual=residual))
    for name, expected in run_kernel(dense).items():
        assert_same_bits(run_kernel(strided)[name], expected)


@pytest.mark.parametrize("epilogue", ["static", "token", "bounded"])
@pytest.mark.parametrize("producer", ["none", "add_norm"])
def test_nan_and_infinity_dequantize_as_they_do_unfused(producer, epilogue, kernel_device):
    x = activations(5, 96, device=kernel_device)
    x[0, 7], x[1, 95], x[2, 0] = torch.nan, torch.inf, -torch.inf
    op = make_op(producer, epilogue, x)

    def dequantized(outputs):
        return outputs["codes"].float() * outputs.get("scales", op.epilogue.scale)

    actual, expected = dequantized(run_kernel(op)), dequantized(reference(op))
    assert expected[0, 7].isnan()
    assert not expected[3:].isnan().any()
    assert torch.equal(actual.isnan(), expected.isnan())


def test_a_zero_row_gets_zero_codes_and_the_scale_floor(kernel_device):
    x = activations(3, 64, device=kernel_device)
    x[1] = 0
    outputs = run_kernel(make_op("norm", "token", x))
    assert not outputs["codes"][1].float().any()
    assert outputs["scales"][1].item() == pytest.approx(1 / (512 * 448))


def test_no_rows_give_empty_outputs(kernel_device):
    outputs = run_kernel(make_op("add_norm", "token", activations(0, 64, device=kernel_device)))
    assert [list(output.shape) for output in outputs.values()] == [[0, 64], [0, 64], [0, 1]]


@pytest.mark.parametrize("scale", [1.0, 0.037, 3 / 448, 1e-3])
def test_every_bf16_value_gets_the_code_of_a_true_division(scale, kernel_device):
    x = torch.arange(-(2**15), 2**15, device=kernel_device).short().view(torch.bfloat16)
    op = static_quantize(x[~x.isnan()].view(1, -1), scale)
    assert_same_bits(run_kernel(op)["codes"], reference(op)["codes"])


def test_a_value_just_past_a_tie_is_rounded_once(kernel_device):
    op = static_quantize(torch.tensor([[400.2, -400.01, 400.0, 1e9]], device=kernel_device), 1.0)
    assert run_kernel(op)["codes"].float().tolist() == [[416, -416, 384, 448]]
    if kernel_device == "cpu":
        assert interpret(op, casts_fp8_through_fp16=True)["codes"].float().tolist() == [[416, -416, 384, 448]]


@pytest.mark.gpu
@pytest.mark.parametrize("width", [769, 4096])
def test_a_row_does_not_depend_on_its_batch_or_on_the_run(width):
    x = activations(2048, width, dtype=torch.float32, device="cuda")
    op = make_op("norm", "token", x, store_value=True)
    whole = run_kernel(op)
    for rows in (1, 255, 256, 257, *[2048] * 200):
        part = run_kernel(dataclasses.replace(op, producer=dataclasses.replace(op.producer, x=x[-rows:])))
        for name, output in part.items():
            assert_same_bits(output, whole[name][-rows:])


@pytest.mark.gpu
def test_offsets_past_32_bits():
    x = torch.empty(175000, 12288, dtype=torch.float16, device="cuda")
    x[0], x[-1] = activations(2, 12288, dtype=torch.float16, device="cuda")
    far_apart = x.as_strided((2, 12288), (2**31, 1))
    far_apart[1] = x[-1]
    op = RowOp(make_producer("norm", x[-1:]), make_epilogue("token", "cuda"), False)
    expected = run_kernel(op)
    for rows in (x, far_apart):
        outputs = run_kernel(dataclasses.replace(op, producer=dataclasses.replace(op.producer, x=rows)))
        for name, output in outputs.items():
            assert_same_bits(output[-1:], expected[name])


def test_every_kernel_compiles_for_sm_90_without_spills():
    kernels = [json.loads(line) for line in run_python("-m", "support.compile_kernels", 90).splitlines()]
    assert len(kernels) > len(CELLS)
    for kernel in kernels:
        assert kernel["spilled_bytes"] == 0, kernel
        assert kernel["dependent_launch"], kernel
        assert kernel["vector_loads"] or kernel["case"][-1] % 16, kernel
