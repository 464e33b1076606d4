"""Rounding to the weight-only formats."""

import pytest
import torch

from torchweld._checkpoint import rounding
from torchweld._checkpoint.schemes import ON_LOAD
from torchweld._hf.loading import linears
from torchweld._ir.formats import FP4_VALUES, Unpacked, WeightFormat
from torchweld._ir.specs import FP8
from torchweld._ops.weight_only import WeightOnlyLinear
from torchweld._reference import weights

N, K = 24, 192


def blank(codes, group_size, scales, zeros=False, global_scale=False, shuffled=False):
    format = WeightFormat(codes, group_size)
    shape = N, format.groups(K)
    return Unpacked(
        format,
        torch.zeros(N, K, dtype=FP8 if codes == "fp8" else torch.uint8),
        torch.ones(shape).to(scales),
        torch.zeros(shape, dtype=torch.uint8) if zeros else None,
        torch.ones(1) if global_scale else None,
        (torch.randperm(K) // group_size).int() if shuffled else None,
    )


def assert_nearest(layer, weight, relative_error):
    """No other code comes closer under the same scale, and the scales waste none of the range."""
    held = layer.unpacked()
    error = (weights.dequantized(held) - weight).abs()
    for code in range(16 if held.format.codes.endswith("4") else 256):
        codes = torch.full(weight.shape, code, dtype=torch.uint8).view(held.codes.dtype)
        other = (weights.dequantized(held._replace(codes=codes)) - weight).abs()
        assert not (other < error - 1e-6 * weight.abs()).any()
    assert (error.norm(dim=1) <= relative_error * weight.float().norm(dim=1)).all()


@pytest.mark.parametrize(
    ("format", "relative_error"),
    [
        (("int4", 128, torch.bfloat16), 0.15),
        (("int4", 64, torch.float16, True), 0.11),
        (("int4", 64, torch.bfloat16, True, False, True), 0.11),
        (("int8", 0, torch.float32, True), 0.01),
        (("int8", 32, torch.bfloat16, False, False, True), 0.01),
        (("fp8", 0, torch.float32), 0.035),
        (("fp8", 128, torch.float16), 0.035),
        (("fp4", 16, FP8, False, True), 0.13),
        (("fp4", 32, torch.float8_e8m0fnu), 0.16),
    ],
    ids=str,
)
def test_a_layer_takes_a_new_weight_in_its_own_format_and_memory(format, relative_error):
    torch.manual_seed(0)
    layer = WeightOnlyLinear(old := blank(*format))
    addresses = [buffer.data_ptr() for buffer in layer.buffers()]
    weight = torch.randn(N, K) * torch.logspace(-2, 0, N)[:, None]
    weight[3] = 0
    rounding.requantize_(layer, weight)
    assert_nearest(layer, weight, relative_error)
    assert addresses == [buffer.data_ptr() for buffer in layer.buffers()]
    assert old.g_idx is None or torch.equal(layer.unpacked().g_idx, old.g_idx)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(("quant", "relative_error"), [("int4", 0.15), ("int8-weights", 0.01), ("fp8-weights", 0.035)])
def test_rounding_in_pieces_gives_symmetric_codes_with_scales_in_the_weights_dtype(quant, relative_error, dtype):
    torch.manual_seed(0)
    weight = (torch.randn(N, K) * torch.logspace(-3, 0, N)[:, None]).to(dtype)
    layer = linears.from_values([(0, weight[:5]), (5, weight[5:])], weight.shape, None, ON_LOAD[quant], weight.device)
    held = layer.unpacked()
    assert (held.scales.dtype, held.scales.shape, held.zeros) == (dtype, (N, 2 if quant == "int4" else 1), None)
    assert_nearest(layer, weight, relative_error)
    before = rounding.dequantized(layer)
    rounding.requantize_(layer, weight)
    assert torch.equal(rounding.dequantized(layer), before)


def test_fp4_ties_go_to_the_even_code():
    layer, values = WeightOnlyLinear(blank("fp4", 32, torch.float8_e8m0fnu)), torch.tensor(FP4_VALUES)
    row = torch.cat([(values[1:] + values[:-1]) / 2, values[-1:]])
    rounding.requantize_(layer, row.repeat(N, K // 8))
    assert rounding.dequantized(layer)[0, :8].tolist() == [0, 1, 1, 2, 2, 4, 4, 6]


def test_a_weight_of_another_shape_is_refused():
    with pytest.raises(ValueError, match=r"shape \[1, 192\], but the layer's is \[24, 192\]"):
        rounding.requantize_(WeightOnlyLinear(blank("int4", 128, torch.bfloat16)), torch.ones(1, K))
