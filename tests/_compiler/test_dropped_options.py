"""Arguments and constants that a lowering or a recogniser could overlook."""

import pytest
import torch
import torch.nn.functional as F
from support.cases import activations
from support.checks import assert_same_bits
from support.graphs import rewrite
from support.weight_only import make_layer

FP8 = torch.float8_e4m3fn


@pytest.mark.parametrize("needs_gradients", [False, True])
def test_a_matmul_that_scales_its_result(needs_gradients, device):
    def function(a, b, one, scale, other):
        return torch._scaled_mm(a, b.t(), one, one, scale_result=scale, out_dtype=FP8), other.t()

    a, b = torch.randn(2, 16, 32, device=device).to(FP8)
    one, scale = (torch.tensor(each, device=device) for each in (1.0, 4.0))
    arguments = a.clone(), b.clone(), one, scale, torch.ones(2, 3, device=device, requires_grad=needs_gradients)
    expected = function(*arguments)[0]
    assert device == "cuda" or not torch.equal(expected.float(), function(a, b, one, one, arguments[-1])[0].float())
    assert_same_bits(torch.compile(function, backend="torchweld", fullgraph=True)(*arguments)[0], expected)


@pytest.mark.parametrize(
    "pad", [lambda y: F.pad(y, (0, 32), value=-0.0), lambda y: torch.cat([y, y.new_full([7, 32], -0.0)], -1)]
)
def test_a_pad_of_negative_zeros_keeps_their_sign(pad):
    result = rewrite(lambda x: pad(F.rms_norm(x, [96])), x := activations(7, 96))
    assert result.function(x)[:, 96:].signbit().all()


def test_codes_that_a_guard_sets_to_negative_zero_keep_its_sign():
    def function(x):
        y = F.silu(x).float()
        scale = y.abs().amax(-1, keepdim=True) / 448
        return torch.where(scale > 1e-6, y / scale, -0.0).clamp(-448, 448).to(FP8), scale

    x = activations(4, 64) * torch.tensor([[1], [1e-6], [0], [1]]).bfloat16()
    codes, _ = rewrite(function, x).function(x)
    assert (codes[1:3].view(torch.uint8) == 128).all()


def test_the_cpp_wrapper_is_turned_off_with_a_warning(caplog):
    layer, x = make_layer("int4", 8, 128), torch.randn(4, 128).bfloat16()
    assert_same_bits(torch.compile(layer, backend="torchweld", options={"cpp_wrapper": True})(x), layer(x))
    assert "without Inductor's cpp_wrapper" in caplog.text
