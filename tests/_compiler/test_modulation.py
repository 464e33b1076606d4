"""Norms whose scale and shift have a row for each sample or token, as in diffusion transformers."""

import contextlib
import dataclasses

import pytest
import torch
import torch.nn.functional as F
from support.calls import call
from support.cases import EPILOGUES, activations
from support.checks import assert_same_bits
from support.graphs import rewrite
from support.interpreter import INTERPRETED, exact_arithmetic, on_this_gpu

from torchweld import ops
from torchweld._ir.operands import mapped
from torchweld._ir.specs import Add, LayerNorm, RowOp
from torchweld._ir.steps import parse
from torchweld._ops.rows import RowFamily

WIDTH = 96


def quantized(rows):
    return dict(zip(("codes", "scales"), ops.quantize(rows, ops.Quant()), strict=True))


def by_sample(x, table):
    shift, scale = table[:, 0].chunk(2, dim=1)
    return F.rms_norm(x, [WIDTH], eps=1e-6) * (1 + scale[:, None]) + shift[:, None]


def by_token(x, table):
    shift, scale = table.float().chunk(2, dim=2)
    return (F.rms_norm(x.float(), [WIDTH]) * (1 + scale) + shift).type_as(x)


def by_frame(x, table):
    frames = x.unflatten(1, (2, -1))
    return F.rms_norm(frames, [WIDTH]) * table[:, :2, None, :WIDTH]


@pytest.mark.sweep
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("batch", [2, 3])
@pytest.mark.parametrize("block", [by_sample, by_token, by_frame])
def test_a_modulated_norm_fuses_at_any_batch(block, batch, dynamic):
    x, table = activations(batch, 6, WIDTH), torch.randn(batch, 6, 2 * WIDTH).bfloat16()
    result = rewrite(lambda *inputs: quantized(block(*inputs)), x, table, dynamic=dynamic)
    assert [reason.split()[0] for reason in result.fused] == ["modulated"]


GATED_SUMS = {
    "by sample": lambda x, h, table: h + table[:, :1, :WIDTH] * x,
    "by token, in fp32": lambda x, h, table: (h.float() + x * table[..., WIDTH:].float()).type_as(h),
    "by column": lambda x, h, table: x * table[0, 0, :WIDTH] + h,
}


@pytest.mark.sweep
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("gate", GATED_SUMS)
def test_a_gated_residual_joins_its_norm(gate, batch, dynamic):
    def block(x, h, table):
        return (total := GATED_SUMS[gate](x, h, table)), quantized(F.rms_norm(total, [WIDTH]))

    x, h = (activations(batch, 6, WIDTH) for _ in range(2))
    result = rewrite(block, x, h, torch.randn(batch, 6, 2 * WIDTH).bfloat16(), dynamic=dynamic)
    assert (result.fused, result.count(torch.ops.aten.mul.Tensor)) == (["gated add + RMSNorm + per-token FP8"], 0)


def test_a_gate_for_each_position_stays_in_the_graph():
    x, h, gate = activations(4, 4, WIDTH), activations(4, 4, WIDTH), torch.randn(1, 4, WIDTH).bfloat16()
    result = rewrite(lambda x, h, gate: quantized(F.rms_norm(h + gate * x, [WIDTH])), x, h, gate)
    assert result.fused == ["add + RMSNorm + per-token FP8"]


def test_a_row_for_each_position_is_no_modulation():
    """Its rows repeat from sample to sample, and not in runs."""
    x, scale = activations(4, 4, WIDTH), torch.randn(1, 4, WIDTH).bfloat16()
    assert rewrite(lambda x, scale: quantized(F.rms_norm(x, [WIDTH]) * (1 + scale)), x, scale).fused == []


@contextlib.contextmanager
def row_kernel(device):
    with contextlib.ExitStack() as stack:
        if device == "cpu":
            stack.enter_context(on_this_gpu(INTERPRETED))
            stack.enter_context(exact_arithmetic())
        stack.enter_context(pytest.MonkeyPatch.context()).delattr(RowFamily, "reference")
        yield


def modulated(x, samples):
    shift, scale = torch.randn(samples, 1, 2 * x.shape[-1], device=x.device).to(x.dtype).chunk(2, -1)
    dtypes = dict.fromkeys(("normed_dtype", "weighted_dtype", "dtype"), x.dtype)
    flags = {"modulates_weight": True, "modulates_bias": True, "weight_steps": parse("add 1.0")}
    return RowOp(LayerNorm(x, scale, shift, 1e-6, **dtypes, **flags), EPILOGUES["token"](x))


@pytest.mark.parametrize(("samples", "tokens", "width"), [(3, 7, 40), (4, 1, 3072), (2, 2, 40000)], ids=str)
def test_a_sample_gets_the_bits_that_it_gets_alone(samples, tokens, width, kernel_device):
    op = modulated(x := activations(samples, tokens, width).to(kernel_device), samples)
    gate = torch.randn_like(op.producer.weight)
    op = dataclasses.replace(op, add=Add(torch.randn_like(x), x.dtype, True, gate=gate, gated_dtype=x.dtype))
    with row_kernel(kernel_device):
        together = call(op)
        for sample in range(samples):
            alone = mapped(op, lambda tensor, sample=sample: tensor[sample])
            plain = dataclasses.replace(alone.producer, modulates_weight=False, modulates_bias=False)
            for name, expected in call(dataclasses.replace(alone, producer=plain)).items():
                assert_same_bits(together[name].chunk(samples)[sample].view(expected.shape), expected)


@pytest.mark.full
def test_through_inductor_at_each_batch_size(device):
    def block(x, table):
        shift, scale = table.chunk(2, dim=1)
        return quantized(F.layer_norm(x, [WIDTH]) * (1 + scale[:, None]) + shift[:, None])

    compiled = torch.compile(block, backend="torchweld", fullgraph=True)
    x, table = activations(3, 50, WIDTH).to(device), torch.randn(3, 2 * WIDTH, device=device).bfloat16()
    alone = [compiled(x[at : at + 1].clone(), table[at : at + 1].clone())["codes"] for at in range(3)]
    for batch in (2, 3):
        assert_same_bits(compiled(x[:batch], table[:batch])["codes"], torch.cat(alone[:batch]))


def test_rows_that_do_not_divide_are_an_error(kernel_device):
    x = activations(2, 3, 40).to(kernel_device)
    with row_kernel(kernel_device):
        call(modulated(x, 2))
        with pytest.raises(ValueError, match="must divide those of x"):
            call(modulated(x, 4))
