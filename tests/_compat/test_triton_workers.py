"""Builds in Inductor's worker processes, for a GPU that need not be present."""

import contextvars
import functools
import os
import tempfile
from concurrent.futures import Future
from unittest import mock

import pytest
import torch
import triton
from support import compile_kernels
from support.processes import process_without_interpreter
from support.recurrent import make_gated_delta
from torch._inductor.async_compile import AsyncCompile, shutdown_compile_workers
from triton.backends.nvidia.compiler import get_ptxas_version

from torchweld._compat import triton_workers
from torchweld._ir import source

pytestmark = pytest.mark.skipif(not triton.__version__.startswith("3.6."), reason="other releases build in threads")

SAME = functools.partial(source.is_same, source.STAMP)
TORCHS_PTXAS = os.path.join(torch.__path__[0], "bin", "ptxas")
OPS = {
    "a formula in Gluon": compile_kernels.IN_GLUON["gated"],
    "a hash that depends on earlier ones": lambda: make_gated_delta("cpu", [(1, 5), (70, 3)]),
}


@pytest.fixture(scope="module")
def without_interpreter():
    with process_without_interpreter(TORCHINDUCTOR_COMPILE_THREADS="2") as pool:
        yield lambda check, *arguments: pool.submit(with_empty_cache, check, *arguments).result()
        pool.submit(shutdown_compile_workers).result()


def with_empty_cache(check, *arguments):
    with tempfile.TemporaryDirectory() as triton.knobs.cache.dir:
        check(*arguments)


def put_off(name):
    """The last build that an op needs."""
    executor = mock.Mock(**{"submit.side_effect": lambda _: Future()})

    def note():
        triton.AsyncCompileMode(executor).__enter__()
        compile_kernels.build_op(OPS[name](), compile_kernels.use_absent_gpu("sm_90"))

    contextvars.Context().run(note)
    return executor.submit.call_args.args[0]


def check_same_binary(name):
    triton_workers.offer(build := put_off(name), SAME)()
    with mock.patch("triton.compiler.code_generator.ast_to_ttir", side_effect=RuntimeError("it was built here")):
        theirs = build()
    with mock.patch.object(AsyncCompile, "process_pool", side_effect=RuntimeError("it is cached")):
        triton_workers.offer(build, SAME)()
    with tempfile.TemporaryDirectory() as triton.knobs.cache.dir:
        assert build().kernel == theirs.kernel


@pytest.mark.parametrize("name", OPS)
def test_a_worker_caches_the_binary_that_its_caller_would_build(name, without_interpreter):
    without_interpreter(check_same_binary, name)


def check_switched_ptxas():
    """As after Inductor has built a kernel in the caller's own process."""
    get_ptxas_version(90)
    with triton.knobs.nvidia.scope():
        triton.knobs.nvidia.ptxas = TORCHS_PTXAS
        check_same_binary("a hash that depends on earlier ones")


def test_a_caller_whose_ptxas_was_switched_finds_the_workers_binary(without_interpreter):
    without_interpreter(check_switched_ptxas)


def test_a_source_that_was_written_since_the_import_is_noticed(tmp_path, monkeypatch):
    (file := tmp_path / "kernel.py").write_text("A = 1")
    monkeypatch.setattr(source, "ROOT", tmp_path)
    monkeypatch.setattr(source, "STAMP", source._stamp())
    assert source.is_same(source.STAMP)
    (other := tmp_path / "saved").write_text("A = 2")
    other.replace(file)
    assert not source.is_same(source.STAMP)
    assert not source.is_same(source._stamp())  # of a caller that imported later than this worker


def check_other_sources():
    triton_workers.offer(put_off("a formula in Gluon"), functools.partial(source.is_same, "another stamp"))()
    assert not [name for _, _, names in os.walk(triton.knobs.cache.dir) for name in names]


def test_a_worker_with_other_sources_builds_nothing(without_interpreter):
    without_interpreter(check_other_sources)


def ptxas_in_use():
    return triton.knobs.nvidia.ptxas.path, get_ptxas_version(90), triton.knobs.cache.dir


def check_settings_are_kept():
    """This process stands in for a worker that has built one of Inductor's kernels."""
    pool = mock.Mock()
    with mock.patch.object(AsyncCompile, "process_pool", return_value=pool):
        triton_workers.offer(build := put_off("a hash that depends on earlier ones"), SAME)()
    job, *arguments = pool.submit.call_args.args
    with triton.knobs.nvidia.scope(), triton.knobs.cache.scope(), tempfile.TemporaryDirectory() as folder:
        triton.knobs.nvidia.ptxas, triton.knobs.cache.dir = TORCHS_PTXAS, folder
        get_ptxas_version.cache_clear()
        before = ptxas_in_use()
        job(*arguments)
        assert ptxas_in_use() == before
    get_ptxas_version.cache_clear()
    with mock.patch("triton.compiler.code_generator.ast_to_ttir", side_effect=RuntimeError("it was built here")):
        build()


def test_a_worker_takes_its_callers_ptxas_for_that_build_alone(without_interpreter):
    without_interpreter(check_settings_are_kept)
