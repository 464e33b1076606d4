"""Builds kernels for a GPU that need not be present. Run without TRITON_INTERPRET.

Usage: python -m support.compile_kernels ARCH CASES, with CASES as JSON: [[producer, epilogue, width], ...].
CASES may also be "matmul" or "attention". Prints a JSON object for each kernel.
"""

import json
import re
import subprocess
import sys
import tempfile
import types

import torch
import triton
from triton.backends.compiler import GPUTarget

from support.attention import make_attention
from support.cases import EPILOGUES, activations, dtype_of, make_op
from torchweld._kernels import matmul
from torchweld._kernels.attention import launch as attention_launch
from torchweld._kernels.launch import plan
from torchweld._kernels.rows import row_kernel
from torchweld._kernels.target import AMD, Target
from torchweld._ops import attention
from torchweld._ops.shapes import empty_outputs
from torchweld._specs import AttentionOp


def use_absent_gpu(arch):
    number = None if arch.startswith("gfx") else int(arch.removeprefix("sm_"))
    driver = types.SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", number, 32) if number else GPUTarget("hip", arch, 64),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)
    return Target.nvidia(number // 10) if number else AMD


def build(op, target):
    launches = plan("test", op, empty_outputs(op), target)
    return [row_kernel.warmup(*arguments, grid=(1,), **options) for _, arguments, options in launches]


def dump(kernel, option):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, option, cubin.name], text=True)


def build_rows(arch, cases):
    target = use_absent_gpu(arch)
    for producer, epilogue, width in cases:
        x = activations(2, width, dtype=dtype_of((producer, epilogue)))
        for kernel in build(make_op(producer, epilogue, x), target):
            facts = {"case": [producer, epilogue, width], "bytes": len(kernel.kernel)}
            if arch == "sm_90":
                facts["spilled_bytes"] = spilled_bytes(kernel)
                facts["dependent_launch"] = "griddepcontrol.wait" in kernel.asm["ptx"]
                facts["vector_loads"] = bool(re.search(r"ld\.global\S*\.v4", kernel.asm["ptx"]))
            print(json.dumps(facts))


def build_matmuls(arch):
    use_absent_gpu(arch)
    fp8 = {"sm_80": [], "gfx942": [torch.float8_e4m3fnuz]}.get(arch, [torch.float8_e4m3fn])
    for dtype, block in [(torch.int8, None), *((dtype, [128, 128]) for dtype in fp8)]:
        for tokens in (1, 64, 256):
            codes, weight = (torch.empty(rows, 512, dtype=dtype) for rows in (tokens, 256))
            scales = (torch.ones(tokens, 4), torch.ones(2, 4)) if block else (torch.ones(tokens, 1), torch.ones(256))
            product = torch.empty(tokens, 256, dtype=torch.bfloat16)
            grid, arguments, options = matmul.plan(codes, weight.t(), *scales, product[0], product, block)
            kernel = matmul.torchweld_scaled_mm.warmup(*arguments, grid=grid, **options)
            assembly = kernel.asm["amdgcn" if arch == "gfx942" else "ptx"]
            facts = {"multiplies_8_bits": bool(re.search(r"(mma|mfma)\S*(s8|i8|e4m3|f8|fp8)", assembly))}
            print(json.dumps({**facts, "spilled_bytes": spilled_bytes(kernel) if arch == "sm_90" else 0}))


def build_attention(arch):
    """Each tiling and each optional part at least once. The largest tiles are built, since they may not fit."""
    target, fp8 = use_absent_gpu(arch), arch != "sm_80"
    bf16 = {"heads": (32, 8), "size": 128, "dtype": torch.bfloat16}
    for case, epilogue in [
        ({**bf16, "lengths": [9], "slots": 1024, "fp8": fp8}, "token" if fp8 else "int8_token"),
        ({**bf16, "batch": 16, "size": 256, "mask": "padded", "causal": False}, "int8_group32"),
        ({**bf16, "batch": 1, "queries": 1700, "slots": 1700}, "static" if fp8 else "int8_static"),
        ({"queries": 70, "size": 256, "window": 9, "softcap": 2.0, "mask": "bias"}, "none"),
        ({"lengths": [9], "slots": 9, "size": 256, "dtype": torch.float32}, "none"),
    ]:
        spec = make_attention(**case)
        op = AttentionOp(spec, EPILOGUES[epilogue](spec.queries))
        outputs = attention._empty_outputs(op, attention.stand_in_for_rows(spec))
        for kernel, grid, arguments, options in attention_launch.plan(op, outputs, target):
            built = kernel.warmup(*arguments, grid=grid, **options)
            print(json.dumps({"name": built.name, "shared_bytes": built.metadata.shared}))


def spilled_bytes(kernel):
    return int(re.search(r"STACK:(\d+)", dump(kernel, "-res-usage"))[1])


if __name__ == "__main__":
    arch, cases = sys.argv[1:]
    builder = {"matmul": build_matmuls, "attention": build_attention}.get(cases)
    builder(arch) if builder else build_rows(arch, json.loads(cases))
