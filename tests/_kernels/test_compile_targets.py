"""The kernels build for GPUs that need not be present."""

import itertools
import json

import pytest
import triton
from support.cases import CELLS, EPILOGUES, PRODUCERS
from support.processes import run_python

SHARED_KB = {"sm_80": 163, "sm_89": 99, "sm_90": 227, "sm_100": 227, "gfx942": 64}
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


@pytest.mark.parametrize("arch", SHARED_KB)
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


def built(arch, kind):
    return [json.loads(line) for line in run_python("-m", "support.compile_kernels", arch, kind).splitlines()]


@pytest.mark.parametrize("arch", SHARED_KB)
def test_the_matmul_builds_to_8_bit_tensor_core_instructions(arch):
    kernels = built(arch, "matmul")
    assert [(kernel["multiplies_8_bits"], kernel["spilled_bytes"]) for kernel in kernels] == [(True, 0)] * 7
    assert max(kernel["shared_bytes"] for kernel in kernels) <= SHARED_KB[arch] * 1024, kernels


@pytest.mark.parametrize("arch", SHARED_KB)
def test_rope_builds(arch):
    assert built(arch, "rope") == [{"name": "torchweld_rope_cache"}] * 2


@pytest.mark.parametrize("arch", SHARED_KB)
def test_attention_builds_and_fits_in_shared_memory(arch):
    kernels = built(arch, "attention")
    names = {"attention", "attention_quant", "attention_split", "attention_quant_merge", "digest_mask"}
    assert {kernel["name"].removeprefix("torchweld_") for kernel in kernels} == names
    assert max(kernel["shared_bytes"] for kernel in kernels) <= SHARED_KB[arch] * 1024, kernels


@pytest.mark.parametrize("arch", [arch for arch in SHARED_KB if arch.startswith("sm")])
def test_the_all_reduce_builds_with_ordered_flags_and_a_bounded_wait(arch):
    assert built(arch, "all_reduce") == [{"orders_memory": True, "gives_up": True, "vector_loads": True}] * 4
