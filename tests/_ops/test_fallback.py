"""GPUs that lack something run the reference, and say so once."""

import warnings
from unittest import mock

import pytest
import torch
from support.calls import call
from support.interpreter import on_this_gpu

from torchweld import LLM, SamplingParams, _compat, ops
from torchweld._ir import gpus
from torchweld._ir.gpus import Gpu, Needs
from torchweld._ir.specs import Matmul, MatmulOp
from torchweld._kernels.common.launcher import Launcher
from torchweld._ops import family


@pytest.fixture
def gpu_without_fp8(monkeypatch, fresh_plans):
    family.warn_of_fallback.cache_clear()
    monkeypatch.setattr(family, "installed", lambda device: gpus.NAMED["a100"] if device.type == "cuda" else None)
    yield
    family.warn_of_fallback.cache_clear()


def test_only_fp8_falls_back(gpu_without_fp8):
    gpu = torch.device("cuda", 0)
    with pytest.warns(UserWarning, match="it has no FP8") as caught:
        assert [bool(family.gpu_for(gpu, needs)) for needs in (Needs.FP8, Needs.KERNELS, Needs.FP8)] == [
            False,
            True,
            False,
        ]
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("gpu", "runs"),
    [
        (Gpu((7, 5)), []),
        (Gpu((8, 6)), [Needs.KERNELS]),
        (Gpu((8, 9)), [Needs.KERNELS, Needs.FP8]),
        (Gpu((9, 0)), list(Needs)),
        (Gpu((9, 0), is_amd=True), [Needs.KERNELS]),
        (Gpu((9, 4), is_amd=True), [Needs.KERNELS, Needs.FP8]),
        (Gpu((11, 0), is_amd=True), []),
    ],
)
def test_what_each_gpu_runs(gpu, runs):
    assert [needs for needs in Needs if gpu.lack(needs) is None] == runs


@pytest.mark.parametrize(
    ("gpu", "cuda", "dtype", "block", "is_ours"),
    [
        ("h100", "13.0", torch.float32, None, False),
        ("h100", "12.8", torch.float32, None, True),
        ("l40s", "13.0", torch.float32, None, True),
        ("l40s", "13.0", torch.bfloat16, None, False),
        ("h100", "13.0", torch.float16, None, False),
        # PyTorch's kernel there would write the bits of bf16.
        ("h100", "12.8", torch.float16, None, True),
        ("l40s", "13.0", torch.float16, None, True),
        ("b200", "13.0", torch.float16, None, True),
        ("h100", "13.0", torch.bfloat16, [128, 128], False),
        ("h100", "12.8", torch.bfloat16, [128, 128], True),
    ],
)
def test_a_matmul_that_pytorch_has_no_kernel_for_takes_ours(gpu, cuda, dtype, block, is_ours, monkeypatch):
    monkeypatch.setattr(_compat, "CUBLAS_SCALES_ROWS", cuda == "13.0")
    codes, weight = (torch.ones(rows, 512).to(torch.float8_e4m3fn) for rows in (200, 128))
    scales = (torch.ones(200, 4), torch.ones(1, 4)) if block else (torch.ones(200, 1), torch.ones(128))
    with (
        on_this_gpu(gpus.NAMED[gpu]),
        mock.patch.object(Launcher, "__call__") as launch,
        mock.patch.object(_compat, "scaled_mm", return_value=torch.ones(200, 128)) as theirs,
    ):
        call(MatmulOp(Matmul.of_one(codes, weight.t(), *scales, None, dtype, block)))
    assert (launch.called, theirs.called) == (is_ours, not is_ours)


@pytest.mark.gpu
def test_an_fp8_model_runs_on_the_reference_with_one_warning(gpu_without_fp8, llama_folder):
    greedy = SamplingParams(temperature=0, max_tokens=3)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        on_gpu = LLM(llama_folder, "fp8").generate([7, 200, 31], greedy)
        ops.scaled_int8_quant(torch.ones(2, 8, device="cuda"))
    assert sum("torchweld" in str(warning.message) for warning in caught) == 1
    assert on_gpu == LLM(llama_folder, "fp8", device="cpu", backend=None).generate([7, 200, 31], greedy)
