"""An op is planned once, and a compiled graph or a later call passes it tensors and nothing else."""

import contextlib
import dataclasses
import math
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
from support.attention import make_attention
from support.calls import as_planned
from support.cases import CELLS, activations, make_op, norm_weight
from support.checks import assert_same_bits
from support.interpreter import INTERPRETED, exact_arithmetic, on_this_gpu, running_kernels
from support.matmul import make_matmul
from support.models import quant_linear
from support.processes import run_python
from support.rope import make_rope
from support.weight_only import make_linear

from torchweld import _compat, nn, ops
from torchweld._ir import gpus, operands
from torchweld._ir.specs import FP8, AttentionOp, LinearOp, Matmul, MatmulOp
from torchweld._ir.steps import parse
from torchweld._kernels.attention.plan import AttentionKernels
from torchweld._kernels.common.launcher import Launcher, Pointer, _leaves
from torchweld._ops import cublas, registry
from torchweld._ops.products import layers


@contextlib.contextmanager
def running_row_kernels(device):
    """Unlike `on_this_gpu`, it lets plans be kept."""
    interpreted = mock.patch("torchweld._ops.family.installed", return_value=INTERPRETED)
    with interpreted if device == "cpu" else contextlib.nullcontext(), exact_arithmetic():
        yield


def test_a_spec_survives_its_text():
    row_ops = [make_op(*cell, activations(2, 64)) for cell in CELLS]
    for op in [*row_ops, make_rope(fp8=True, normed=True), MatmulOp(make_matmul(2, [8, 8], 64, block=[8, 32]))]:
        bare, tensors = operands.split(op, ["key_cache"])
        restored = operands.from_text(operands.to_text(bare))
        assert operands.mapped(restored, lambda each: each) == bare
        bound = operands.tensors_of(operands.bind(restored, tensors))
        assert [id(each) for *_, each in bound] == [id(each) for *_, each in operands.tensors_of(op)]
    assert parse("add -0.0") != parse("add 0.0")


def test_token_counts_share_a_plan_and_other_layouts_do_not(device):
    weight = norm_weight(64, device=device)
    with mock.patch.object(registry.Planner, "prepare", autospec=True, side_effect=registry.Planner.prepare) as prepare:
        for tokens in (1, 7, 300, 0):
            assert ops.rms_norm(activations(tokens, 64, device=device), weight, 0.1234).shape == (tokens, 64)
        assert prepare.call_count == 1
        ops.rms_norm(activations(7, 32, device=device), weight[:32], 0.1234)
        assert prepare.call_count == 2


def test_a_plan_still_refuses_token_counts_that_do_not_fit(device):
    x, q = activations(6, 64, device=device), activations(2, 2, 3, 16, device=device)
    ops.rms_norm(x, None, 1e-6, residual=x)
    with pytest.raises(ValueError, match=r"residual must have shape \[6, 64\]"):
        ops.rms_norm(x, None, 1e-6, residual=x[:5])
    ops.attention(q, q, q, mask=q[..., :3] > 0)
    with pytest.raises(ValueError, match="values must have shape"):
        ops.attention(q, q, q[:, :, :2], mask=q[..., :3] > 0)
    with pytest.raises(ValueError, match="mask must broadcast"):
        ops.attention(q, q, q, mask=q[..., :2] > 0)


@torch.no_grad()
def test_generated_code_holds_its_planners(device):
    model = torch.nn.Sequential(nn.RMSNorm(64, device=device), quant_linear(64, 32, device=device))
    compiled, x = torch.compile(model, backend="torchweld"), torch.randn(4, 64, device=device)
    _, (code,) = torch._inductor.utils.run_and_get_code(compiled, x)
    assert re.findall(r"buf\d+ = ([a-z_]+)_[0-9a-f]{12}\.run\(", code) == ["rms_norm_quant", "matmul"]
    assert not re.findall(r"assert_\w+\(buf.*torchweld", code)
    with mock.patch.object(registry.Planner, "plan_for", side_effect=AssertionError("a call looked its plan up")):
        actual = compiled(x)
    torch.testing.assert_close(actual, model(x), rtol=1e-3, atol=1e-3)


@torch.no_grad()
def test_calls_share_a_plan_only_if_their_widths_are_static_and_equal(device):
    def norms(*rows):
        return [ops.rms_norm(x, None, 0.4321) for x in rows]

    compiled = torch.compile(norms, backend="torchweld")
    for width in (24, 40):
        rows = [activations(3, each, device=device) for each in (32, 64, width)]
        torch._dynamo.mark_dynamic(rows[2], 1)
        with running_row_kernels(device):
            for actual, expected in zip(compiled(*rows), norms(*rows), strict=True):
                assert_same_bits(actual, expected)


def test_every_documented_op_exists_after_the_import():
    script = "import torch, torchweld; print(*(n for n in torch._C._dispatch_get_all_op_names() if 'torchweld::' in n))"
    pinned = re.findall(r"^op (\S+)", (Path(__file__).parents[1] / "public_surface.txt").read_text(), re.M)
    assert sorted(run_python("-c", script).split()) == pinned


def _addresses(tree):
    if isinstance(tree, tuple):
        return tuple(map(_addresses, tree))
    return tree.data_ptr() if isinstance(tree, torch.Tensor) else tree


def _viewed(launcher, tensors, counts):
    """What Triton's path binds if every view is run, and the addresses of the copies that they made."""
    read, strides, copies = [], [], set()
    for pointer in [leaf for leaf in launcher._places if isinstance(leaf, Pointer)]:
        tensor, *own = pointer.view(tensors[pointer.index]) if pointer.view else (tensors[pointer.index],)
        copies |= {tensor.data_ptr()} - {tensors[pointer.index].data_ptr()}
        read.append(tensor)
        strides += own
    counts = counts[: len(launcher._places) - len(read) - len(strides)]
    return launcher._bound(launcher._arguments, [*read, *counts, *strides]), copies


def _builds(tree):
    """What Triton tells builds apart by."""
    if isinstance(tree, tuple):
        return tuple(map(_builds, tree))
    if isinstance(tree, torch.Tensor):
        return tree.data_ptr() % 16 == 0
    return (tree == 1, tree % 16 == 0, tree < 2**31) if type(tree) is int else None


def _specs(tokens, offset):
    x = activations(tokens * 96 + offset)[offset:].view(tokens, 96)
    yield make_op("add_norm", "tensor", x)
    yield make_op("add_norm", "token", activations(tokens, 192 + offset)[:, :96])
    yield MatmulOp(plain := make_matmul(tokens, [32], 128))
    shifted = plain.weights[0].new_empty(32 * 128 + offset)[offset:].view(32, 128)
    for weight in (shifted.t(), shifted.view(128, 32)):
        yield MatmulOp(dataclasses.replace(plain, weights=(weight,)))
    yield MatmulOp(make_matmul(tokens, [32, 16], 128, block=[16, 64], biased=True))
    linear = make_linear("nvfp4", tokens, [32, 16], 96, biased=True)
    yield LinearOp(dataclasses.replace(linear, x=x.bfloat16()))
    yield LinearOp(make_linear("awq", tokens, [32], 96, torch.float32))  # it is unpacked
    yield make_rope(tokens=tokens + 1, fp8=True)
    yield AttentionOp(make_attention(queries=tokens, slots=700 + tokens + offset, mask="holes", causal=False))


def test_a_direct_launch_gets_the_arguments_and_the_build_that_triton_would():
    """With no GPU, each kernel is a stand-in that notes what it was built for."""
    direct = []

    def checked(self, grid, tensors, *counts, launch=Launcher.__call__):
        expected, copies = _viewed(self, tensors, counts)
        with mock.patch.object(self, "_through_triton", return_value=_builds(expected)):
            direct.append((expected, copies, {each.data_ptr() for each in tensors if each is not None}))
            launch(self, grid, tensors, *counts)

    def run(x, y, z, stream, build, *arguments):
        expected, copies, originals = direct[-1]
        assert build == _builds(expected)
        for actual, wanted in zip(_leaves(arguments), _leaves(_addresses(expected)), strict=True):
            is_copy = type(wanted) is int and wanted in copies
            assert (actual % 16 == 0 and actual not in originals) if is_copy else actual == wanted
        direct[-1] = None

    with (
        mock.patch("torchweld._ops.family.installed", return_value=gpus.NAMED["h100"]),
        mock.patch.object(Launcher, "__call__", checked),
        mock.patch("torchweld._compat.triton.direct_launch", lambda build, _: (run, abs, 0, (build,))),
    ):
        planners = {}
        for tokens, offset in [(1, 0), (16, 0), (3, 0), (3, 1), (5, 0), (32, 0), (1, 0)]:
            for op in _specs(tokens, offset):
                _, tensors, keywords = registry.encode(op)
                planners.setdefault(keywords["spec"], registry.Planner(operands.from_text(keywords["spec"])))(*tensors)
    assert direct.count(None) > len(direct) / 3


@pytest.mark.gpu
def test_direct_launches_follow_their_data_and_their_stream():
    weight = torch.rand(1024, device="cuda")
    inputs = [torch.randn(7, 1024, device="cuda") for _ in range(3)]
    first = [ops.rms_norm_dynamic_per_token_quant(x, weight, 1e-6, torch.int8) for x in inputs]
    graph, x = torch.cuda.CUDAGraph(), inputs[2].clone()
    with torch.cuda.graph(graph):
        outputs = ops.rms_norm_dynamic_per_token_quant(x, weight, 1e-6, torch.int8)
    x.copy_(inputs[0])
    graph.replay()
    for actual, expected in zip(outputs, first[0], strict=True):
        assert_same_bits(actual, expected)


@pytest.mark.parametrize("scale_shape", [(32,), (1, 32), (32, 1)], ids=str)
@pytest.mark.parametrize("shifted", range(5))
def test_operands_that_need_no_copy_reach_cublas_as_the_general_path_has_them(scale_shape, shifted):
    shapes = [((200, 64), FP8), ((32, 64), FP8), ((200, 1), torch.float32), (scale_shape, torch.float32)]
    codes, weight, *scales = (
        torch.rand(math.prod(shape) + 1).to(dtype)[int(at == shifted) :][: math.prod(shape)].view(shape)
        for at, (shape, dtype) in enumerate(shapes)
    )
    op, tensors = as_planned(MatmulOp(Matmul.of_one(codes, weight.t(), *scales, None, torch.bfloat16, None)))
    with mock.patch.object(_compat, "scaled_mm") as multiply:
        cublas.plan(op.producer, gpus.NAMED["h100"])(*tensors)
        cublas._in_rows(op.producer, layers(op.producer), True, *tensors)
    short, general = (each.args for each in multiply.call_args_list)
    assert short[4:] == general[4:]
    for actual, expected in zip(short[:4], general[:4], strict=True):
        assert (actual.stride(), actual.data_ptr() % 16) == (expected.stride(), 0)
        assert_same_bits(actual, expected)


@pytest.mark.parametrize(
    ("width", "start", "dtype", "copies"),
    [
        (1024, 3072, torch.float16, 0),
        (1000, 3072, torch.float16, 0),
        (64, 3072, torch.float16, 1),  # spare threads read the last row again
        (1024, 1024, torch.float16, 1),  # it overlaps x
        (1024, 0, torch.float16, 1),
        (1024, 3073, torch.float16, 1),
        (1024, 3072, torch.float32, 1),
    ],
    ids=str,
)
def test_the_kernel_writes_the_sum_over_the_residual_where_that_is_safe(device, width, start, dtype, copies):
    memory, weight = activations(8192, dtype=torch.float16, device=device), norm_weight(width, device=device)
    x, residual = memory[: 3 * width].view(3, width), memory[start:][: 3 * width].view(3, width).to(dtype)
    with running_row_kernels(device):
        expected = ops.rms_norm_quant(x, weight, 0.5678, ops.Quant(), residual=residual)
        version = residual._version
        with mock.patch.object(residual, "copy_", wraps=residual.copy_) as copy:
            actual = ops.rms_norm_dynamic_per_token_quant(x, weight, 0.5678, FP8, residual=residual)
    assert copy.call_count == copies
    assert residual._version > version
    for ours, wanted in zip([*actual, residual], expected, strict=True):
        assert_same_bits(ours, wanted)


@torch.no_grad()
@pytest.mark.parametrize(("case", "digests"), [("same", 1), ("other", 2), ("written", 2), ("input", 2)])
def test_attentions_share_the_digest_of_a_mask_that_cannot_change(device, case, digests):
    def twice(q, scores, given, row):
        mask = given if case == "input" else scores > 0
        first = ops.attention(q, q, q, mask=mask)
        if case == "written":
            mask[:, :, row] = first[0, 0, 0] < 100
        return first, ops.attention(q * 2, q, q, mask=mask.transpose(2, 3) if case == "other" else mask)

    compiled, q = torch.compile(twice, backend="torchweld"), activations(1, 2, 8, 32, device=device)
    for seed in range(2):
        scores = torch.randn(1, 1, 8, 8, generator=torch.Generator().manual_seed(seed)).to(device)
        inputs = (q, scores, scores > 0, torch.tensor([1, 5], device=device))
        with running_kernels(device):
            expected = twice(*inputs)
        with (
            on_this_gpu(INTERPRETED) if device == "cpu" else contextlib.nullcontext(),
            exact_arithmetic(),
            mock.patch.object(AttentionKernels, "_digest", autospec=True, side_effect=AttentionKernels._digest) as made,
        ):
            actual = compiled(*inputs)
        assert made.call_count == digests
        for ours, wanted in zip(actual, expected, strict=True):
            assert_same_bits(ours, wanted)
