"""The matmul kernel, and the layers that use it."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
from support import calls
from support.cases import EPILOGUES, epilogue_of
from support.checks import assert_same_bits, relative_error
from support.interpreter import INTERPRETED, running_kernels
from support.matmul import FP8, check_activation, exact_products, make_matmul, operands, run_guarded, values
from support.processes import launched_kernels

from torchweld import _compat, nn, ops
from torchweld._ir.gpus import Gpu, installed
from torchweld._ir.specs import Activate, MatmulOp
from torchweld._kernels.matmul import tiling
from torchweld._kernels.matmul.plan import MatmulKernel

SCHEMES = [(FP8, None), (torch.int8, None), (FP8, [128, 128]), (FP8, [1, 32]), (torch.int8, [48, 64])]


def call(op):
    return list(calls.call(op).values())


def run_kernel(spec):
    with running_kernels(spec.codes.device.type):
        return run_guarded(MatmulKernel, spec, installed(spec.codes.device) or INTERPRETED)


@pytest.mark.sweep
@pytest.mark.parametrize(("codes", "block"), SCHEMES, ids=str)
@pytest.mark.parametrize(
    ("tokens", "widths", "depth", "dtype", "flags"),
    [
        (1, [192], 576, torch.float32, {}),
        (3, [70, 32, 1], 512, torch.float32, {"biased": True}),
        (20, [64, 33], 256, torch.float16, {}),
        (33, [70], 205, torch.bfloat16, {"static": True, "biased": True}),
        (150, [272, 16], 160, torch.float16, {"biased": True}),
    ],
    ids=str,
)
def test_ragged_products_are_those_of_the_dequantized_operands(
    codes, block, tokens, widths, depth, dtype, flags, kernel_device
):
    spec = make_matmul(tokens, widths, depth, codes, block, dtype, kernel_device, **flags)
    # Tensor cores keep about 14 bits while they accumulate FP8 products.
    tolerance = max(torch.finfo(dtype).eps, 1e-3 if (kernel_device, codes) == ("cuda", FP8) else 1e-6)
    for results in (run_kernel(spec), call(MatmulOp(spec)), call(MatmulOp(spec, is_unfused=True))):
        for product, exact in zip(results, exact_products(spec), strict=True):
            assert (product.dtype, product.shape) == (dtype, exact.shape)
            assert relative_error(product, exact) < tolerance


@pytest.mark.parametrize("tokens", [2, 130])
def test_without_scales_the_sums_of_int8_are_exact(tokens, kernel_device):
    spec = make_matmul(tokens, [40, 64], 256, torch.int8, dtype=torch.int32, device=kernel_device)
    for product, weight in zip(run_kernel(replace(spec, scale=None, weight_scales=[])), spec.weights, strict=True):
        assert torch.equal(product, (spec.codes.double() @ weight.double()).int())


@pytest.mark.parametrize(
    ("function", "gated", "epilogue", "tokens", "width", "store_value"),
    [
        ("silu", True, "static", 19, 200, False),
        ("silu", True, "token", 5, 192, True),
        ("silu", True, "group128", 3, 256, False),
        ("gelu_tanh", True, "int8_group32", 70, 96, True),
        ("relu2", False, "int8_static", 9, 65, False),
        ("gelu", False, "int8_token", 130, 64, False),
    ],
)
def test_an_activation_on_ragged_tiles_is_that_of_the_products(
    function, gated, epilogue, tokens, width, store_value, kernel_device
):
    """INT8 sums are exact, so both sides activate the same products."""
    with running_kernels(kernel_device):
        spec = make_matmul(tokens, [width] * (1 + gated), 256, torch.int8, device=kernel_device, biased=True)
        check_activation(spec, function, epilogue, store_value)


@pytest.mark.sweep(tokens=[3])
@pytest.mark.parametrize("tokens", [1, 3, 16, 40])
def test_over_a_long_depth_few_groups_are_quantized_by_a_second_kernel(tokens, kernel_device):
    """Gate and up then fold as one weight does."""
    activation = Activate("silu", torch.float32, torch.bfloat16, torch.bfloat16)
    spec = make_matmul(tokens, [128, 128], 1024, FP8, [128, 128], device=kernel_device)
    op = MatmulOp(spec, activation, EPILOGUES["group128"](spec.codes), store_value=True)
    with (
        running_kernels(kernel_device),
        mock.patch.object(Gpu, "is_measured", True),
        mock.patch.object(tiling, "_smallest_tiles", wraps=tiling._smallest_tiles) as chosen,
    ):
        value, codes, scale = call(op)
    gate, up = exact_products(spec)
    assert chosen.called
    assert relative_error(value, torch.nn.functional.silu(gate) * up) < 2**-7
    assert relative_error(codes.float() * scale, value) < 2**-4


@pytest.mark.sweep(tokens=[16])
@pytest.mark.parametrize(("depth", "steps"), [(1024, 2), (640, 1)])
@pytest.mark.parametrize("tokens", [2, 16, 40])
def test_scales_that_are_loaded_ahead_meet_their_own_blocks(tokens, depth, steps, kernel_device):
    spec = make_matmul(tokens, [384], depth, FP8, [128, 128], torch.float32, kernel_device)
    problem = tiling.Problem(tokens, 384, depth, 128, False, 0, False, is_blocked=True)
    with mock.patch.object(Gpu, "is_measured", True):
        assert tiling.choose(problem, installed(spec.codes.device) or INTERPRETED).steps == steps
        assert relative_error(run_kernel(spec)[0], exact_products(spec)[0]) < 1e-3


@pytest.mark.parametrize(("tokens", "tile"), [(40, 64), (256, 128), (768, 192), (2048, 256), (16384, 256)])
def test_persistent_tiles_fill_their_waves_and_long_prompts_take_the_largest(tokens, tile):
    launches = tiling.choose_persistent(tokens, 14336, lambda columns: 4096 // columns, Gpu.nvidia(9, 0))
    assert (launches[0][0].tokens, sum(count for _, count in launches)) == (tile, tokens)


def test_a_nan_spoils_its_own_token_alone(kernel_device):
    spec = make_matmul(3, [64], 512, device=kernel_device)
    spec.scale[1] = torch.nan
    assert run_kernel(spec)[0].isnan().float().mean(1).tolist() == [0, 1, 0]


@pytest.mark.gpu
@pytest.mark.parametrize("block", [None, [128, 128]], ids=str)
@pytest.mark.parametrize("tokens", [1, 16, 64, 512])
def test_fp8_errs_at_most_twice_as_much_as_cublas(tokens, block):
    spec = make_matmul(tokens, [4096], 14336, FP8, block, torch.float32, "cuda")
    for scale in (spec.scale, *spec.weight_scales):
        scale.fill_(1)
    one, (exact,) = torch.ones(1, device="cuda"), exact_products(spec)
    theirs = torch._scaled_mm(spec.codes, spec.weights[0], one, one, out_dtype=torch.float32)
    assert relative_error(run_kernel(spec)[0], exact) <= 2 * relative_error(theirs, exact)


@pytest.mark.gpu
@pytest.mark.parametrize(("codes", "block"), SCHEMES[:3], ids=str)
@pytest.mark.parametrize("tokens", [1, 16, 32, 40, 100, 128, 330, 1027])
def test_the_tilings_of_a_large_model(codes, block, tokens):
    for widths in ([4096], [4096, 1024, 1024]):
        spec = make_matmul(tokens, widths, 4096, codes, block, device="cuda")
        for product, exact in zip(call(MatmulOp(spec)), exact_products(spec), strict=True):
            assert relative_error(product, exact) < 2**-8


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [330, 512])
@pytest.mark.parametrize(("dtype", "has_gluon"), [(torch.float32, True), (torch.bfloat16, False)], ids=str)
def test_cublas_takes_the_blocks_that_the_persistent_kernel_cannot(dtype, has_gluon, tokens, fresh_plans):
    if not (installed(torch.device("cuda")).is_measured and _compat.CUBLAS_SCALES_ROWS):
        pytest.skip("needs sm_90 and cuBLAS's block scales")
    spec = make_matmul(tokens, [512, 128], 1024, FP8, [128, 128], dtype, "cuda")
    with (
        mock.patch.object(_compat, "has_known_gluon", return_value=has_gluon),
        mock.patch.object(_compat, "scaled_mm", wraps=_compat.scaled_mm) as cublas,
    ):
        products = call(MatmulOp(spec))
    assert cublas.call_count == 2
    for product, exact in zip(products, exact_products(spec), strict=True):
        assert relative_error(product, exact) < 2**-8


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda spec: {"weights": []}, "a matmul needs weights"),
        (lambda spec: {"weight_scales": spec.weight_scales[:1]}, "one of them for each weight"),
        (lambda spec: {"biases": [torch.ones(16), torch.ones(16).half()]}, "must have one dtype"),
        (lambda spec: {"codes": spec.codes[:, :32]}, "for an input with K = 32"),
        (lambda spec: {"scale": spec.scale[:2]}, r"scale must broadcast to \[3, 1\]"),
        (lambda spec: {"scale": None, "weight_scales": []}, "without scales, a matmul takes INT8"),
    ],
)
def test_bad_operands(change, message):
    spec = make_matmul(3, [16, 16], 64)
    with pytest.raises(ValueError, match=message):
        call(MatmulOp(replace(spec, **change(spec))))


@pytest.mark.gpu
@pytest.mark.parametrize(("codes", "block"), [(torch.int8, None), (FP8, (128, 128))], ids=str)
def test_a_layer_runs_two_kernels_on_a_gpu(codes, block):
    _, weight, _, weight_scale = operands(1, 256, 512, codes, block, "cuda")
    layer, x = nn.QuantLinear(weight, weight_scale, block_size=block), torch.randn(5, 512, device="cuda")
    assert launched_kernels(lambda: layer(x)) == ["torchweld_quantize", "torchweld_matmul"]


def test_the_op_passes_every_opcheck_on_int8(device):
    assert calls.passes_opcheck(
        MatmulOp(make_matmul(5, [32], 96, torch.int8, [16, 64], device=device), is_unfused=True)
    )
    assert calls.passes_opcheck(MatmulOp(make_matmul(5, [32, 16], 96, torch.int8, device=device)))
    silu, quant = Activate("silu", torch.float32, torch.bfloat16, torch.bfloat16), ops.Quant(torch.int8)
    gated = MatmulOp(make_matmul(5, [32, 32], 96, torch.int8, device=device), silu, epilogue_of(quant, None))
    assert calls.passes_opcheck(gated)


def test_full_range_int8_divides_by_127_5(device):
    x = torch.tensor([[-255.0, 1.0, 3.0, 255.0]], device=device)
    codes, scale = ops.quantize(x, ops.Quant(torch.int8, full_range=True))
    assert scale.item() == pytest.approx(2.0, rel=1e-6)
    assert_same_bits(codes, (x / scale).clamp(-128, 127).round().char())


def test_a_block_layer_passes_gradients_and_takes_no_tokens():
    _, weight, _, weight_scale = operands(1, 70, 100, FP8, (32, 64), "cpu")
    layer, x = nn.QuantLinear(weight, weight_scale, block_size=(32, 64)), torch.randn(3, 100, requires_grad=True)
    layer(x).sum().backward()
    torch.testing.assert_close(x.grad, values(weight, weight_scale, (32, 64)).sum(0).float().expand(3, -1))
    assert layer(x[:0].detach()).shape == (0, 70)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"block_size": (8, 48)}, "block_size must be"),
        ({"block_size": (8, 32)}, r"weight_scale must have shape \[2, 2\]"),
        ({"input_quant": ops.Quant()}, "but the weight has torch.int8"),
        ({"input_quant": ops.Quant(torch.int8, group_size=32)}, "need weight blocks of that width"),
        ({"input_quant": ops.Quant(torch.int8), "input_scale": torch.ones(1)}, "takes no input_scale"),
    ],
)
def test_bad_layers(arguments, message):
    with pytest.raises(ValueError, match=message):
        nn.QuantLinear(torch.ones(16, 64, dtype=torch.int8), torch.ones(16, 1), **arguments)
