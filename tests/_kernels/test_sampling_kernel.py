"""The sampling kernels choose the reference's tokens. Run as a script with an architecture, this builds them."""

import json
import math
import re
import sys

import pytest
import torch
from support.compile_kernels import build, spilled_bytes, use_absent_gpu
from support.interpreter import INTERPRETED, exact_arithmetic
from support.processes import run_python

from torchweld._ir.gpus import installed
from torchweld._kernels.sampling.plan import SamplingKernel
from torchweld._reference import sampling as reference

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
ALMOST_ONE = 1 - 2**-53


def row(uniform, temperature=1, top_k=0, top_p=1, min_p=0):
    return [temperature, top_k, top_p, min_p, uniform]


def run(logits, rows):
    """The kernel's tokens and the reference's."""
    settings = rows and torch.tensor(rows, dtype=torch.float64, device=logits.device)
    chosen = torch.full([len(logits) + 1], 7, device=logits.device)
    with exact_arithmetic():
        tokens = SamplingKernel(installed(logits.device) or INTERPRETED)(logits, settings, chosen).tolist()
    assert chosen.tolist() == [max(token, 0) for token in tokens] + [7]
    return tokens, reference.sample(logits.cpu(), rows and settings.cpu()).tolist()


@pytest.mark.parametrize(("dtype", "width", "shift"), list(zip(DTYPES, [16400, 8193, 77], [0, -20, 0], strict=True)))
def test_the_kernel_draws_the_references_tokens(dtype, width, shift, kernel_device):
    rows = [
        row(0.3),
        row(0.9, temperature=0),
        row(0.9, temperature=1e-60, top_p=0.5),
        row(0.6, temperature=2, top_k=40),
        row(0.8, temperature=0.8, top_p=0.95),
        row(0.7, min_p=0.02),
        row(0.45, temperature=3, top_k=60, top_p=0.6, min_p=0.1),
        row(0.5, top_k=2**62, top_p=1e-300),
    ]
    logits = (torch.randn(len(rows), width + 16) * 3 + shift).to(kernel_device, dtype)[:, :width]
    logits[:, 1::5] = -math.inf
    tokens, expected = run(logits, rows)
    assert tokens == expected


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("value", [-3.0, 0.0, 5.0])
def test_a_threshold_keeps_its_ties_and_not_the_next_value_down(value, dtype, kernel_device):
    logits = torch.tensor([value, value + 1, value, value, value, -math.inf], dtype=dtype)
    logits[[0, 4]] = logits[0].nextafter(logits[-1])
    rows = [row(0, top_k=2), row(ALMOST_ONE, top_p=0.5)]
    assert run(logits.to(kernel_device).expand(2, -1), rows) == ([1, 3], [1, 3])


def test_the_ends_of_the_unit_interval_draw_no_impossible_token(kernel_device):
    logits = torch.full([4, 20000], -math.inf, dtype=torch.bfloat16, device=kernel_device)
    logits[:, 8200:8300] = torch.randn(100)
    rows = [row(0), row(ALMOST_ONE), row(0, temperature=1e300), row(ALMOST_ONE, top_k=500)]
    assert run(logits, rows) == ([8200, 8299] * 2, [8200, 8299] * 2)


def test_rare_tokens_after_a_likely_one_keep_their_share(kernel_device):
    logits = torch.full([3, 8200], -math.inf, device=kernel_device)
    logits[:, 0], logits[:, [5, 6, 7]] = 0, math.log(1e-10)
    logits[2, 7], logits[2, 8199] = -math.inf, math.log(1e-10)
    tokens, expected = run(logits, [row(1 - 2.5e-10), row(1 - 1.5e-10), row(1 - 0.5e-10)])
    assert tokens == expected == [5, 6, 8199]


@pytest.mark.parametrize("rows", [None, [row(0.5, top_k=1)] * 3 + [row(0.5, top_p=0.5)] * 3], ids=["greedy", "mixed"])
def test_first_of_the_likeliest_and_logits_that_are_not_finite(rows, kernel_device):
    logits = torch.full([6, 8200], -1.0, dtype=torch.bfloat16, device=kernel_device)
    logits[0, [9, 70, 8195]], logits[1, [8194, 8199]], logits[2, 3], logits[2, 4] = 2, 2, -0.0, 0.0
    logits[3, 8199], logits[4, 0], logits[5] = math.nan, math.inf, -math.inf
    tokens, expected = run(logits, rows)
    assert tokens == expected == [9, 8194, 3] + [reference.NO_TOKEN] * 3


@pytest.mark.sweep(arch=["sm_90"])
@pytest.mark.parametrize(("arch", "dtype"), [("sm_80", "float32"), ("sm_90", "bfloat16")])
def test_the_kernels_build_with_vector_loads(arch, dtype):
    kernels = [json.loads(line) for line in run_python("-m", "_kernels.test_sampling_kernel", arch, dtype).splitlines()]
    assert [kernel["name"] for kernel in kernels] == ["torchweld_logit_maxima", "torchweld_sample"] * 2
    assert all(kernel["vector_loads"] for kernel in kernels), kernels


if __name__ == "__main__":
    launch, logits = SamplingKernel(use_absent_gpu(sys.argv[1])), torch.empty(1, 128256, dtype=vars(torch)[sys.argv[2]])
    for settings in (None, torch.empty(1, len(reference.SETTINGS), dtype=torch.float64)):
        for kernel in build(launch, logits, settings):
            facts = {"name": kernel.name, "vector_loads": bool(re.search(r"ld\.global\S*\.v4", kernel.asm["ptx"]))}
            print(json.dumps(facts | {"spilled_bytes": spilled_bytes(kernel)}))
