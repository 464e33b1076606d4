"""Inputs that have broken other fused kernels and passes, each as a user would meet it. "Right" is eager code.

Those that need ranks, a second process or a bare kernel are beside the tests of that part.
"""

import contextlib
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support.cases import activations, norm_weight
from support.checks import Contract, assert_same_bits, relative_error
from support.graphs import OPS, assert_meets_contract, rewrite, rewrites
from support.interpreter import INTERPRETED, exact_arithmetic, on_this_gpu, running_kernels
from support.models import quant_linear

from torchweld import _compat, nn, ops
from torchweld._compiler.backend import entry
from torchweld._ir.gpus import Gpu
from torchweld._kernels.common.launcher import Launcher
from torchweld._ops.rows import RowFamily

FP8, BF16 = torch.float8_e4m3fn, torch.bfloat16


def norm(x, weight):
    v = x.float()
    return weight * (v * torch.rsqrt(v.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def in_groups(y, adjust=lambda scales: scales):
    groups = y.float().view(len(y), y.shape[1] // 128, 128)
    scales = adjust(groups.abs().amax(-1).clamp(min=1e-10) / 448)
    return {"codes": (groups / scales[..., None]).clamp(-448, 448).to(FP8).view(y.shape), "scales": scales}


def own(y, **keywords):
    return dict(zip(("codes", "scales"), ops.quantize(y, ops.Quant(**keywords)), strict=True))


def fused(function, *args, fewest_codes=100_000, **keywords):
    def check(*arguments):
        assert_meets_contract(*arguments, fewest_codes=fewest_codes)

    return rewrite(function, *args, passes=entry.pipeline(()), check=check, **keywords)


@pytest.mark.parametrize(
    "quantize",
    [lambda y: own(y, group_size=128, power_of_two=True), lambda y: in_groups(y, lambda s: s.log2().ceil().exp2())],
    ids=["own", "by hand"],
)
def test_power_of_two_scales_survive_the_rewrite(quantize, device):
    x, weight = activations(256, 512, device=device), norm_weight(512, device=device)
    result = fused(lambda x, weight: quantize(norm(x, weight)), x, weight)
    assert rewrites(result.report) == {"norm_quant": 1}
    assert (result.function(x, weight)["scales"].frexp().mantissa == 0.5).all()


@pytest.mark.parametrize("offset", [0, 1], ids=["w", "1 + w"])
def test_an_fp32_weight_on_bf16_rows_fuses_in_every_variant(offset, device):
    x, residual = activations(2, 256, 512, device=device)
    weight, scale = norm_weight(512, torch.float32, device) - offset, torch.tensor([0.03], device=device)
    epilogues = [
        lambda y: {"codes": own(y, scale=scale)["codes"]},
        own,
        in_groups,
        lambda y: own(y, dtype=torch.int8),
        lambda y: {"padded": F.pad(y, (0, 128))},
    ]

    def variant(x, residual, epilogue):
        total = x if residual is None else x + residual
        y = norm(total, 1 + weight if offset else weight).to(BF16)
        return epilogue(y) | ({} if residual is None else {"residual": total})

    def check(compiled, eager, *args):
        with Contract() as contract:
            for actual, expected in zip(compiled(*args), eager(*args), strict=True):
                contract.check(actual, expected, BF16)

    def every(x, residual):
        return [variant(x, added, epilogue) for added in (None, residual) for epilogue in epilogues]

    result = rewrite(every, x, residual, check=check)
    assert result.report.counts == {"norm_quant": 8, "norm_pad": 2}
    assert sum(reason.startswith("add") for reason in result.fused) == 5


def test_a_norm_with_a_router_a_pad_and_a_third_reader(device):
    x, residual = activations(2, 37, 2880, device=device)
    weight, router = norm_weight(2880, device=device), torch.eye(2880, 32, dtype=BF16, device=device)

    def layer(x, residual):
        y = norm(total := x + residual, weight)
        return {"logits": y @ router, "padded": F.pad(y, (0, 192)), "third": y.abs(), "residual": total}

    result = fused(layer, x, residual)
    assert (result.count(OPS.add_rms_norm_pad), result.count(torch.ops.aten.rsqrt)) == (1, 0)


def test_a_view_between_the_norm_and_the_quantizer(device):
    x, residual = activations(2, 1, 256, 512, device=device)
    weight = norm_weight(512, device=device)
    result = fused(lambda x, residual: own(norm(x + residual, weight).view(-1, 512)), x, residual)
    assert result.count(OPS.add_rms_norm_quant) == 1


def test_each_side_of_the_matmuls_threshold_runs_its_kernel(device, fresh_plans):
    model = torch.nn.Sequential(
        nn.RMSNorm(7168, dtype=torch.float16, device=device), quant_linear(7168, 16, None, device)
    )
    rows = [activations(tokens, 7168, dtype=torch.float16, device=device) for tokens in (127, 128, 129)]
    torch._dynamo.mark_dynamic(rows[0], 0)
    ran, products = [], [model(x) for x in rows]
    result = rewrite(model, rows[0], passes=entry.pipeline(()), check=lambda compiled, _, x: compiled(x))
    for x, expected in zip(rows, products, strict=True):
        with (
            on_this_gpu(INTERPRETED) if device == "cpu" else contextlib.nullcontext(),
            mock.patch.object(Gpu, "is_measured", True),
            mock.patch.object(Launcher, "__call__", autospec=True, side_effect=Launcher.__call__) as launches,
            mock.patch.object(_compat, "scaled_mm", wraps=torch._scaled_mm if x.is_cuda else _scaled_mm) as pytorchs,
            mock.patch.object(_compat, "CUBLAS_SCALES_ROWS", True),
            mock.patch.object(RowFamily, "plan_kernels", return_value=None),
            exact_arithmetic(),
        ):
            assert relative_error(result.function(x), expected) < 0.005
        ran.append(
            [call.args[0].kernel.__name__ for call in launches.call_args_list] + ["cuBLAS"] * pytorchs.call_count
        )
    persists = device == "cuda" and _compat.has_known_gluon()
    assert ran == [["matmul_kernel"], ["matmul_kernel"], ["persistent_kernel" if persists else "cuBLAS"]]
    assert len(result.graphs) == 1


def _scaled_mm(codes, weight, scale, weight_scale, bias, _, dtype, fast):
    """A CPU's takes no scales for rows."""
    return (codes.float() @ weight.float() * scale * weight_scale).to(dtype)


def test_rows_padded_to_four_take_no_guard_from_the_example(device):
    linear, weight = quant_linear(256, 32, None, device), norm_weight(256, device=device)

    def layer(x):
        y = norm(x, weight)
        return linear(F.pad(y, (0, 0, 0, -len(y) % 4)))[: len(y)] + x[:, :32]  # torch 2.16 guards on a returned view

    def check(compiled, eager, x):
        actual, expected = compiled(x), eager(x)
        assert actual.shape == expected.shape == (len(x), 32)
        assert relative_error(actual, expected) < 0.005

    torch._dynamo.mark_dynamic(x := activations(8192, 256, device=device), 0)
    result = rewrite(layer, x, passes=entry.pipeline(()), check=check)
    for tokens in (7, 8, 129):
        check(result.function, layer, activations(tokens, 256, device=device))
    assert (result.count(OPS.matmul), len(result.graphs)) == (1, 1)


@pytest.mark.parametrize("start", [0, 1], ids=["first columns", "odd offset"])
def test_a_strided_input(start, device):
    base, weight = activations(128, 2112, device=device), norm_weight(1536, device=device)
    result = fused(lambda x: own(norm(x, weight)), base[:, start : start + 1536])
    assert rewrites(result.report) == {"norm_quant": 1}


def test_a_scale_for_each_token_is_refused_for_groups():
    with pytest.raises(ValueError, match=r"with shape \[7, 4\], but a scale of shape \[7, 1\]"):
        ops.quantize(activations(7, 512), ops.Quant(group_size=128, scale=torch.ones(7, 1)))


def test_column_major_scales_keep_their_strides(device):
    x, weight = activations(7, 512, device=device), norm_weight(512, device=device)
    result = fused(
        lambda x: own(norm(x, weight), group_size=128, column_major=True, column_alignment=4), x, fewest_codes=7 * 512
    )
    assert (rewrites(result.report), result.function(x)["scales"].stride()) == ({"norm_quant": 1}, (1, 8))


@pytest.mark.parametrize(
    "quantize", [own, lambda y: own(y, group_size=128), in_groups], ids=["token", "own", "by hand"]
)
def test_a_zero_row_a_zero_group_and_no_rows(quantize, device):
    x, weight = activations(256, 512, device=device), norm_weight(512, device=device)
    x[1], x[2, 128:256] = 0, 0
    result = fused(lambda x: quantize(norm(x, weight)), x)
    codes, scales = result.function(x).values()
    assert rewrites(result.report) == {"norm_quant": 1}
    assert not codes[1].float().any()
    assert not codes[2, 128:256].float().any()
    assert (scales > 0).all()
    assert [len(each) for each in result.function(x[:0]).values()] == [0, 0]


def test_nan_in_padding_rows_leaves_the_real_rows_alone(device):
    first, gate, up, down = (
        nn.RMSNorm(256, dtype=BF16, device=device),
        *(quant_linear(256, 256, None, device) for _ in range(3)),
    )

    def mlp(x):
        y = first(x)
        return down(F.silu(gate(y)) * up(y))

    clean = activations(16, 256, device=device)
    padded = torch.cat([clean[:5], torch.full_like(clean[5:], torch.nan)])
    result = rewrite(mlp, clean, passes=entry.pipeline(()), check=lambda compiled, _, x: compiled(x))
    with running_kernels(device):
        actual, expected = result.function(padded), result.function(clean)
    assert result.count(OPS.matmul_act_quant) == 1
    assert_same_bits(actual[:5], expected[:5])
    assert actual[5:].isnan().all()


def test_a_value_is_rounded_to_fp8_once(device):
    x, one = torch.full((2, 64), 400.2, device=device), torch.ones(1, device=device)
    result = rewrite(lambda x: (x / one).clamp(-448, 448).to(FP8), x)
    assert result.report.counts == {"quant": 1}
    assert (result.function(x).float() == 416).all()


@pytest.mark.gpu
def test_two_hundred_runs_give_the_same_bits():
    x, residual = activations(2, 2048, 1024, device="cuda")
    arguments = x, norm_weight(1024, device="cuda"), 1e-6, ops.Quant(group_size=64)
    first, *others = (ops.rms_norm_quant(*arguments, residual=residual) for _ in range(200))
    for outputs in others:
        for actual, expected in zip(outputs, first, strict=True):
            assert_same_bits(actual, expected)
