"""The weight-only layer: what it keeps of a weight, what it stores, and its gradients."""

import io

import pytest
import torch
import torch.nn.functional as F
from support.checks import assert_same_bits, relative_error
from support.weight_only import FORMATS, make_layer, make_linear, make_weight

from torchweld._ir.formats import FP4_VALUES, Unpacked, WeightFormat
from torchweld._ir.specs import FP8, Activate, LinearOp
from torchweld._ops import registry
from torchweld._ops.weight_only import WeightOnlyLinear
from torchweld._reference import packing
from torchweld._reference.weights import dequantized

DEPTH = 200
ORDERS = {
    "in_order": lambda groups: None,
    "shuffled": lambda groups: (torch.randperm(DEPTH) % groups).int(),
    "uneven": lambda groups: (torch.rand(DEPTH) ** 3 * max(groups - 1, 1)).int(),  # as a rank's part; one is empty
}


def assert_same_weight(actual, expected):
    assert actual.format == expected.format
    for one, other in zip(actual[1:], expected[1:], strict=True):
        assert (one is None) == (other is None)
        if one is not None:
            assert one.dtype == other.dtype
            assert torch.equal(one.view(torch.uint8), other.view(torch.uint8))


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("name", [*FORMATS, ("int4", 25, None, True)], ids=str)
def test_a_layer_keeps_its_weight_and_multiplies_by_its_values(name, order, device):
    g_idx = ORDERS[order](make_weight(name, 1, DEPTH).scales.shape[1])
    first, second = (make_weight(name, 9, DEPTH, device=device, g_idx=g_idx) for _ in range(2))
    layer, x = WeightOnlyLinear(first), torch.randn(2, 3, DEPTH, device=device)
    assert_same_weight(layer.unpacked(), first)
    addresses = [each.data_ptr() for each in layer.buffers()]
    layer.store_(second)
    assert addresses == [each.data_ptr() for each in layer.buffers()]
    assert_same_weight(layer.unpacked(), second)
    assert_same_bits(layer.weight.clone(), dequantized(second))
    assert relative_error(layer(x), x.double() @ dequantized(second).double().t()) < 1e-5


def test_the_sixteen_codes_and_a_last_group_that_is_short():
    codes, scales = torch.arange(16, dtype=torch.uint8)[None], torch.tensor([[1.0, -2.0]])
    assert dequantized(Unpacked(WeightFormat("fp4", 8), codes, scales)).tolist() == [
        [*FP4_VALUES, *(2 * value for value in FP4_VALUES)]
    ]
    weight = Unpacked(WeightFormat("int4", 12), codes, scales, torch.tensor([[3, 13]], dtype=torch.uint8))
    assert dequantized(weight).tolist() == [[*range(-3, 9), 2, 0, -2, -4]]


def test_the_layout_that_stored_layers_name_stays_as_it_is():
    inputs = torch.arange(128, dtype=torch.uint8)[None]
    bytes_of_word = packing.packed(inputs, 8).view(torch.uint8).view(32, 4).tolist()
    assert [bytes_of_word[word] for word in (0, 1, 4, 16)] == [
        [0, 8, 1, 9],
        [16, 24, 17, 25],
        [2, 10, 3, 11],
        [64, 72, 65, 73],
    ]
    assert packing.packed(inputs // 8, 4)[0, :2].tolist() == [0x32103210, 0x76547654]
    assert packing.packed(inputs % 8, 4)[0, [0, 4]].tolist() == [0x11110000, 0x33332222]
    assert list(make_layer("int4_zeros", 4, 64).state_dict()) == ["int4_g32_v1", "scales", "zeros"]


def test_a_layer_comes_back_from_a_state_dict_and_from_a_pickle():
    layer, other = (make_layer("int4_zeros", 8, DEPTH, biased=True, g_idx=ORDERS["shuffled"](7)) for _ in range(2))
    other.load_state_dict(layer.state_dict())
    torch.save(layer, file := io.BytesIO())
    for each in (other, torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert_same_weight(each.unpacked(), layer.unpacked())
        assert torch.equal(each.bias, layer.bias)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (("fp4", 128, None, False), "it has fp4_g128_v1, scales, but .* need int4_g128_v1, scales"),
        (("int4", 112, None, False), "it has int4_g112_v1"),
        (("int4", 128, None, True), "it has int4_g128_v1, scales, zeros"),
        (("int4", 128, torch.float32, False), "scales is torch.float32, but needs torch.bfloat16"),
    ],
)
def test_a_weight_of_another_format_is_refused_and_changes_nothing(other, message):
    layer = WeightOnlyLinear(weight := make_weight("int4", 8, DEPTH))
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict(make_layer(other, 8, DEPTH).state_dict(), strict=False)
    with pytest.raises(ValueError, match="the layer holds int4"):
        layer.store_(make_weight(other, 8, DEPTH))
    assert_same_weight(layer.unpacked(), weight)


@pytest.mark.parametrize("name", ["nvfp4", "mxfp4"])
def test_an_8_bit_scale_that_is_nan_is_refused(name):
    layer, state = make_layer(name, 8, DEPTH), make_layer(name, 8, DEPTH).state_dict()
    layer.load_state_dict(state)
    state["scales"].view(torch.uint8)[3, 1] = 255
    with pytest.raises(RuntimeError, match="scales holds NaN"):
        layer.load_state_dict(state)


def test_bad_operands_are_named():
    weight = make_weight("int4", 8, DEPTH)
    for changes, message in [
        ({"scales": weight.scales[:, :1]}, r"scales must have shape \[8, 2\]"),
        ({"codes": weight.codes.char()}, "codes must be torch.uint8"),
        ({"format": WeightFormat("int3", 128)}, "int3"),
        ({"g_idx": torch.full((DEPTH,), 2)}, "g_idx holds 2"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            WeightOnlyLinear(weight._replace(**changes))
    with pytest.raises(ValueError, match="g_idx is not the layer's"):
        WeightOnlyLinear(weight).store_(weight._replace(g_idx=ORDERS["shuffled"](2)))
    with pytest.raises(ValueError, match=r"takes 200 features, but the input has shape \[2, 100\]"):
        WeightOnlyLinear(weight)(torch.randn(2, 100))


def test_a_nan_code_spoils_its_own_channel():
    weight = make_weight("fp8", 4, DEPTH)
    weight.codes[2, 7] = torch.tensor(torch.nan).to(FP8)
    assert WeightOnlyLinear(weight).scales.isnan().flatten().tolist() == [False, False, True, False]


@pytest.mark.parametrize("order", ["in_order", "uneven"])
@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_gradients_reach_the_input_and_the_bias(backend, order, device):
    layer = make_layer("int4_zeros", 24, DEPTH, torch.float32, device, True, ORDERS[order](7)).requires_grad_()
    x, grad = torch.randn(2, 3, DEPTH, device=device, requires_grad=True), torch.randn(2, 3, 24, device=device)
    run = torch.compile(layer, backend=backend, fullgraph=True) if backend else layer
    actual = torch.autograd.grad(run(x).mul_(2), (x, layer.bias), grad)
    expected = torch.autograd.grad(2 * F.linear(x, dequantized(layer.unpacked()), layer.bias), (x, layer.bias), grad)
    torch.testing.assert_close(actual, expected)


@pytest.mark.full
@pytest.mark.parametrize("act", [None, Activate("silu", *[torch.float32] * 3)], ids=["linear", "linear_act"])
def test_the_ops_pass_opcheck(act, device):
    op = LinearOp(make_linear("awq", 3, [8, 8], DEPTH, device=device, biased=True), act)
    assert set(torch.library.opcheck(*registry.encode(op)).values()) == {"SUCCESS"}


def test_forward_derivatives_autocast_and_no_rows():
    layer, x = make_layer("nvfp4", 24, DEPTH), torch.randn(3, DEPTH)
    torch.testing.assert_close(*torch.func.jvp(layer, (x,), (x,)))
    with torch.autocast("cpu", torch.bfloat16):
        assert_same_bits(layer(x), F.linear(x, dequantized(layer.unpacked())))
    assert layer(x[:0]).shape == (0, 24)
