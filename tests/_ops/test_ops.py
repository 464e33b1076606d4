"""The public ops and layers, against formulas written out here."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support.calls import passes_opcheck
from support.cases import CELLS, DTYPES, activations, make_op, norm_weight
from support.checks import Contract, assert_same_bits, relative_error
from support.processes import launched_kernels
from torch.autograd import forward_ad

from torchweld import _compat, nn, ops
from torchweld._ir.specs import Matmul, MatmulOp
from torchweld._ops import all_reduce, registry

FP8 = torch.float8_e4m3fn


def expected_norm(x, weight, eps, residual=None):
    v = x.float() if residual is None else x.float() + residual.float()
    return (v * torch.rsqrt((v * v).mean(-1, keepdim=True) + eps)).to(x.dtype) * weight, v.to(x.dtype)


def expected_codes(x, scale):
    return (x.float() / scale).clamp(-448, 448).to(FP8)


def expected_scale(amax, bound=torch.inf):
    return (amax.float().clamp(max=bound) / 448).clamp(min=1 / (512 * 448))


OPCHECKED = [
    (producer, epilogue)
    for producer, epilogue in CELLS
    if producer in ("none", "norm", "add_norm", "layer_norm", "add_layer_norm", "gated_silu")
    and (epilogue in ("none", "token", "pad") or producer == "add_norm")
]


@pytest.mark.parametrize(("producer", "epilogue"), OPCHECKED)
def test_row_ops_pass_opcheck(producer, epilogue, device):
    op = make_op(producer, epilogue, activations(3, 5, 192, device=device), store_value=producer == "norm")
    assert passes_opcheck(op)


def test_every_registered_row_op_is_opchecked():
    checked = {registry.encode(make_op(*cell, activations(1, 64)))[0].name() for cell in OPCHECKED}
    registered = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("torchweld::")}
    ropes = (f"{norm}rope{quant}_cache" for norm in ("", "norm_") for quant in ("", "_quant"))
    others = ("scaled_mm", "matmul", "matmul_act_quant", "linear", "linear_act", "attention", "attention_quant", *ropes)
    others += ("experts", "experts_sort", "router", "lora", "rope", "norm_rope", "gated_delta")
    with_ranks = {f"torchweld::{name}" for name in all_reduce.ALL_REDUCE.op_names}
    assert registered - checked - with_ranks == {f"torchweld::{name}" for name in others}


def test_scaled_mm_passes_opcheck(device):
    codes, scale = ops.quantize(activations(5, 64, device=device), ops.Quant())
    weight, weight_scale = ops.quantize(activations(32, 64, device=device), ops.Quant())
    op = MatmulOp(Matmul.of_one(codes, weight.t(), scale, weight_scale, None, torch.bfloat16, None), is_unfused=True)
    # The fourth check, test_schema, compares inputs with an op that FP8 tensors lack.
    checks = ("test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic")
    results = torch.library.opcheck(*registry.encode(op), test_utils=checks)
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


RAGGED_WIDTHS = [1, 64, *range(1024, 1030), 1033, 2048, 5120, 5137]


@pytest.mark.parametrize(("quant_dtype", "bounded"), [(FP8, False), (FP8, True), (torch.int8, False)], ids=str)
@pytest.mark.parametrize("with_residual", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(
    ("device", "token_counts"),
    [("cpu", [1, 83]), pytest.param("cuda", [1, 83, 2048, 4096], marks=pytest.mark.gpu)],
    ids=str,
)
def test_rms_norm_dynamic_per_token_quant(device, token_counts, dtype, with_residual, quant_dtype, bounded):
    largest, floor = (448, 1 / (512 * 448)) if quant_dtype == FP8 else (127, torch.finfo(torch.float32).eps)
    for width in RAGGED_WIDTHS:
        weight = norm_weight(width, dtype, device)
        with Contract(fewest_codes=min(100_000, 84 * width)) as contract:
            for tokens in token_counts:
                x, residual = activations(2, tokens, width, dtype=dtype, device=device)
                residual = residual if with_residual else None
                y, total = expected_norm(x, weight, 1e-6, residual)
                bound = y.float().abs().flatten()[:10_000].quantile(0.9)[None] if bounded else None
                scales = (
                    y.float().abs().amax(-1, keepdim=True).clamp(max=bound if bounded else torch.inf) / largest
                ).clamp(min=floor)
                codes = (y.float() / scales).clamp(-largest, largest)
                expected = {"codes": (codes if quant_dtype == FP8 else codes.round()).to(quant_dtype), "scales": scales}
                outputs = ops.rms_norm_dynamic_per_token_quant(x, weight, 1e-6, quant_dtype, bound, residual)
                contract.check(dict(zip(expected, outputs, strict=True)), expected, dtype)
                if with_residual:
                    assert_same_bits(residual, total)


def test_scaled_int8_quant(device):
    x = torch.tensor([[0.5, 1.5, -2.5, 127.0], [0, 0, 0, 0], [300, -300, torch.nan, 1]], device=device)
    codes, _ = ops.scaled_int8_quant(x, torch.ones(1, device=device))
    assert codes.tolist() == [[0, 2, -2, 127], [0] * 4, [127, -128, 0, 1]]
    codes, scales = ops.scaled_int8_quant(x)
    assert codes[:2].tolist() == [[0, 2, -2, 127], [0] * 4]
    assert scales[:2].tolist() == [[1], [torch.finfo(torch.float32).eps]]
    assert scales[2].isnan()


@pytest.mark.parametrize(("alignment", "strides"), [(1, (1, 7)), (4, (1, 8))])
def test_group_scales_can_be_column_major_powers_of_two(alignment, strides, device):
    x = activations(7, 512, device=device)
    quant = ops.Quant(group_size=128, power_of_two=True, column_major=True, column_alignment=alignment)
    codes, scales = ops.quantize(x, quant)
    wanted = expected_scale(x.view(7, 4, 128).abs().amax(-1)).double().log2().sub(1e-6).ceil().exp2().float()
    assert scales.stride() == strides
    assert torch.equal(scales, wanted)
    assert_same_bits(codes, expected_codes(x, wanted.repeat_interleave(128, 1)))


def test_fnuz_scales_to_224(device):
    x = activations(9, 64, device=device)
    codes, scales = ops.quantize(x, ops.Quant(torch.float8_e4m3fnuz))
    assert codes.float().abs().amax(-1).tolist() == [224] * 9
    assert relative_error(codes.float() * scales, x) < 0.04


@pytest.mark.parametrize(
    ("fused", "unfused"),
    [
        (lambda x, y, q: ops.act_quant(x, "silu", q, up=y), lambda x, y: F.silu(x) * y),
        (lambda x, y, q: ops.act_quant(x, "gelu", q), lambda x, y: F.gelu(x)),
        (lambda x, y, q: ops.act_quant(x, "gelu_tanh", q, up=y), lambda x, y: F.gelu(x, approximate="tanh") * y),
        (lambda x, y, q: ops.act_quant(x, "relu2", q), lambda x, y: x.relu().square()),
        (lambda x, y, q: ops.layer_norm_quant(x, y[0], y[1], 1e-5, q), lambda x, y: F.layer_norm(x, [512], y[0], y[1])),
    ],
    ids=["silu", "gelu", "gelu_tanh", "relu2", "layer_norm"],
)
def test_fused_forms_equal_pytorch_then_quantize(fused, unfused, device):
    x, y = activations(2, 256, 512, device=device)
    quant = ops.Quant(group_size=64)
    outputs = (fused(x, y, quant), ops.quantize(unfused(x, y), quant))
    with Contract() as contract:
        contract.check(*(dict(zip(("codes", "scales"), pair, strict=True)) for pair in outputs), x.dtype)


@pytest.mark.gpu
def test_kernels_launch_on_their_inputs_device():
    x = activations(8, 512, device=f"cuda:{torch.cuda.device_count() - 1}")
    expected = expected_codes(x, expected_scale(x.abs().amax(-1, keepdim=True)))
    ops.quantize(x, ops.Quant())
    # With one GPU there is none to switch from, so the op is told that another is current, and the switch is watched.
    with (
        torch.cuda.device(0),
        mock.patch.object(_compat, "current_device", return_value=-1),
        mock.patch.object(torch.cuda, "_exchange_device", wraps=torch.cuda._exchange_device) as switch,
    ):
        for _ in range(2):  # the second launch takes the short path
            switch.reset_mock()
            assert_same_bits(ops.quantize(x, ops.Quant())[0], expected)
            switch.assert_any_call(x.device.index)
        assert torch.cuda.current_device() == 0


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
            r"scale must have shape \[1\], but has \[4, 1\]",
        ),
        (lambda: ops.scaled_fp8_quant(X, ONE.half()), "scale must be torch.float32"),
        (lambda: ops.scaled_fp8_quant(X, 0.5), "one-element fp32 tensor, but is a float"),
        (lambda: ops.scaled_fp8_quant(X, ONE, scale_ub=ONE), "cannot be combined with a static"),
        (lambda: ops.scaled_fp8_quant(X, scale_ub=torch.ones(2)), r"scale_ub must have shape \[1\]"),
        (lambda: ops.rms_norm_dynamic_per_token_quant(X, X[0], 1e-5, torch.int8, ONE), "INT8 takes no upper bound"),
        (lambda: ops.quantize(X, ops.Quant(group_size=48)), "group_size must be one of"),
        (lambda: ops.quantize(X.repeat(1, 2), ops.Quant(group_size=32, scale=X[:, :1])), r"\[4, 2\].*\[4, 1\]"),
        (lambda: ops.quantize(X, ops.Quant(group_size=32, per_tensor=True)), "cannot be combined"),
        (lambda: ops.quantize(X, ops.Quant(column_major=True)), "needs a group_size"),
        (lambda: ops.quantize(X, ops.Quant(group_size=32, column_alignment=4)), "needs column_major"),
        (lambda: ops.quantize(X, ops.Quant(full_range=True)), "for computed INT8 scales only"),
        (lambda: ops.act_quant(X, "swish", ops.Quant()), "choose from silu"),
        (lambda: ops.act_quant(X, "silu", ops.Quant(), up=X[:2]), r"up must have shape \[4, 32\]"),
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


def test_forward_mode_derivatives_are_those_of_reverse_mode():
    model = torch.nn.Sequential(nn.RMSNorm(32), nn.QuantLinear.from_linear(torch.nn.Linear(32, 16)))
    x, change = torch.randn(2, 4, 32)
    expected = torch.autograd.functional.jacobian(model, x).flatten(2) @ change.flatten()
    with torch.no_grad(), forward_ad.dual_level():
        value, tangent = forward_ad.unpack_dual(model(forward_ad.make_dual(x, change)))
    assert_same_bits(value, model(x))
    torch.testing.assert_close(tangent, expected)
