"""The kernels build for GPUs that need not be present."""

import itertools
import json

import pytest
import triton
from support.cases import CELLS, EPILOGUES, PRODUCERS
from support.processes import run_python

# Producers and epilogues are independent parts, so each is built at least once, not once for every pair.
_PAIRED = zip(PRODUCERS, itertools.cycle([name for name in EPILOGUES if name not in ("none", "pad")]))
PARTS = [[*cell, 4096] for cell in (*_PAIRED, ("add_norm", "none"), ("norm", "pad"))]
TILINGS = [["add_layer_norm", "int8_token", width] for width in (1, 64, 769, 8192, 40000)]
TILINGS += [["gated_silu", "int8_token", 28672]]
TILINGS += [["gated_silu", epilogue, 14336] for epilogue in ("int8_token", "int8_group32", "pad")]


def test_the_builds_cover_every_part():
    assert {case[0] for case in PARTS} == set(PRODUCERS)
    assert {case[1] for case in PARTS} == set(EPILOGUES)
    assert all(tuple(case[:2]) in CELLS for case in PARTS + TILINGS)


@pytest.mark.parametrize("arch", ["sm_80", "sm_89", "sm_90", "sm_100", "gfx942"])
def test_every_part_and_tiling_builds(arch):
    cases = PARTS + TILINGS
    if arch == "sm_80":  # it has no FP8
        cases = [[p, e if e.startswith(("int8", "none", "pad")) else "int8_token", width] for p, e, width in cases]
    output = run_python("-m", "support.compile_kernels", arch, json.dumps(cases))
    kernels = [json.loads(line) for line in output.splitlines()]
    assert {tuple(kernel["case"]) for kernel in kernels if kernel["bytes"]} == set(map(tuple, cases))
    for kernel in kernels if arch == "sm_90" else ():
        # The register caps are tuned for one compiler.
        assert kernel["spilled_bytes"] == 0 or not triton.__version__.startswith("3.6."), kernel
        assert kernel["dependent_launch"], kernel
        assert kernel["vector_loads"] or kernel["case"][-1] % 16, kernel


@pytest.mark.parametrize("arch", ["sm_80", "sm_89", "sm_90", "sm_100", "gfx942"])
def test_the_matmul_builds_to_8_bit_tensor_core_instructions(arch):
    kernels = [json.loads(line) for line in run_python("-m", "support.compile_kernels", arch, "matmul").splitlines()]
    assert kernels == [{"multiplies_8_bits": True, "spilled_bytes": 0}] * (3 if arch == "sm_80" else 6)


@pytest.mark.parametrize(
    ("arch", "shared_kb"), [("sm_80", 163), ("sm_89", 99), ("sm_90", 227), ("sm_100", 227), ("gfx942", 64)]
)
def test_attention_builds_and_fits_in_shared_memory(arch, shared_kb):
    kernels = [json.loads(line) for line in run_python("-m", "support.compile_kernels", arch, "attention").splitlines()]
    names = {"attention", "attention_quant", "attention_split", "attention_quant_merge", "digest_mask"}
    assert {kernel["name"].removeprefix("torchweld_") for kernel in kernels} == names
    assert max(kernel["shared_bytes"] for kernel in kernels) <= shared_kb * 1024, kernels
