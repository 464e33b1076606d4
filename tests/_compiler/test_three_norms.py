"""Two norms feed FP8 linears and a third feeds none: exactly two fusions, through Inductor."""

import itertools

import pytest
import torch
from support.cases import activations
from support.checks import assert_same_bits, relative_error, saturated_share
from support.graphs import OPS, rewrites
from support.models import ThreeNorms
from support.processes import launched_kernels
from torch._dynamo.testing import CompileCounterWithBackend

from torchweld import ops
from torchweld._compiler import report as _report
from torchweld._compiler.backend import entry
from torchweld.passes import CleanupPass, FusionPass, NoOpEliminationPass
from torchweld.testing import TestBackend, find_op_nodes

ON_GPU = itertools.product([torch.float16, torch.bfloat16], [64, 3392, 4096], [1e-5, 1e-6, 3e-4])
CASES = [
    ("cpu", torch.float16, 64, 1e-5, (7, 256, 2049)),
    ("cpu", torch.bfloat16, 64, 1e-6, (533, 2048, 7)),
    ("cpu", torch.bfloat16, 3392, 3e-4, (7, 33)),
    *(pytest.param("cuda", *case, (7, 256, 533, 2048, 2049), marks=pytest.mark.gpu) for case in ON_GPU),
]


def in_plain_pytorch(model, x):
    residual = torch.relu(x)
    y = model.norms[0].forward_native(residual)
    for linear, norm in zip(model.linears, model.norms[1:], strict=True):
        codes = (y.float() / linear.input_scale).clamp(-448, 448).to(torch.float8_e4m3fn)
        assert saturated_share(codes) == 0
        product = (codes.float() * linear.input_scale) @ (linear.weight.float() * linear.weight_scale).t()
        y, residual = norm.forward_native(product.to(x.dtype), residual)
    return y


def with_eagers_matmuls(module, inputs):
    """The whole backend, but for the one rewrite that has bits of its own."""
    return entry.backend(module, inputs, options={"torchweld.disable": ["matmul"]})


def run_with_one_compilation(model, backend, token_counts):
    counter = CompileCounterWithBackend(backend)
    compiled = torch.compile(model, backend=counter, fullgraph=True)
    weight = model.norms[0].weight
    for tokens in token_counts:
        x = activations(tokens, len(weight), dtype=weight.dtype, device=weight.device)
        torch._dynamo.mark_dynamic(x, 0)
        y = compiled(x)
        assert_same_bits(y, model(x))
        # Another matmul rounds otherwise and flips a few codes; FP8 itself is worth 4%.
        assert relative_error(y, in_plain_pytorch(model, x)) < 0.01
    assert counter.frame_count == 1


@pytest.mark.sweep(hidden=[64])
@pytest.mark.parametrize(("device", "dtype", "hidden", "eps", "token_counts"), CASES, ids=str)
def test_fuses_twice_and_equals_eager(device, dtype, hidden, eps, token_counts):
    model = ThreeNorms(hidden, eps, dtype, device)
    fusion = FusionPass()
    backend = TestBackend(NoOpEliminationPass(), fusion, CleanupPass())
    run_with_one_compilation(model, backend, token_counts)
    assert fusion.matched_count == 2
    backend.check_before_ops([OPS.quantize, OPS.rms_norm])
    backend.check_before_ops([OPS.add_rms_norm], fully_replaced=False)
    backend.check_after_ops([OPS.rms_norm_quant, OPS.add_rms_norm_quant])
    assert len(find_op_nodes(OPS.add_rms_norm, backend.graph_post_pass)) == 1

    torch.compiler.reset()
    with _report.collecting() as report:
        run_with_one_compilation(model, with_eagers_matmuls, token_counts)
    assert rewrites(report) == {"norm_quant": 2}


@pytest.mark.gpu
def test_cuda_graphs_replay_the_fused_kernels():
    model = ThreeNorms(4096, 1e-5, torch.bfloat16, "cuda")
    compiled = torch.compile(model, backend="torchweld", mode="reduce-overhead")
    launched = torch.compile(lambda x: model(x), backend="torchweld")
    for tokens in (7, 7, 7, 7, 256, 256, 256, 7, 7, 7):
        x = activations(tokens, 4096, device="cuda")
        assert_same_bits(compiled(x), launched(x))
        assert relative_error(compiled(x), model(x)) < 0.01
    with torch.profiler.profile() as profile:
        compiled(x)
    assert any("cudaGraphLaunch" in event.name for event in profile.events())
    ours = [name for name in launched_kernels(lambda: compiled(x)) if name.startswith("torchweld")]
    names = ("rms_norm_quant", "matmul", "add_rms_norm_quant", "matmul", "add_rms_norm")
    assert ours == [f"torchweld_{name}" for name in names]


def test_the_testing_checks_fail_when_they_should():
    backend = TestBackend()
    with pytest.raises(AssertionError, match="compiled no graph"):
        backend.check_after_ops([OPS.quantize])
    torch.compile(lambda x: ops.quantize(x, ops.Quant()), backend=backend)(torch.ones(2, 8))
    for check, op, message in [
        (backend.check_before_ops, OPS.quantize, "1 of 1 calls"),
        (
            lambda ops: backend.check_before_ops(ops, fully_replaced=False),
            OPS.quantize.default,
            "1 of 1 calls",
        ),
        (backend.check_before_ops, OPS.rms_norm, "was not in the graph"),
        (backend.check_after_ops, OPS.quantize, "already in the graph"),
        (backend.check_after_ops, OPS.rms_norm_quant, "is not in the graph"),
    ]:
        with pytest.raises(AssertionError, match=message):
            check([op])
