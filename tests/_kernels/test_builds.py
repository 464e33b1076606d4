"""Dry runs, which build kernels side by side."""

import contextlib
import threading
import warnings
from unittest import mock

import pytest
import torch
import triton
from support.architectures import GENERAL, answers, engine, greedy_answers, path_of, tiny
from support.checks import assert_same_bits
from support.engines import token_ids
from triton.compiler.compiler import CompiledKernel
from triton.runtime import JITFunction, OutOfResources

from torchweld import LLM, _compat, ops
from torchweld._engine.runner import Runner
from torchweld._kernels.common import builds
from torchweld._kernels.common.launcher import Launcher
from torchweld._kernels.recurrent import prefill
from torchweld._ops import experts_sort

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("fresh_plans")]

DEVICE = torch.device("cuda", 0)


def counting_builds():
    return mock.patch.object(JITFunction, "_do_compile", autospec=True, side_effect=JITFunction._do_compile)


def test_a_dry_run_launches_nothing_new_and_leaves_its_kernels_built():
    rows, filters = [torch.randn(3, width, device=DEVICE) for width in (1111, 1113, 1115)], list(warnings.filters)
    with counting_builds() as built, mock.patch.object(Launcher, "_through_triton") as launched, builds.dry_run(DEVICE):
        for x in rows:
            ops.quantize(x, ops.Quant())
    assert (built.call_count, launched.call_count, warnings.filters) == (3, 0, filters)
    with counting_builds() as built:
        for x in rows:
            assert_same_bits(ops.quantize(x, ops.Quant())[0].cpu(), ops.quantize(x.cpu(), ops.Quant())[0])
    assert not built.called


def test_a_dry_run_loads_its_kernels_in_its_own_thread():
    """Triton 3.6 can give a kernel the launcher of one that loads beside it."""
    rows, threads = [torch.randn(3, width, device=DEVICE) for width in (1123, 1125)], []

    def load(binary, own=CompiledKernel._init_handles):
        threads.append(threading.current_thread())
        own(binary)

    with mock.patch.object(CompiledKernel, "_init_handles", load), builds.dry_run(DEVICE):
        for x in rows:
            ops.quantize(x, ops.Quant())
    assert threads == [threading.current_thread()] * 2


def test_a_graph_that_is_recorded_in_a_dry_run_has_its_kernels():
    x, graph = torch.randn(3, 1117, device=DEVICE), torch.cuda.CUDAGraph()
    with builds.dry_run(DEVICE):
        ops.quantize(x, ops.Quant())
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            codes, _ = ops.quantize(x, ops.Quant())
    graph.replay()
    assert_same_bits(codes.cpu(), ops.quantize(x.cpu(), ops.Quant())[0])


def test_a_kernel_that_gives_indices_runs():
    chosen = torch.randint(8, (300, 2), device=DEVICE)
    with builds.dry_run(DEVICE):
        order = experts_sort.sort(chosen, 8)
    assert torch.equal(order, experts_sort.sort(chosen, 8))


def test_a_failed_build_raises_at_the_first_real_launch():
    x = torch.randn(3, 1119, device=DEVICE)
    no_workers = torch._inductor.config.patch(compile_threads=1)
    with no_workers, mock.patch("triton.compiler.ASTSource.make_ir", side_effect=RuntimeError("no build")):
        with builds.dry_run(DEVICE):
            ops.quantize(x, ops.Quant())
        with pytest.raises(RuntimeError, match="no build"):
            ops.quantize(x, ops.Quant())


@pytest.mark.skipif(not triton.__version__.startswith("3.6."), reason="other releases build in threads")
def test_worker_processes_do_a_dry_runs_builds(tmp_path, monkeypatch):
    x, workers = torch.randn(3, 1121, device=DEVICE), torch._inductor.config.patch(compile_threads=2)
    triton.runtime.driver.active.get_current_target()  # the driver has a C module of its own
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    no_launcher = mock.patch("triton.runtime.build._build", side_effect=RuntimeError("no C compiler"))
    with workers, no_launcher, mock.patch("triton.compiler.ASTSource.make_ir", side_effect=RuntimeError("no build")):
        with builds.dry_run(DEVICE):
            ops.quantize(x, ops.Quant())
        assert_same_bits(ops.quantize(x, ops.Quant())[0].cpu(), ops.quantize(x.cpu(), ops.Quant())[0])


def test_a_hybrid_whose_kernel_does_not_build_takes_the_general_path():
    def failing(launcher, *arguments, own=Launcher._through_triton):
        if launcher.kernel is prefill.scan_kernel:
            raise OutOfResources(200_000, 100_000, "shared memory")
        return own(launcher, *arguments)

    expected = greedy_answers(model := tiny("qwen3_5_text").to(DEVICE))
    with mock.patch.object(Launcher, "_through_triton", failing):
        llm = engine(model, backend="torchweld")
        assert (path_of(llm)[0], answers(llm)) == (GENERAL, expected)


def test_what_skipped_kernels_leave_behind_changes_no_answer(llama_folder, warm_up):
    options = {"max_num_seqs": 4, "max_num_batched_tokens": 32}

    def with_nans(device, own=_compat.allocator):
        def allocate(*layout):
            fresh = own(device)(*layout)
            if builds.current() and fresh.is_floating_point():
                fresh.untyped_storage().fill_(255)
            return fresh

        return allocate

    with mock.patch.object(_compat, "allocator", with_nans):
        dry = LLM(llama_folder, "fp8", "bfloat16", **options)
    with mock.patch.object(Runner, "_dry_run", return_value=contextlib.nullcontext()):
        plain = LLM(llama_folder, "fp8", "bfloat16", **options)
    assert token_ids(dry) == token_ids(plain)
