"""`matmul`, `matmul_group`, `matmul_act` and `dependent_launch` in graphs that were not written for them."""

import pytest
import torch
import torch.nn.functional as F
from support.checks import relative_error, saturated_share
from support.graphs import OPS, rewrite
from support.matmul import FP8
from support.processes import launched_kernels
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import torchweld
from torchweld._compiler.backend import entry
from torchweld._compiler.graph import calls
from torchweld._compiler.recognize.notes import Notes
from torchweld._ir import gpus

aten = torch.ops.aten
DEPTH = 512


def quantized(x, dtype=FP8, per_tensor=False):
    largest = 448 if dtype == FP8 else 127
    scale = x.float().abs().amax(-1, keepdim=True) / largest
    scale = scale.amax() if per_tensor else scale
    scaled = (x.float() / scale).clamp(-largest, largest)
    return (scaled if dtype == FP8 else scaled.round()).to(dtype), scale


class Linear(torch.nn.Module):
    """Plain PyTorch around one of its 8-bit matmuls."""

    def __init__(self, depth, channels, kind="rows", bias=False):
        super().__init__()
        self.kind, self.code_dtype = kind, torch.int8 if kind.startswith("int8") else FP8
        weight, scale = quantized(torch.randn(channels, depth) * depth**-0.5, self.code_dtype, kind == "static")
        self.register_buffer("weight", weight)
        self.register_buffer("weight_scale", scale if kind == "static" else scale.t())
        self.register_buffer("bias", torch.randn(channels).bfloat16() if bias else None)

    def forward(self, x):
        rows, weight = x.flatten(0, -2), self.weight.t()
        if self.kind == "static":
            scale = torch.full((), 0.05, device=x.device)
            codes = (rows.float() * 20.0).clamp(-448, 448).to(FP8)
        else:
            codes, scale = quantized(rows, self.code_dtype)
        if self.kind == "v2":
            by_row = F.ScalingType.RowWise
            product = F.scaled_mm(codes, weight, scale, by_row, self.weight_scale, by_row, bias=self.bias)
        elif self.code_dtype == FP8:
            product = torch._scaled_mm(codes, weight, scale, self.weight_scale, self.bias, out_dtype=x.dtype)
        else:
            sums = torch._int_mm(codes, weight)
            if self.kind == "int8_rounded":  # as torchao does
                product = (sums * scale).to(x.dtype) * self.weight_scale
            else:
                product = sums.float() * (scale * self.weight_scale)
            product = (product if self.bias is None else product + self.bias).to(x.dtype)
        return product.unflatten(0, x.shape[:-1])


class MLP(torch.nn.Module):
    def __init__(self, kind="rows", bias=False):
        super().__init__()
        self.gate, self.up = (Linear(DEPTH, 256, kind, bias) for _ in range(2))
        self.down = Linear(256, DEPTH, kind)

    def forward(self, x):
        x = F.rms_norm(x, [DEPTH])
        return self.down(F.silu(self.gate(x)) * self.up(x))


def rows(tokens=24, device="cpu"):
    return torch.randn(2, tokens // 2, DEPTH, device=device).bfloat16()


class RowScalesOnTheCpu(TorchDispatchMode):
    """PyTorch has them only on a GPU."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is not aten._scaled_mm.default or args[0].is_cuda or args[2].numel() == 1:
            return op(*args, **kwargs or {})
        codes, weight, scale, weight_scale, bias, _, dtype = args
        product = codes.float() @ weight.float() * scale * weight_scale
        return (product if bias is None else product + bias).to(dtype)


def within(tolerance):
    @torch.no_grad()
    def check(compiled, eager, *args):
        with RowScalesOnTheCpu():
            wanted = eager(*args)
        for actual, expected in zip(tree_leaves(compiled(*args)), tree_leaves(wanted), strict=True):
            assert (actual.dtype, actual.shape, actual.stride()) == (expected.dtype, expected.shape, expected.stride())
            assert relative_error(actual, expected) <= tolerance

    return check


def fuse(function, *args, disable=(), tolerance=2**-8, dynamic=None):
    """The products of two kernels may differ by a rounding."""
    return rewrite(function, *args, passes=entry.pipeline(disable), check=within(tolerance), dynamic=dynamic)


def matmul_counts(result):
    return tuple(result.report.counts[name] for name in ("matmul", "matmul_group", "matmul_act"))


@pytest.mark.sweep
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("kind", ["rows", "static", "int8", "int8_rounded"])
def test_three_projections_of_one_input_are_one_op(kind, dynamic):
    layers = [Linear(DEPTH, channels, kind, bias=True) for channels in (128, 32, 32)]
    result = fuse(lambda x: [layer(x) for x in [F.rms_norm(x, [DEPTH])] for layer in layers], rows(), dynamic=dynamic)
    assert matmul_counts(result) == (3, 1, 0)
    assert [result.count(op) for op in (OPS.matmul, aten._scaled_mm, aten._int_mm, aten.cat)] == [1, 0, 0, 0]


@pytest.mark.sweep
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(("kind", "bias"), [("rows", False), ("static", True), ("int8", True)])
def test_an_mlp_is_a_norm_and_two_matmuls(kind, bias, dynamic):
    model, x = MLP(kind, bias), rows()
    assert saturated_share((F.rms_norm(x, [DEPTH]).float() * 20).clamp(-448, 448).to(FP8)) == 0
    result = fuse(model, x, tolerance=0.01, dynamic=dynamic)  # a product one step off may move a code
    assert matmul_counts(result) == (3, 1, 1)
    assert [result.count(op) for op in (OPS.rms_norm_quant, OPS.matmul_act_quant, OPS.matmul)] == [1, 1, 1]


@pytest.mark.parametrize(
    ("name", "counts", "ops"),
    [("matmul", (0, 0, 0), 0), ("matmul_group", (3, 0, 0), 3), ("matmul_act", (3, 1, 0), 2)],
)
def test_each_rewrite_can_be_disabled(name, counts, ops):
    result = fuse(MLP("static"), rows(), disable=[name], tolerance=0.01)
    assert (matmul_counts(result), result.count(OPS.matmul)) == (counts, ops)
    assert f"{name} is disabled" in result.missed


def test_a_product_with_another_reader_is_stored():
    model = MLP()

    def function(x):
        gate = model.gate(x := F.rms_norm(x, [DEPTH]))
        return model.down(F.silu(gate) * model.up(x)), gate

    result = fuse(function, rows(), tolerance=0.01)
    assert (matmul_counts(result), "other code reads the same product" in result.missed) == ((3, 1, 0), True)


def test_only_matmuls_of_one_input_and_one_scale_are_joined():
    first, second = Linear(DEPTH, 32), Linear(DEPTH, 32)

    def function(x):
        codes, scale = quantized(x[0])
        others = (quantized(x[1])[0], scale), (codes, scale * 2), (codes, scale)
        layers = zip(others, (second, second, first), strict=True)
        return [torch._scaled_mm(a, w.weight.t(), s, w.weight_scale, out_dtype=x.dtype) for (a, s), w in layers]

    assert matmul_counts(fuse(function, rows())) == (3, 0, 0)


def test_a_weight_that_depends_on_the_first_product_gets_a_launch_of_its_own():
    layer = Linear(DEPTH, 32)

    def function(x):
        codes, scale = quantized(x[0])
        first = torch._scaled_mm(codes, layer.weight.t(), scale, layer.weight_scale, out_dtype=x.dtype)
        later_scale = layer.weight_scale * first.float().abs().sum(0)
        return first, torch._scaled_mm(codes, layer.weight.t(), scale, later_scale, out_dtype=x.dtype)

    result = fuse(function, rows())
    assert (matmul_counts(result), "the weight's scale is computed after" in result.missed) == ((2, 0, 0), True)


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (
            lambda a, b, one: torch._scaled_mm(a.float().to(torch.float8_e5m2), b, one, one, out_dtype=torch.float32),
            "not both e4m3",
        ),
        (lambda a, b, one: torch._scaled_mm(a, b, one, one * 0.01, out_dtype=FP8).float(), "result has 8 bits"),
        (lambda a, b, one: torch._scaled_mm(a.repeat(20, 1), b, one, one, out_dtype=torch.float32), "it has 160 rows"),
        (
            lambda a, b, one: torch._int_mm(a.float().char(), b.float().char().contiguous()),
            "not the transpose of a dense",
        ),
    ],
)
def test_what_the_kernel_cannot_do_or_does_not_win_is_left_alone(call, reason):
    operands = torch.randn(8, 64).to(FP8), torch.randn(32, 64).to(FP8).t(), torch.ones(())
    result = fuse(call, *operands, tolerance=0)
    assert (result.fused, reason in result.missed) == ([], True)


@pytest.mark.parametrize("kind", ["static", "int8"])
def test_a_token_count_that_depends_on_data(kind):
    x = rows()[0]
    torch._dynamo.decorators.mark_unbacked(x, 0)
    assert matmul_counts(fuse(Linear(DEPTH, 32, kind), x)) == (1, 0, 0)


def test_dependent_launch_is_reported_and_can_be_disabled(monkeypatch):
    monkeypatch.setattr(Notes, "gpu_of", lambda self, node: gpus.NAMED["h100"])
    assert fuse(MLP(), rows(), tolerance=0.01).report.counts["dependent_launch"] == 1
    result = fuse(MLP(), rows(), disable=["dependent_launch"], tolerance=0.01)
    assert [call.op.dependent_launch for call in filter(None, map(calls.read, result.graphs[-1].nodes))] == [False] * 3
    assert "dependent_launch is disabled" in result.missed


@pytest.mark.parametrize("disable", [[], ["dependent_launch"]])
def test_through_inductor(disable, device):
    model = MLP("static").to(device)
    compiled = torch.compile(model, backend="torchweld", options={"torchweld.disable": disable}, fullgraph=True)
    for tokens in (2, 24, 24, 24, 300):
        within(0.01)(compiled, model, rows(tokens, device))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["rows", "static", "v2", "int8"])
@torch.no_grad()
def test_the_kernels_of_an_mlp_on_a_gpu(kind):
    torch.compiler.allow_in_graph(torch._scaled_mm_v2)  # torch 2.11 would break the graph there
    model, x = MLP(kind).cuda(), rows(device="cuda")
    compiled = torch.compile(model, backend="torchweld", fullgraph=True)
    for _ in range(3):
        within(0.01)(compiled, model, x)
    middle = ["matmul_act_quant"] if kind == "static" else ["matmul_act", "quantize"]
    ours = [name.removeprefix("torchweld_") for name in launched_kernels(lambda: compiled(x)) if "torchweld" in name]
    assert ours == ["rms_norm_quant", *middle, "matmul"]
    assert torchweld.explain(model, x).counts["matmul_act"] == 1


@pytest.mark.gpu
@pytest.mark.parametrize("version", [1, 2])
def test_pytorchs_block_scales(version):
    torch.compiler.allow_in_graph(torch._scaled_mm_v2)
    codes, weight = (torch.randn(count, 1024, device="cuda").to(FP8) for count in (8, 256))
    scales = torch.rand(8, 8, device="cuda").t(), torch.rand(2, 8, device="cuda").t()

    def function(codes, weight, scale, weight_scale):
        if version == 1:
            return torch._scaled_mm(codes, weight.t(), scale, weight_scale, out_dtype=torch.bfloat16)
        kinds = F.ScalingType.BlockWise1x128, F.ScalingType.BlockWise128x128
        return F.scaled_mm(codes, weight.t(), scale, kinds[0], weight_scale, kinds[1])

    assert matmul_counts(fuse(function, codes, weight, *scales)) == (1, 0, 0)
