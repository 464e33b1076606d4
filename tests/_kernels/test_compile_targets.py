"""The kernels build for GPUs that need not be present."""

import itertools

import pytest
import torch
import triton
from support import compile_kernels
from support.cases import CELLS, EPILOGUES, PRODUCERS
from support.experts import REAL
from support.processes import process_without_interpreter
from support.weight_only import FORMATS

SHARED_KB = {"sm_80": 163, "sm_89": 99, "sm_90": 227, "sm_100": 227, "gfx942": 64}
# Producers and epilogues are independent parts, so each is built at least once, not once for every pair.
_PAIRED = zip(PRODUCERS, itertools.cycle([name for name in EPILOGUES if name not in ("none", "pad")]))
PARTS = [[*cell, 4096] for cell in (*_PAIRED, ("add_norm", "none"), ("norm", "pad"))]
TILINGS = [["add_layer_norm", "int8_token", width] for width in (1, 64, 769, 8192, 40000)]
TILINGS += [["gated_silu", "int8_token", 28672], ["gated_gelu", "int8_token", 2624]]
TILINGS += [["gated_silu", epilogue, 14336] for epilogue in ("int8_token", "int8_group32", "pad")]


def test_the_builds_cover_every_part():
    assert {case[0] for case in PARTS} == set(PRODUCERS)
    assert {case[1] for case in PARTS} == set(EPILOGUES)
    assert all(tuple(case[:2]) in CELLS for case in PARTS + TILINGS)


@pytest.fixture(scope="module")
def built():
    """Runs a builder in a process that has no interpreter."""
    with process_without_interpreter() as pool:
        yield lambda *call: pool.submit(compile_kernels.listed, *call).result()


@pytest.mark.parametrize(("producer", "epilogue", "width"), PARTS + TILINGS)
def test_every_part_and_tiling_builds_for_sm_90(producer, epilogue, width, built):
    kernels = built(compile_kernels.build_rows, "sm_90", producer, epilogue, width)
    assert kernels
    for kernel in kernels:
        assert kernel["bytes"]
        # The register caps are tuned for one compiler.
        assert kernel["spilled_bytes"] == 0 or not triton.__version__.startswith("3.6."), kernel
        assert kernel["dependent_launch"], kernel
        assert kernel["vector_loads"] or width % 16, kernel


@pytest.mark.sweep(producer=["add_norm", "layer_norm", "gated_silu"], width=[4096])
@pytest.mark.parametrize("arch", [arch for arch in SHARED_KB if arch != "sm_90"])
@pytest.mark.parametrize(("producer", "epilogue", "width"), PARTS + TILINGS)
def test_every_part_and_tiling_builds_for_other_gpus(producer, epilogue, width, arch, built):
    if arch == "sm_80" and not epilogue.startswith(("int8", "none", "pad")):  # it has no FP8
        epilogue = "int8_token"
    assert min(kernel["bytes"] for kernel in built(compile_kernels.build_rows, arch, producer, epilogue, width)) > 0


@pytest.mark.sweep(arch=["sm_90"])
@pytest.mark.parametrize("arch", SHARED_KB)
def test_rope_with_no_cache_and_every_op_of_a_formula_build(arch, built):
    assert built(compile_kernels.build_rotate, arch) == [{"name": "torchweld_rope", "spilled_bytes": 0}] * 2
    unary = ("abs", "exp", "expm1", "log", "log1p", "erf", "tanh", "sigmoid", "silu", "sqrt", "float16")
    lines = ["sub 1.0 x", "div v0 up", "div v1 3.0", "gt v2 0.5", "where v3 v2 -inf", "max v4 up"]
    lines += [f"{op} v{index}" for index, op in enumerate(unary, len(lines) - 1)]
    assert min(kernel["bytes"] for kernel in built(compile_kernels.build_formula, arch, "; ".join(lines))) > 0


@pytest.mark.sweep(arch=["sm_90", "gfx942"])
@pytest.mark.parametrize("arch", SHARED_KB)
def test_the_matmul_builds_to_8_bit_tensor_core_instructions(arch, built):
    kernels = built(compile_kernels.build_matmuls, arch)
    assert [(kernel["multiplies_8_bits"], kernel["spilled_bytes"]) for kernel in kernels] == [(True, 0)] * 7
    assert max(kernel["shared_bytes"] for kernel in kernels) <= SHARED_KB[arch] * 1024, kernels


@pytest.mark.skipif(not triton.__version__.startswith("3.6."), reason="no other release runs the Gluon kernels")
@pytest.mark.sweep(name=["gated"])
@pytest.mark.parametrize("name", compile_kernels.IN_GLUON)
def test_the_gluon_kernels_build_for_sm_90(name, built):
    (kernel,) = (each for each in built(compile_kernels.build_in_gluon, name) if "merge" not in each["name"])
    assert kernel["name"].endswith(("persistent", "latent"))
    assert kernel["spilled_bytes"] <= 16 * (name == "prefill"), kernel  # which it reads once for a tile
    assert kernel["shared_bytes"] <= SHARED_KB["sm_90"] * 1024, kernel


@pytest.mark.skipif(not triton.__version__.startswith("3.6."), reason="no other release runs the Gluon kernels")
def test_only_block_scales_take_the_persistent_kernel_at_128_tokens(built):
    assert built(compile_kernels.build_for_128_tokens, None) == ["torchweld_matmul"]
    assert built(compile_kernels.build_for_128_tokens, [128, 128]) == ["torchweld_matmul_persistent"]


@pytest.mark.sweep(name=["int4"])
@pytest.mark.parametrize(("tokens", "widths"), [(1, [4096]), (16, [14336] * 2)], ids=str)
@pytest.mark.parametrize("name", ["int4", "awq", "int8", "nvfp4", "mxfp4", "fp8"])
def test_on_sm_90_a_weight_is_decoded_in_registers(name, tokens, widths, built):
    (kernel,) = built(compile_kernels.build_linear, "sm_90", name, tokens, widths)
    assert (kernel["spilled_bytes"], kernel["flushes_subnormals"]) == (0, False)
    assert not kernel["leaves_products_running"]
    # The layout is fitted to one compiler.
    assert kernel["stores_in_loop"] == 0 or not triton.__version__.startswith("3.6."), kernel


@pytest.mark.sweep(arch=["sm_80"], name=["nvfp4"], tokens=[1, 300])
@pytest.mark.parametrize("tokens", [1, 64, 256, 300])
@pytest.mark.parametrize("name", ["awq", "int4_g48", "int8_zeros", "nvfp4", "mxfp4", "fp8_blocks", None])
@pytest.mark.parametrize("arch", SHARED_KB)
def test_linears_build_and_fit_in_shared_memory(arch, name, tokens, built):
    kernels = built(compile_kernels.build_linear, arch, name, tokens, [6144])
    is_ours = tokens <= (256 if name else 64)
    assert [kernel["name"] for kernel in kernels[:1]] == (["linear"] if is_ours else ["unpack"] if name else [])
    assert not any(kernel.get("flushes_subnormals") or kernel.get("leaves_products_running") for kernel in kernels)
    assert all(kernel["shared_bytes"] <= SHARED_KB[arch] * 1024 for kernel in kernels), kernels


@pytest.mark.full
@pytest.mark.parametrize("tokens", [1, 32, 512, 4096])
@pytest.mark.parametrize(
    "name", ["fp8_codes", "fp8_block_codes", "int8_codes", "int4", "awq", "nvfp4", "mxfp4", "fp8", "values"]
)
@pytest.mark.parametrize("arch", [arch for arch in SHARED_KB if arch.startswith("sm")])
def test_experts_build_and_fit_in_shared_memory(arch, name, tokens, built):
    if arch == "sm_80" and name in ("fp8_codes", "fp8_block_codes"):  # it has no FP8
        name = "int8_codes"
    for kernel in built(compile_kernels.build_experts, arch, name, tokens):
        assert kernel["shared_bytes"] <= SHARED_KB[arch] * 1024, kernel
        # Other weights stay in shared memory, so nothing is decoded into the registers of running products.
        assert name not in FORMATS or not (kernel["leaves_products_running"] or kernel["flushes_subnormals"]), kernel
        assert kernel["spilled_bytes"] == 0 or arch != "sm_90", kernel


@pytest.mark.sweep(arch=["sm_90"], tokens=[1, 2048])
@pytest.mark.parametrize("tokens", [1, 16, 2048])
@pytest.mark.parametrize("model", REAL)
@pytest.mark.parametrize("arch", ["sm_89", "sm_90", "sm_100"])
def test_a_layer_of_experts_builds(arch, model, tokens, built):
    kernels = built(compile_kernels.build_experts_layer, arch, model, tokens)
    first = "experts_act" + "_quant" * (model == "qwen3" and tokens > 1)
    sorts = ["experts_sort", first, "experts_sort", "experts", "experts_sum_pairs"]
    assert [each["name"] for each in kernels] == ["router", *(sorts if tokens > 1 else [first, "experts_sum"])]
    for kernel in kernels:
        assert kernel["shared_bytes"] <= SHARED_KB[arch] * 1024, kernel
        assert not kernel["leaves_products_running"], kernel
        assert kernel["spilled_bytes"] == 0 or arch != "sm_90", kernel


@pytest.mark.full
@pytest.mark.parametrize(
    ("heads", "kind"),
    [(16, "bf16"), (128, "bf16"), (20, "fp8"), (16, "fp32"), *(((8, 1), each) for each in ("bf16", "fp8", "fp32"))],
    ids=str,
)
@pytest.mark.parametrize("arch", SHARED_KB)
def test_attention_with_wide_slots_builds_and_fits_in_shared_memory(arch, heads, kind, built):
    dtype, fp8 = torch.float32 if kind == "fp32" else torch.bfloat16, kind == "fp8" and arch not in ("sm_80", "gfx942")
    kernels = built(compile_kernels.build_wide_slots, arch, heads, dtype, fp8)
    assert bool(kernels) == (kind != "fp32" or arch in ("sm_90", "sm_100"))
    assert all(kernel["shared_bytes"] <= SHARED_KB[arch] * 1024 for kernel in kernels), kernels


@pytest.mark.sweep(arch=["sm_90", "sm_100"])
@pytest.mark.parametrize("arch", SHARED_KB)
def test_rope_builds(arch, built):
    assert built(compile_kernels.build_rope, arch) == [{"name": "torchweld_rope_cache"}] * 2


@pytest.mark.sweep(arch=["sm_90", "sm_89"])
@pytest.mark.parametrize("arch", SHARED_KB)
def test_attention_builds_and_fits_in_shared_memory(arch, built):
    kernels = built(compile_kernels.build_attention, arch)
    names = {"attention", "attention_quant", "attention_split", "attention_quant_merge", "digest_mask"}
    assert {kernel["name"].removeprefix("torchweld_") for kernel in kernels} == names
    assert max(kernel["shared_bytes"] for kernel in kernels) <= SHARED_KB[arch] * 1024, kernels


@pytest.mark.full
@pytest.mark.parametrize("fp8", [False, True])
def test_paged_attention_with_sinks_builds_for_sm_90(fp8, built):
    kernels = built(compile_kernels.build_sinks, "sm_90", fp8)
    assert {kernel["name"].rpartition("_")[2] for kernel in kernels} == {
        "split",
        "merge",
        "prefix",
        "decode",
        "prefill",
    }
    assert all(each["shared_bytes"] <= SHARED_KB["sm_90"] * 1024 and not each["spilled_bytes"] for each in kernels)


@pytest.mark.sweep(arch=["sm_90", "sm_80"])
@pytest.mark.parametrize("arch", [arch for arch in SHARED_KB if arch.startswith("sm")])
def test_the_all_reduce_builds_with_ordered_flags_and_a_bounded_wait(arch, built):
    assert (
        built(compile_kernels.build_all_reduces, arch)
        == [{"orders_memory": True, "gives_up": True, "vector_loads": True}] * 4
    )


@pytest.mark.sweep(arch=["sm_90"])
@pytest.mark.parametrize("arch", SHARED_KB)
def test_the_lora_kernels_build(arch, built):
    kernels = built(compile_kernels.build_lora, arch)
    assert kernels == [{"name": f"torchweld_lora_{name}", "spilled_bytes": 0} for name in ("shrink", "expand")]


@pytest.mark.sweep(arch=["sm_90"], dtype=[torch.bfloat16])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("arch", SHARED_KB)
def test_gated_delta_builds_and_fits_in_shared_memory(arch, dtype, built):
    kernels = built(compile_kernels.build_gated_delta, arch, dtype)
    assert [each["name"].rpartition("_")[2] for each in kernels] == ["decode", "convolve", "solve", "scan", "norm"]
    for kernel in kernels:
        assert kernel["shared_bytes"] <= SHARED_KB[arch] * 1024, kernel
        assert not kernel.get("leaves_products_running"), kernel
        if (arch, dtype) == ("sm_90", torch.bfloat16) and triton.__version__.startswith("3.6."):
            assert kernel["spilled_bytes"] == 0, kernel


@pytest.mark.sweep(arch=["sm_90"], family=["fp8 blocks", "attention"])
@pytest.mark.parametrize("arch", ["sm_89", "sm_90", "sm_100"])
@pytest.mark.parametrize(
    "family", ["fp8", "fp8 blocks", "bf16", "fp32", "int4", "attention", "fp8 attention", "wide attention", *REAL]
)
def test_batch_invariant_tiles_all_multiply_with_one_instruction(family, arch, built):
    kernels = built(
        compile_kernels.build_invariant, arch, family, [2, 64, 300, 4096][: 1 if "attention" in family else 4]
    )
    assert len({frozenset(kernel["products"]) for kernel in kernels}) == 1
    for kernel in kernels:
        assert len(kernel["products"]) == (family != "fp32"), kernel
        assert kernel["shared_bytes"] <= SHARED_KB[arch] * 1024, kernel
