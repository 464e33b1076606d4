"""The `matmul` fusions for weight-only layers, and for 16-bit ones on an H100, and `norm` before them."""

import dataclasses
import functools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support import calls, engines
from support.checks import relative_error
from support.graphs import OPS, rewrite
from support.interpreter import planning_anew, running_kernels
from support.mixtures import mixture
from support.processes import launched_kernels
from support.weight_only import make_layer

import torchweld
from torchweld._compiler.backend import entry
from torchweld._hf import head
from torchweld._ir.gpus import NAMED, installed
from torchweld._ir.specs import Linear, LinearOp, Weight
from torchweld._kernels.linear.plan import LinearKernel

aten = torch.ops.aten
DEPTH = 128


def layer(name, depth, channels, biased=False):
    if name is None:
        return torch.nn.Linear(depth, channels, biased, dtype=torch.bfloat16).requires_grad_(False)
    return make_layer(name, channels, depth, biased=biased)


class MLP(torch.nn.Module):
    def __init__(self, name="int4", biased=False, act=F.silu, up=None):
        super().__init__()
        self.gate, self.up = layer(name, DEPTH, 48, biased), layer(up or name, DEPTH, 48, biased)
        self.down, self.act = layer(name, 48, 16), act

    def forward(self, x):
        return self.down(self.act(self.gate(x)) * self.up(x))


def rows(tokens=6, device="cpu"):
    return torch.randn(2, tokens // 2, DEPTH, device=device).bfloat16()


@torch.no_grad()
def within_a_rounding(compiled, eager, *args):
    actual, expected = compiled(*args), eager(*args)
    assert (actual.dtype, actual.shape, actual.stride()) == (expected.dtype, expected.shape, expected.stride())
    assert relative_error(actual, expected) <= 2**-7


def fuse(function, *args, disable=(), gpu="h100", **options):
    """On a CPU the result must keep its bits."""
    return rewrite(function, *args, passes=entry.pipeline(disable, NAMED[gpu]), **options)


def counts(result):
    return tuple(result.report.counts[name] for name in ("matmul", "matmul_group", "matmul_act"))


@pytest.mark.sweep
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", ["int4_zeros", "nvfp4", None])
def test_three_projections_of_one_input_are_one_op(name, dynamic):
    layers = torch.nn.ModuleList(layer(name, DEPTH, channels, biased=True) for channels in (64, 16, 16))
    result = fuse(lambda x: [each(x) for each in layers], rows(), dynamic=dynamic)
    assert (counts(result), result.count(OPS.linear), result.count(aten.addmm)) == ((3, 1, 0), 1, 0)


@pytest.mark.sweep
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(("name", "act"), [("int4", F.silu), (None, torch.nn.GELU("tanh"))], ids=["int4", "bf16"])
def test_an_mlp_is_two_ops(name, act, dynamic):
    result = fuse(MLP(name, act=act), rows(), dynamic=dynamic, check=within_a_rounding)
    assert (counts(result), result.count(OPS.linear_act), result.count(OPS.linear)) == ((3, 1, 1), 1, 1)
    assert any(reason.startswith("matmul + gated ") for reason in result.fused)


def test_16_bit_layers_stay_with_pytorch_where_the_kernel_is_untimed():
    result = fuse(MLP(None), rows(), gpu="a100", check=within_a_rounding)
    assert (result.fused, result.count(aten.mm)) == ([], 3)


@pytest.mark.parametrize("tokens", [1, 70])
def test_only_a_router_in_fp32_reads_its_16_bit_operands_unwidened(tokens, kernel_device):
    """Tensor cores keep a few bits less of a sum than fp32 does, so other code that asks for fp32 gets it."""
    block = torchweld.quantize_(mixture("glm4_moe").to(kernel_device, torch.bfloat16), "fp8").model.layers[0].mlp
    x, weight = torch.randn(tokens, DEPTH, device=kernel_device).bfloat16(), block.gate.weight
    result = fuse(block, x[None], check=within_a_rounding)
    assert (result.count(OPS.router), result.count(OPS.linear), result.count(aten.mm)) == (1, 1, 0)
    assert fuse(lambda x: F.linear(x.float(), weight.float()), x).count(OPS.linear) == 0
    if kernel_device == "cuda":  # DeepSeek's sizes
        x, weight = (torch.randn(rows, 7168, device="cuda").bfloat16() for rows in (tokens**2, 256))
    with running_kernels(kernel_device):
        (logits,) = calls.call(LinearOp(Linear(x, [Weight(weight)], in_fp32=True))).values()
    assert logits.dtype == torch.float32
    assert relative_error(logits, x.double() @ weight.double().t()) < (1e-4 if x.is_cuda else 1e-5)


def test_an_activation_with_no_gate():
    first = layer("int8", DEPTH, 32, biased=True)
    result = fuse(lambda x: F.relu(first(x)).square(), rows())
    assert result.fused[:2] == ["weight-only INT8 matmul", "matmul + squared ReLU"]


@pytest.mark.parametrize(
    ("name", "expected", "ops"),
    [("matmul", (0, 0, 0), 3), ("matmul_group", (3, 0, 0), 3), ("matmul_act", (3, 1, 0), 2)],
)
def test_each_rewrite_can_be_disabled(name, expected, ops):
    result = fuse(MLP(), rows(), disable=[name])
    assert (counts(result), result.count(OPS.linear), f"{name} is disabled" in result.missed) == (expected, ops, True)


def test_formats_that_differ_and_a_product_with_another_reader():
    result = fuse(MLP(up="int4_zeros"), rows())
    assert (counts(result), "differ in their input, their format" in result.missed) == ((3, 0, 0), True)
    model = MLP()
    result = fuse(lambda x: (F.silu(gate := model.gate(x)) * model.up(x), gate), rows())
    assert (counts(result), "other code reads the same product" in result.missed) == ((2, 1, 0), True)


def test_a_fourth_weight_or_another_order_takes_another_launch():
    layers = [layer("int4_zeros", DEPTH, 8, biased=True) for _ in range(4)]
    layers.append(make_layer("int4_zeros", 8, DEPTH, biased=True, g_idx=(torch.randperm(DEPTH) // 32).int()))
    result = fuse(lambda x: [each(x) for each in layers], rows())
    assert (counts(result), result.count(OPS.linear)) == ((5, 1, 0), 3)


def test_16_bit_products_that_the_kernel_does_not_take():
    def function(x, weight, bias):
        scaled = torch.addmm(bias, x, weight.t(), alpha=2)
        return (
            F.linear(x.repeat(20, 1), weight),
            F.linear(x[:, ::2], weight[:, ::2]),
            scaled,
            x.float() @ weight.float().t(),
        )

    result = fuse(function, rows(8)[0], *(torch.randn(shape).bfloat16() for shape in ((8, DEPTH), 8)))
    assert result.fused == []
    assert all(reason in result.missed for reason in ("it has 80 rows", "not a dense matrix", "scales a term"))


class Block(torch.nn.Module):
    def __init__(self, name, norm):
        super().__init__()
        self.norm, self.mlp = norm(DEPTH).bfloat16().requires_grad_(False), MLP(name)
        self.norm.weight.normal_(1, 0.2)

    def forward(self, x, residual):
        return self.mlp(self.norm(total := x + residual)), total


@pytest.mark.sweep
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("norm", [torch.nn.RMSNorm, torchweld.nn.RMSNorm])
@pytest.mark.parametrize("name", ["int4", None])
def test_the_norm_before_a_linear_op_takes_the_row_kernel(name, norm, dynamic):
    result = fuse(Block(name, norm), rows(), rows(), dynamic=dynamic)
    assert (result.count(OPS.add_rms_norm), result.count(OPS.rms_norm), result.count(aten.rsqrt)) == (1, 0, 0)
    assert (result.report.counts["norm"], "no quantization" in result.missed) == (1, name is None)


def test_other_norms_stay_as_they_were():
    result = fuse(Block("int4", torch.nn.RMSNorm), rows(), rows(), disable=["norm"])
    assert (result.count(aten.rsqrt), result.missed) == (1, "norm is disabled")
    result = fuse(Block(None, torch.nn.RMSNorm), rows(), rows(), gpu="a100", check=lambda compiled, _, *x: compiled(*x))
    assert (result.count(aten.rsqrt), result.fused) == (1, [])


@pytest.mark.full
@pytest.mark.parametrize("name", ["int4_zeros", None])
def test_through_inductor(name, device):
    model = MLP(name).to(device)
    compiled = torch.compile(model, backend="torchweld", fullgraph=True, dynamic=True)
    for tokens in (4, 24, 300):
        within_a_rounding(compiled, model, rows(tokens, device))


def test_verify_passes_the_kernel_and_finds_a_fault_in_it(kernel_device, monkeypatch):
    model, x = MLP("int4_zeros").to(kernel_device), rows(device=kernel_device)
    with running_kernels(kernel_device):
        result = torchweld.verify(model, x)
    assert (result.passed, [each.op for each in result.checks]) == (True, ["linear_act", "linear"])

    def without_zero_points(self, op, gpu, init=LinearKernel.__init__):
        weights = [dataclasses.replace(each, zeros=None) for each in op.producer.weights]
        init(self, dataclasses.replace(op, producer=dataclasses.replace(op.producer, weights=weights)), gpu)

    monkeypatch.setattr(LinearKernel, "__init__", without_zero_points)
    with running_kernels(kernel_device), planning_anew():
        assert all(each.mismatch for each in torchweld.verify(model, x).checks)


@pytest.mark.parametrize("quant", ["int4", pytest.param(None, marks=pytest.mark.full)])
def test_the_engine_fuses_each_layer(quant, device):
    model = engines.original(num_hidden_layers=2, hidden_size=160).to(device)
    model = torchweld.quantize_(model, quant) if quant else model.half()
    llm = engines.around(model, backend=functools.partial(entry.uncompiled, gpu=NAMED["h100"]))
    params = torchweld.SamplingParams(temperature=0, max_tokens=3)
    results = llm.generate(engines.PROMPTS[:2], params, use_tqdm=False)
    assert [llm.report.counts[name] for name in ("matmul", "matmul_group", "matmul_act", "norm")] == [14, 4, 2, 4]
    engines.check_against_transformers(model, results, params)


@pytest.mark.gpu
def test_the_engine_runs_a_large_head_on_the_kernel(monkeypatch):
    model = engines.original(num_hidden_layers=1).to("cuda", torch.float16)
    monkeypatch.setattr(head, "_FEWEST_WEIGHTS", model.lm_head.weight.numel())
    llm = engines.around(model, backend="torchweld")
    params = torchweld.SamplingParams(temperature=0, max_tokens=3)
    with mock.patch.object(head, "eager", wraps=head.eager) as eager:
        results = llm.generate(engines.PROMPTS[:2], params, use_tqdm=False)
    assert eager.call.called == installed(model.device).is_measured
    assert "forward" not in vars(model.lm_head)
    engines.check_against_transformers(model, results, params)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["int4", None])
@torch.no_grad()
def test_the_kernels_of_an_mlp_on_a_gpu(name):
    model, x = MLP(name).cuda(), rows(device="cuda")
    compiled = torch.compile(model, backend="torchweld", fullgraph=True)
    within_a_rounding(compiled, model, x)
    assert launched_kernels(lambda: compiled(x)) == ["torchweld_linear_act", "torchweld_linear"]


@pytest.mark.parametrize(("tokens", "expected"), [(6, 3), (200, 0)])
def test_a_count_that_varies_goes_by_its_example(tokens, expected):
    assert counts(fuse(MLP(None), rows(tokens), dynamic=True, check=within_a_rounding))[0] == expected
