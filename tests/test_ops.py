"""The public ops and layers, against formulas written out here."""

import pytest
import torch
from support.cases import CELLS, DTYPES, activations, make_op, norm_weight
from support.checks import Contract, assert_same_bits, relative_error
from support.processes import launched_kernels

from torchweld import nn, ops
from torchweld._ops import rows

FP8 = torch.float8_e4m3fn


def expected_norm(x, weight, eps, residual=None):
    v = x.float() if residual is None else x.float() + residual.float()
    return (v * torch.rsqrt((v * v).mean(-1, keepdim=True) + eps)).to(x.dtype) * weight, v.to(x.dtype)


def expected_codes(x, scale):
    return (x.float() / scale).clamp(-448, 448).to(FP8)


def expected_scale(amax, bound=torch.inf):
    return (amax.float().clamp(max=bound) / 448).clamp(min=1 / (512 * 448))


@pytest.mark.parametrize(("producer", "epilogue"), [cell for cell in CELLS if cell[0] in ("none", "norm", "add_norm")])
def test_row_ops_pass_opcheck(producer, epilogue, device):
    op = make_op(producer, epilogue, activations(2, 5, 64, device=device), store_value=producer == "norm")
    assert set(torch.library.opcheck(*rows.encode(op)).values()) == {"SUCCESS"}


def test_scaled_mm_passes_opcheck(device):
    codes, scale = ops.quantize(activations(5, 64, device=device), ops.Quant())
    weight, weight_scale = ops.quantize(activations(32, 64, device=device), ops.Quant())
    arguments = (codes, weight.t(), scale, weight_scale, None, torch.bfloat16)
    # The fourth check, test_schema, compares inputs with an op that FP8 tensors lack.
    checks = ("test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic")
    results = torch.library.opcheck(torch.ops.torchweld.scaled_mm.default, arguments, test_utils=checks)
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_norm_and_fused_norm_follow_the_formula(dtype, device):
    x, residual = activations(2, 4, 64, 512, dtype=dtype, device=device)
    norm = nn.RMSNorm(512, 3e-4, dtype=dtype, device=device)
    norm.weight.copy_(norm_weight(512, dtype, device))
    y, total = expected_norm(x, norm.weight, 3e-4, residual)
    scales = expected_scale(y.abs().amax(-1, keepdim=True))
    expected = {
        "value": y,
        "residual": total,
        "codes": expected_codes(y, scales),
        "scales": scales.view(-1, 1),
    }
    before = x.clone(), residual.clone()
    with Contract() as contract:
        for forward in (norm, norm.forward_native):
            contract.check(dict(zip(("value", "residual"), forward(x, residual), strict=True)), expected, dtype)
            contract.check({"value": forward(x)}, {"value": expected_norm(x, norm.weight, 3e-4)[0]}, dtype)
        fused = ops.rms_norm_quant(x, norm.weight, 3e-4, ops.Quant(), residual=residual)
        contract.check(dict(zip(("codes", "scales", "residual"), fused, strict=True)), expected, dtype)
    assert torch.equal(x, before[0])
    assert torch.equal(residual, before[1])


@pytest.mark.parametrize("bound", [None, 2.0])
@pytest.mark.parametrize("per_token", [False, True])
def test_scaled_fp8_quant_computes_a_scale(per_token, bound, device):
    x = activations(256, 512, device=device)
    scale_ub = bound and torch.tensor(bound, device=device)
    codes, scale = ops.scaled_fp8_quant(x, scale_ub=scale_ub, use_per_token_if_dynamic=per_token)
    wanted = expected_scale(x.abs().amax(-1, keepdim=True) if per_token else x.abs().max()[None], bound or torch.inf)
    with Contract() as contract:
        expected = {"codes": expected_codes(x, wanted), "scales": wanted}
        contract.check({"codes": codes, "scales": scale}, expected, torch.float32)


def test_scaled_fp8_quant_returns_a_static_scale_as_given(device):
    x, given = activations(7, 64, device=device), torch.tensor(0.03, device=device)
    codes, scale = ops.scaled_fp8_quant(x, given)
    assert scale is given
    assert_same_bits(codes, expected_codes(x, given))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("per_channel", [False, True])
def test_fp8_linear_is_the_product_of_its_dequantized_operands(dtype, static, per_channel, device):
    for tokens, k, n, bias_dtype in [
        (1, 64, 32, None),
        (33, 576, 192, dtype),
        (7, 50, 23, dtype),
        (5, 64, 32, DTYPES[2]),
    ]:
        x = activations(2, tokens, k, dtype=dtype, device=device)[:1]
        weight, weight_scale = ops.scaled_fp8_quant(
            activations(n, k, device=device), use_per_token_if_dynamic=per_channel
        )
        bias = bias_dtype and torch.randn(n, dtype=bias_dtype, device=device)
        input_scale = torch.tensor([0.03], device=device) if static else None
        codes, scale = ops.scaled_fp8_quant(x[0], input_scale, use_per_token_if_dynamic=True)
        exact = (codes.double() * scale) @ (weight.double() * weight_scale).t() + (0 if bias is None else bias)
        for layout in (weight.t(), weight.t().contiguous()):
            y = ops.fp8_linear(x, layout, weight_scale, input_scale, bias)
            assert (y.dtype, y.shape) == (dtype, (1, tokens, n))
            assert y.is_contiguous()
            # Tensor cores keep about 14 bits while they accumulate FP8 products.
            assert relative_error(y[0], exact) < max(torch.finfo(dtype).eps, 1e-3 if device == "cuda" else 1e-6)


def test_no_tokens_give_empty_results(device):
    layer = nn.QuantLinear.from_linear(torch.nn.Linear(32, 16, device=device))
    x = torch.empty(0, 32, device=device)
    assert layer(x).shape == (0, 16)
    assert ops.scaled_fp8_quant(x)[0].shape == (0, 32)


def test_autocast_does_not_change_fp8_linear(device):
    layer = nn.QuantLinear.from_linear(torch.nn.Linear(32, 16, device=device))
    x = torch.randn(4, 32, device=device)
    with torch.autocast(device, torch.bfloat16):
        y = layer(x)
    assert_same_bits(y, layer(x))


@pytest.mark.gpu
def test_a_gpu_runs_the_triton_kernel_and_an_fp8_matmul():
    layer = nn.QuantLinear.from_linear(torch.nn.Linear(512, 512, bias=False, device="cuda"))
    x = activations(64, 512, device="cuda")
    kernels = [name for name in launched_kernels(lambda: layer(x)) if "Memset" not in name]
    assert len(kernels) == 2, kernels
    assert kernels[0] == "torchweld_quantize"


def test_quant_linear_is_close_to_the_layer_it_came_from():
    linear, x = torch.nn.Linear(256, 128), torch.randn(9, 256)
    assert 0.001 < relative_error(nn.QuantLinear.from_linear(linear)(x), linear(x).detach()) < 0.05


def test_casting_a_quant_linear_keeps_its_codes_and_scales():
    layer = nn.QuantLinear.from_linear(torch.nn.Linear(32, 16), input_scale=torch.tensor(0.0123))
    before = {name: tensor.clone() for name, tensor in layer.named_buffers()}
    torch.nn.Sequential(layer).half().to(torch.bfloat16)
    assert layer.bias.dtype == torch.bfloat16
    for name, tensor in layer.named_buffers():
        assert_same_bits(tensor, before[name])


def test_a_quant_linear_state_dict_has_fixed_names_and_loads_back():
    one, other = (nn.QuantLinear.from_linear(torch.nn.Linear(32, 16), input_scale=torch.rand(1)) for _ in range(2))
    layouts = {name: (tensor.dtype, list(tensor.shape)) for name, tensor in one.state_dict().items()}
    assert layouts == {
        "weight": (FP8, [16, 32]),
        "weight_scale": (torch.float32, [16, 1]),
        "input_scale": (torch.float32, [1]),
        "bias": (torch.float32, [16]),
    }
    other.load_state_dict(one.state_dict())
    x = torch.randn(3, 32)
    assert_same_bits(other(x), one(x))


def test_gradients_pass_through_the_norm_and_straight_through_the_linear():
    norm, layer = (
        nn.RMSNorm(32).requires_grad_(),
        nn.QuantLinear.from_linear(torch.nn.Linear(32, 16)).requires_grad_(),
    )
    x, upstream = torch.randn(5, 32, requires_grad=True), torch.randn(5, 16)
    leaves = (x, norm.weight, layer.bias)
    plain = expected_norm(x, norm.weight, norm.eps)[0] @ (layer.weight.float() * layer.weight_scale).t() + layer.bias
    torch.testing.assert_close(
        torch.autograd.grad(layer(norm(x)), leaves, upstream), torch.autograd.grad(plain, leaves, upstream)
    )


X, ONE = torch.ones(4, 32), torch.ones(1)
WEIGHT = torch.ones(32, 16).to(FP8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.rms_norm(X, torch.ones(31), 1e-5), r"weight must have shape \[32\], but has \[31\]"),
        (lambda: ops.rms_norm(X, None, 1e-5, residual=X[:1]), r"residual must have shape \[4, 32\]"),
        (lambda: ops.rms_norm(X.double(), None, 1e-5), "x must be .* but is torch.float64"),
        (lambda: ops.rms_norm(X[:, :0], None, 1e-5), "last axis that is not empty"),
        (lambda: ops.rms_norm(X, torch.ones(32, device="meta"), 1e-5), "weight is on meta"),
        (
            lambda: ops.scaled_fp8_quant(X, torch.ones(4, 1)),
            r"scale must have one element, but has shape \[4, 1\]",
        ),
        (lambda: ops.scaled_fp8_quant(X, ONE.half()), "scale must be torch.float32"),
        (lambda: ops.scaled_fp8_quant(X, 0.5), "one-element fp32 tensor, but is a float"),
        (lambda: ops.scaled_fp8_quant(X, ONE, scale_ub=ONE), "cannot be combined with a static"),
        (lambda: ops.scaled_fp8_quant(X, scale_ub=torch.ones(2)), "scale_ub must have one element"),
        (lambda: ops.quantize(X, ops.Quant(torch.float8_e5m2)), "quantized dtype must be"),
        (lambda: ops.fp8_linear(X, WEIGHT.t(), ONE), r"weight must be \[K, N\] for an input with K = 32"),
        (lambda: ops.fp8_linear(X, WEIGHT.float(), ONE), "weight must be torch.float8_e4m3fn"),
        (lambda: ops.fp8_linear(X, WEIGHT, torch.ones(4, 4)), "one for each of the 16 output channels"),
        (lambda: ops.fp8_linear(X, WEIGHT, ONE, bias=ONE), r"bias must have shape \[16\]"),
        (lambda: nn.QuantLinear(WEIGHT, torch.ones(16, 1)), "one for each of the 32 output channels"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
