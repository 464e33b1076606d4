"""Builds every kind of row kernel for a GPU that need not be present. Run without TRITON_INTERPRET.

Usage: python -m support.compile_kernels ARCH. Prints a JSON object for each kernel.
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

from support.cases import CELLS, DTYPES, activations, make_op
from torchweld._kernels.launch import kernel_arguments
from torchweld._kernels.rows import row_kernel
from torchweld._kernels.target import Target
from torchweld._ops.shapes import empty_outputs


def use_absent_gpu(arch):
    driver = types.SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", arch, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)


def build(op, arch):
    arguments = kernel_arguments("test", op, empty_outputs(op), Target.of_capability(divmod(arch, 10)))
    return row_kernel.warmup(grid=(1,), **arguments)


def spilled_bytes(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1])


def main(arch):
    use_absent_gpu(arch)
    cases = [(*cell, DTYPES[index % 3], 4096) for index, cell in enumerate(CELLS)]
    cases += [("add_norm", "token", torch.bfloat16, width) for width in (1, 769, 3392, 16384, 20000)]
    for producer, epilogue, dtype, width in cases:
        kernel = build(make_op(producer, epilogue, activations(2, width, dtype=dtype)), arch)
        facts = {
            "case": [producer, epilogue, str(dtype), width],
            "name": kernel.name,
            "spilled_bytes": spilled_bytes(kernel),
            "dependent_launch": "griddepcontrol.wait" in kernel.asm["ptx"],
            "vector_loads": "ld.global.v4" in kernel.asm["ptx"],
        }
        print(json.dumps(facts))


if __name__ == "__main__":
    main(int(sys.argv[1]))
