"""Any elementwise chain as a producer, and as a matmul's epilogue."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from support.calls import call
from support.cases import activations, make_op
from support.checks import Contract, relative_error
from support.graphs import OPS, assert_meets_contract, rewrite
from support.interpreter import DividingLikeAGpu, interpret, running_kernels
from transformers.activations import ACT2FN

import torchweld
from torchweld import _reference, ops
from torchweld._compiler.backend import entry
from torchweld._ir.gpus import NAMED
from torchweld._ir.operands import bind, from_text

WIDTH = 512
aten = torch.ops.aten


def quantized(rows):
    return dict(zip(("codes", "scales"), ops.quantize(rows, ops.Quant()), strict=True))


def clamped_glu(x, up):
    x = x.clamp(max=1.5)
    return (up.clamp(-1.5, 1.5) + 1) * (x * torch.sigmoid(x * 1.702))


CHAINS = {
    "relu": lambda x, up: x.relu(),
    "quick gelu": lambda x, up: ACT2FN["quick_gelu"](x),
    "gelu_fast in 16 bits": lambda x, up: ACT2FN["gelu_fast"](x) * up,
    "glu": lambda x, up: x * up.sigmoid(),
    "gpt-oss": clamped_glu,
    "leaky relu": lambda x, up: F.leaky_relu(x, 0.1),
    "elu": lambda x, up: F.elu(x),
    "mish": lambda x, up: F.mish(x) * up,
    "hardswish": lambda x, up: F.hardswish(x),
    "softsign": lambda x, up: F.softsign(x),
    "tanh of small values": lambda x, up: (x / 4096).tanh(),
    "mixed dtypes": lambda x, up: (1 - F.silu(x).float().exp()).to(x.dtype) * up,
    "a sum first": lambda x, up: F.silu(x + up),
    "a product": lambda x, up: x * up,
}


@pytest.mark.sweep(chain=["gpt-oss", "elu", "mish", "softsign", "mixed dtypes"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("chain", CHAINS)
@torch.no_grad()
def test_a_chain_is_one_kernel_with_eager_codes(chain, dtype, kernel_device):
    def function(x, up):
        return quantized(CHAINS[chain](x, up))

    x, up = (activations(200, WIDTH, dtype=dtype, device=kernel_device) for _ in range(2))
    result = rewrite(function, x, up, check=assert_meets_contract)
    calls = [node.target for node in result.graphs[-1].nodes if isinstance(node.target, torch._ops.OpOverload)]
    assert (result.report.counts, [op for op in calls if not op.is_view]) == ({"act_quant": 1}, [OPS.act_quant.default])
    if kernel_device == "cpu":  # so far it ran as its reference
        (spec,) = (node.kwargs["spec"] for node in result.graphs[-1].nodes if node.target == OPS.act_quant.default)
        op = bind(from_text(spec), (x[:16], up[:16]))
        with DividingLikeAGpu():
            expected = _reference.run(op)
        with Contract(fewest_codes=8000) as contract:
            contract.check(interpret(op), expected, dtype)


def test_an_input_that_other_code_reads_is_not_computed_twice():
    def function(x, up):
        return (total := x + up), quantized(total.relu() * 2)

    result = rewrite(function, activations(4, WIDTH), activations(4, WIDTH))
    assert result.fused == ["chain of max, mul + per-token FP8"]


def test_of_three_tensors_the_activation_and_its_gate_fuse():
    result = rewrite(lambda x: quantized(F.silu(x[0]) * (x[1] + x[2])), activations(3, 4, WIDTH))
    assert (result.fused, result.count(aten.add)) == (["gated SiLU + per-token FP8"], 1)


@pytest.mark.sweep
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("is_gated", [False, True])
def test_a_concatenation_of_other_columns_and_a_chain(is_gated, dynamic, device):
    def function(heads, x):
        hidden = F.silu(x[..., :WIDTH]) * x[..., WIDTH:] if is_gated else F.gelu(x, approximate="tanh")
        return quantized(torch.cat([heads.transpose(1, 2).flatten(2), hidden], 2))

    heads, x = activations(3, 70, 4, 24, device=device).transpose(1, 2), activations(3, 70, 2 * WIDTH, device=device)
    torch._dynamo.mark_static(x, 2)
    torch._dynamo.mark_static(heads, [1, 3])
    result = rewrite(function, heads, x, dynamic=dynamic, check=assert_meets_contract)
    name = "gated SiLU" if is_gated else "tanh GELU"
    assert (result.fused, result.count(aten.cat)) == ([f"{name} + concatenation + per-token FP8"], 0)


@pytest.mark.parametrize("lead", [(3, 8), (4, 0)], ids=str)
def test_leading_columns_that_do_not_fit_are_an_error(lead, device):
    op = make_op("lead_and_gelu_tanh", "token", activations(4, WIDTH, device=device))
    call(op)
    with pytest.raises(ValueError, match="must have as many rows as x"):
        call(replace(op, producer=replace(op.producer, lead=activations(*lead, device=device))))


@pytest.mark.gpu
def test_a_concatenation_at_the_sizes_of_flux():
    def function(lead, x):
        return quantized(torch.cat([lead, F.gelu(x, approximate="tanh")], -1))

    inputs = (activations(1, 4608, width, device="cuda") for width in (3072, 12288))
    assert rewrite(function, *inputs, check=assert_meets_contract).report.counts == {"act_quant": 1}


class MergedMLP(torch.nn.Module):
    def __init__(self, cut, hidden=128):
        super().__init__()
        self.cut, self.first, self.down = cut, torch.nn.Linear(128, 2 * hidden), torch.nn.Linear(hidden, 128)

    def forward(self, x):
        return self.down(clamped_glu(*self.cut(self.first(x))))


HALVES = {
    "chunk": lambda y: y.chunk(2, -1),
    "up first": lambda y: (y[..., y.shape[-1] // 2 :], y[..., : y.shape[-1] // 2]),
    "unbind": lambda y: y.view(*y.shape[:-1], 2, -1).unbind(-2),
}


def merged(cut, quant, device, hidden=128):
    model = MergedMLP(cut, hidden).to(device, torch.bfloat16).requires_grad_(False)
    return torchweld.quantize_(model, quant) if quant else model


@torch.no_grad()
def nearly_eager(compiled, eager, x):
    """A product that is one step off may move a scale, and a row's codes then differ by FP8's own error."""
    assert relative_error(compiled(x), eager(x)) < (0.04 if x.is_cuda else 0.01)


@pytest.mark.sweep(quant=["fp8-block", "int4"], cut=["chunk", "up first"])
@pytest.mark.parametrize("cut", HALVES)
@pytest.mark.parametrize("quant", ["fp8", "fp8-block", "int8", "int4", None])
def test_the_halves_of_a_merged_projection_are_its_gate_and_up(quant, cut, kernel_device):
    model, x = merged(HALVES[cut], quant, kernel_device), 3 * activations(2, 3, 128, device=kernel_device)
    result = rewrite(model, x, passes=entry.pipeline((), NAMED["h100"]), check=nearly_eager)
    assert (result.report.counts["matmul_act"], result.count(aten.sigmoid)) == (1, 0)
    with running_kernels(kernel_device):
        checks = torchweld.verify(model, x).checks
    assert [each.mismatch for each in checks if "_act" in each.op] == [""] * (
        quant is not None or kernel_device == "cuda"
    )


@pytest.mark.parametrize(
    ("cut", "hidden"),
    [
        (lambda y: (y[..., ::2], y[..., 1::2]), 128),
        (lambda y: (y[..., :128], y[..., 64:192]), 128),
        (HALVES["chunk"], 24),
    ],
    ids=["interleaved", "overlapping", "unaligned"],
)
def test_other_parts_of_a_product_stay_with_the_row_kernel(cut, hidden):
    result = rewrite(
        merged(cut, "fp8", "cpu", hidden), activations(2, 3, 128), passes=entry.pipeline(()), check=nearly_eager
    )
    assert (result.report.counts["act_quant"], result.report.counts["matmul_act"]) == (1, 0)
    assert [each.suggestion for each in result.report.missed] == ["give gate and up a weight each"]


def test_a_product_that_gates_itself_stays_with_the_row_kernel():
    first = merged(None, "fp8", "cpu").first
    function = lambda x: ops.act_quant(y := first(x), "silu", ops.Quant(), up=y)  # noqa: E731
    assert rewrite(function, activations(3, 128), passes=entry.pipeline(())).report.counts["matmul_act"] == 0


@pytest.mark.full
@pytest.mark.parametrize("quant", ["fp8", "int4"])
def test_through_inductor_no_half_of_a_weight_is_copied(quant, device):
    model = merged(HALVES["chunk"], quant, device)
    compiled = torch.compile(model, backend="torchweld", fullgraph=True, dynamic=True)
    with torch.no_grad():
        _, (code,) = torch._inductor.utils.run_and_get_code(compiled, activations(2, 3, 128, device=device))
    assert ("_act" in code, "async_compile.triton(" in code, "cpp_fused" in code) == (True, False, False)
    for tokens in (3, 200):
        nearly_eager(compiled, model, 3 * activations(2, tokens, 128, device=device))
