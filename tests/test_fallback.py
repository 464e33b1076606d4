"""GPUs that lack something run the reference, and say so once."""

import warnings

import pytest
import torch

from torchweld import LLM, SamplingParams, ops
from torchweld._ops import library


@pytest.fixture
def gpu_without_fp8(monkeypatch, no_shortcuts):
    def forget():
        library.runs_kernels.cache_clear()
        library.fall_back.cache_clear()

    forget()
    monkeypatch.setattr(library, "_capability", lambda device: (8, 0))
    yield
    forget()


def test_only_fp8_falls_back(gpu_without_fp8):
    gpu = torch.device("cuda", 0)
    with pytest.warns(UserWarning, match="it has no FP8") as caught:
        assert [library.runs_kernels(gpu, needs_fp8) for needs_fp8 in (True, False, True)] == [False, True, False]
    assert len(caught) == 1


@pytest.mark.gpu
def test_an_fp8_model_runs_on_the_reference_with_one_warning(gpu_without_fp8, llama_folder):
    greedy = SamplingParams(temperature=0, max_tokens=3)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        on_gpu = LLM(llama_folder, "fp8").generate([7, 200, 31], greedy)
        ops.scaled_int8_quant(torch.ones(2, 8, device="cuda"))
    assert sum("torchweld" in str(warning.message) for warning in caught) == 1
    assert on_gpu == LLM(llama_folder, "fp8", device="cpu", backend=None).generate([7, 200, 31], greedy)
