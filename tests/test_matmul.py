"""The matmul kernel, and the layers that use it."""

import pytest
import torch
from support.checks import assert_same_bits, relative_error
from support.interpreter import exact_arithmetic
from support.processes import launched_kernels

from torchweld import nn, ops
from torchweld._kernels import matmul

FP8 = torch.float8_e4m3fn


def operands(tokens, channels, depth, codes, block, device, static=False):
    """Rows and blocks differ in size, so that a scale from the wrong place shows."""

    def random_codes(*shape):
        return (30 * torch.randn(shape, device=device)).clamp(-127, 127).to(codes)

    groups = -(-depth // block[1]) if block else 1
    scale = 0.1 + torch.rand((1,) if static else (tokens, groups), device=device)
    weight_scale = 0.1 + torch.rand(-(-channels // block[0]) if block else channels, groups, device=device)
    return random_codes(tokens, depth), random_codes(channels, depth), scale / 30, weight_scale / 30


def values(codes, scale, block):
    rows, columns = block or (1, codes.shape[1])
    spread = torch.kron(scale.double(), torch.ones(rows, columns, dtype=torch.float64, device=codes.device))
    return codes.double() * (scale if scale.numel() == 1 else spread[: len(codes), : codes.shape[1]])


def run_kernel(codes, weight, scale, weight_scale, bias, dtype, block):
    """The output lies inside a larger buffer, whose edges must stay as they were."""
    buffer = torch.full((len(codes) + 2, len(weight)), 7.0, dtype=dtype, device=codes.device)
    grid, arguments, options = matmul.plan(codes, weight.t(), scale, weight_scale, bias, buffer[1:-1], block)
    with exact_arithmetic():
        matmul.torchweld_scaled_mm[grid](*arguments, **options)
    assert (buffer[[0, -1]] == 7).all()
    return buffer[1:-1]


@pytest.mark.parametrize(
    ("codes", "block"), [(torch.int8, None), (FP8, [128, 128]), (FP8, [1, 32]), (torch.int8, [48, 64])], ids=str
)
@pytest.mark.parametrize(
    ("tokens", "channels", "depth", "dtype", "static"),
    [(1, 192, 576, torch.float32, False), (33, 70, 205, torch.bfloat16, True), (150, 272, 160, torch.float16, False)],
    ids=str,
)
def test_the_kernel_and_the_op_multiply_the_dequantized_operands(
    codes, block, tokens, channels, depth, dtype, static, kernel_device
):
    x, weight, scale, weight_scale = operands(tokens, channels, depth, codes, block, kernel_device, static)
    bias = torch.randn(channels, dtype=dtype, device=kernel_device) if tokens > 1 else None
    exact = values(x, scale, block and (1, block[1])) @ values(weight, weight_scale, block).t()
    exact = exact if bias is None else exact + bias
    # Tensor cores keep about 14 bits while they accumulate FP8 products.
    tolerance = max(torch.finfo(dtype).eps, 1e-3 if (kernel_device, codes) == ("cuda", FP8) else 1e-6)
    assert relative_error(run_kernel(x, weight, scale, weight_scale, bias, dtype, block), exact) < tolerance
    product = torch.ops.torchweld.scaled_mm(x, weight.t(), scale, weight_scale, bias, dtype, block)
    assert (product.dtype, product.shape) == (dtype, exact.shape)
    assert relative_error(product, exact) < tolerance


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 512])
def test_block_fp8_errs_at_most_twice_as_much_as_pytorch(tokens):
    x, weight, scale, weight_scale = operands(tokens, 1024, 14336, FP8, [128, 128], "cuda")
    exact, one = x.double() @ weight.double().t(), torch.ones(1, device="cuda")
    ours = run_kernel(x, weight, scale.fill_(1), weight_scale.fill_(1), None, torch.float32, [128, 128])
    theirs = torch._scaled_mm(x, weight.t(), one, one, out_dtype=torch.float32)
    assert relative_error(ours, exact) <= 2 * relative_error(theirs, exact)


@pytest.mark.gpu
@pytest.mark.parametrize(("codes", "block"), [(torch.int8, None), (FP8, (128, 128))], ids=str)
def test_a_layer_runs_two_kernels_on_a_gpu(codes, block):
    _, weight, _, weight_scale = operands(1, 256, 512, codes, block, "cuda")
    layer, x = nn.QuantLinear(weight, weight_scale, block_size=block), torch.randn(5, 512, device="cuda")
    assert launched_kernels(lambda: layer(x)) == ["torchweld_quantize", "torchweld_scaled_mm"]


def test_the_op_passes_every_opcheck_on_int8(device):
    x, weight, scale, weight_scale = operands(5, 32, 96, torch.int8, [16, 64], device)
    arguments = (x, weight.t(), scale, weight_scale, None, torch.bfloat16, [16, 64])
    assert set(torch.library.opcheck(torch.ops.torchweld.scaled_mm.default, arguments).values()) == {"SUCCESS"}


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
