"""Builds row kernels for a GPU that need not be present. Run without TRITON_INTERPRET.

Usage: python -m support.compile_kernels ARCH CASES, with CASES as JSON: [[producer, epilogue, width], ...].
Prints a JSON object for each kernel.
"""

import json
import re
import subprocess
import sys
import tempfile
import types

import triton
from triton.backends.compiler import GPUTarget

from support.cases import activations, dtype_of, make_op
from torchweld._kernels.launch import plan
from torchweld._kernels.rows import row_kernel
from torchweld._kernels.target import AMD, Target
from torchweld._ops.shapes import empty_outputs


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


def main(arch, cases):
    target = use_absent_gpu(arch)
    for producer, epilogue, width in cases:
        x = activations(2, width, dtype=dtype_of((producer, epilogue)))
        for kernel in build(make_op(producer, epilogue, x), target):
            facts = {"case": [producer, epilogue, width], "bytes": len(kernel.kernel)}
            if arch == "sm_90":
                facts["spilled_bytes"] = int(re.search(r"STACK:(\d+)", dump(kernel, "-res-usage"))[1])
                facts["dependent_launch"] = "griddepcontrol.wait" in kernel.asm["ptx"]
                facts["vector_loads"] = bool(re.search(r"ld\.global\S*\.v4", kernel.asm["ptx"]))
            print(json.dumps(facts))


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]))
