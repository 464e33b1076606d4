"""Builds kernels for a GPU that need not be present, and yields facts about each. TRITON_INTERPRET must be off."""

import dataclasses
import re
import subprocess
import tempfile
import types
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from support.attention import make_attention
from support.calls import as_planned, at_the_end, call, empty_outputs
from support.cases import EPILOGUES, activations, dtype_of, make_op
from support.experts import SILU, make_experts, real_layer
from support.interpreter import kernels_on_the_cpu, run_row_kernel
from support.matmul import make_matmul
from support.paging import make_latent, make_paged
from support.recurrent import QWEN, make_gated_delta
from support.rope import make_rope, make_rotate
from support.weight_only import make_linear
from torchweld._ir.gpus import NAMED, Gpu
from torchweld._ir.operands import mapped
from torchweld._ir.specs import (
    Activate,
    Activation,
    Adapter,
    AttentionOp,
    ExpertsOp,
    LinearOp,
    Lora,
    LoraOp,
    MatmulOp,
    RouterOp,
    RowOp,
)
from torchweld._kernels.all_reduce.plan import BUFFER_BYTES, AllReduceKernel, signal_peers
from torchweld._kernels.common.launcher import Launcher


def use_absent_gpu(arch):
    number = None if arch.startswith("gfx") else int(arch.removeprefix("sm_"))
    driver = types.SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", number, 32) if number else GPUTarget("hip", arch, 64),
        get_current_device=lambda: arch,  # Triton keeps a target and its builds for each device
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)
    return Gpu.nvidia(*divmod(number, 10)) if number else NAMED["mi300x"]


def build(launch, *arguments):
    """The kernels that `launch` would run."""
    built = []

    def compile_only(self, grid, read, integers):
        built.append(self._build(grid, read, integers))

    with mock.patch.object(Launcher, "_through_triton", compile_only):
        launch(*arguments)
    return built


def build_op(op, gpu):
    with kernels_on_the_cpu(gpu):
        return build(call, op)


def dump(kernel, option):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, option, cubin.name], text=True)


def build_rows(arch, producer, epilogue, width):
    gpu = use_absent_gpu(arch)
    op = make_op(producer, epilogue, activations(2, width, dtype=dtype_of((producer, epilogue))))
    for kernel in build(run_row_kernel, op, empty_outputs(op), gpu):
        facts = {"bytes": len(kernel.kernel)}
        if arch == "sm_90":
            facts["spilled_bytes"] = spilled_bytes(kernel)
            facts["dependent_launch"] = "griddepcontrol.wait" in kernel.asm["ptx"]
            facts["vector_loads"] = bool(re.search(r"ld\.global\S*\.v4", kernel.asm["ptx"]))
        yield facts


_SILU = Activate("silu", torch.float32, torch.bfloat16, torch.bfloat16)


def build_matmuls(arch):
    """Each tiling, with Llama-3.1-8B's widths since they choose it."""
    gpu = use_absent_gpu(arch)
    fp8 = {"sm_80": torch.int8, "gfx942": torch.float8_e4m3fnuz}.get(arch, torch.float8_e4m3fn)
    for tokens, widths, codes, block, epilogue in [
        (1, [4096], fp8, None, None),
        (8, [4096], fp8, [128, 128], None),
        (64, [4096, 1024, 1024], fp8, None, None),
        (2048, [4096], torch.int8, None, None),
        (256, [4096], fp8, [128, 128], None),
        (16, [14336] * 2, fp8, [128, 128], "group128" if fp8 != torch.int8 else "int8_group32"),
        (128, [14336] * 2, fp8, None, "int8_static"),
    ]:
        spec = make_matmul(tokens, widths, 512, codes, block)
        op = MatmulOp(spec) if epilogue is None else MatmulOp(spec, _SILU, EPILOGUES[epilogue](spec.codes))
        (kernel,) = build_op(op, gpu)
        assembly = kernel.asm["amdgcn" if arch == "gfx942" else "ptx"]
        facts = {"multiplies_8_bits": bool(re.search(r"(mma|mfma)\S*(s8|i8|e4m3|f8|fp8)", assembly))}
        facts["spilled_bytes"] = spilled_bytes(kernel) if arch == "sm_90" else 0
        yield {**facts, "shared_bytes": kernel.metadata.shared}


_LATENT = {"latent_size": 512, "rotary_size": 64, "dtype": torch.bfloat16}
IN_GLUON = {
    "gated": lambda: MatmulOp(make_matmul(256, [8448] * 2, 2048), _SILU),
    "gated blocks": lambda: MatmulOp(make_matmul(256, [8448] * 2, 2048, block=[128, 128]), _SILU),
    "three weights": lambda: MatmulOp(make_matmul(1024, [2048, 1024, 1024], 512, biased=True)),
    "blocks": lambda: MatmulOp(make_matmul(1024, [4096], 512, block=[128, 128], biased=True)),
    "three warpgroups": lambda: MatmulOp(make_matmul(192, [8448] * 2, 2048, block=[128, 128]), _SILU),
    "one warpgroup": lambda: MatmulOp(make_matmul(40, [4096], 4096, block=[128, 128])),
    "narrow": lambda: MatmulOp(make_matmul(129, [2048], 512, static=True)),
    "prefill": lambda: AttentionOp(make_paged("cpu", [(800, 800)], heads=(32, 8), size=128, dtype=torch.bfloat16).spec),
    "latent splits": lambda: AttentionOp(make_latent("cpu", [(1, 700)], heads=20, **_LATENT).spec),
    "latent": lambda: AttentionOp(make_latent("cpu", [(1, 5)] * 140, heads=16, **_LATENT).spec),
}


def build_in_gluon(name):
    for kernel in build_op(IN_GLUON[name](), use_absent_gpu("sm_90")):
        yield {"name": kernel.name, "spilled_bytes": spilled_bytes(kernel), "shared_bytes": kernel.metadata.shared}


def build_for_128_tokens(block):
    op = MatmulOp(make_matmul(128, [4096], 512, block=block))
    return [kernel.name for kernel in build_op(op, use_absent_gpu("sm_90"))]


def _loop(sass):
    """The instructions of a kernel's longest loop."""
    lines = [(int(at, 16), text) for at, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", sass)]
    jumps = [(int(found[1], 16), at) for at, text in lines if (found := re.search(r"BRA.* 0x([0-9a-f]+)", text))]
    first, last = max(jumps, key=lambda jump: jump[1] - jump[0])
    return [text for at, text in lines if first <= at <= last]


def _leaves_products_running(loop):
    """Whether the next step may write to registers that the tensor cores still read."""
    events = [each for each in loop if re.search(r"GMMA|WARPGROUP\.DEPBAR", each)]
    reads_registers = any(re.search(r"GMMA\S* R\d+, R\d+,", each) for each in events)  # else both operands are shared
    return reads_registers and not re.search(r"DEPBAR\.LE gsb0, 0x0\b", events[-1])


def _unfilled_linear(name, tokens, widths, dtype=torch.bfloat16, depth=4096):
    small = make_linear(name, tokens, [2] * len(widths), depth, dtype)
    weights = [
        mapped(weight, lambda x, width=width: x.new_empty(width, *x.shape[1:]) if len(x) == 2 else x)
        for weight, width in zip(small.weights, widths, strict=True)
    ]
    return dataclasses.replace(small, weights=weights)


def build_linear(arch, name, tokens, widths, dtype=torch.bfloat16, depth=4096):
    """Two weights are gate and up."""
    gpu, spec = use_absent_gpu(arch), _unfilled_linear(name, tokens, widths, dtype, depth)
    silu = Activate("silu", torch.float32, dtype, dtype) if len(widths) == 2 else None
    with mock.patch.object(torch, "mm", lambda *_, out: out):
        kernels = build_op(LinearOp(spec, silu), gpu)
    return [_matmul_facts(kernel, arch) for kernel in kernels]


def _matmul_facts(kernel, arch):
    facts = {"name": kernel.name.removeprefix("torchweld_"), "shared_bytes": kernel.metadata.shared}
    if arch.startswith("sm"):
        loop = _loop(dump(kernel, "-sass"))
        facts["spilled_bytes"] = spilled_bytes(kernel)
        facts["stores_in_loop"] = sum(bool(re.search(r"\bSTS", each)) for each in loop)
        facts["flushes_subnormals"] = any(re.search(r"(MUL|FMA|ADD)\S*\.FTZ", each) for each in loop)
        facts["leaves_products_running"] = _leaves_products_running(loop)
        facts["instructions_in_loop"] = len(loop)
    return facts


def build_experts(arch, name, tokens, dtype=torch.bfloat16):
    """Gate and up with Qwen3-30B-A3B's sizes, alone and with their activation."""
    gpu, small = use_absent_gpu(arch), make_experts(name, tokens, 8, 1, 128, 2048, dtype, stacks=2)
    weights = mapped(
        small.weights, lambda x: x.new_empty(128, *([768 // (128 // x.shape[1]), x.shape[2]] if x.dim() == 3 else [1]))
    )
    for activation in (None, SILU):
        *_, kernel = build_op(ExpertsOp(dataclasses.replace(small, weights=weights), activation), gpu)  # after any sort
        yield _matmul_facts(kernel, arch)


def build_experts_layer(arch, model, tokens):
    """The router and both experts ops, at a real model's sizes."""
    gpu, (first, down) = use_absent_gpu(arch), real_layer(model, tokens, fills=False)
    logits = torch.empty(tokens, len(first.producer.weights[0].codes), dtype=torch.bfloat16)
    router = RouterOp(logits, down.factors.shape[1], "softmax", torch.float32, logits.dtype, normalize="sum")
    for op in (router, first, down):
        yield from (_matmul_facts(kernel, arch) for kernel in build_op(op, gpu))


def build_invariant(arch, family, counts):
    """The batch-invariant kernels of one op at real widths, for each token count."""
    gpu, bf16 = use_absent_gpu(arch), torch.bfloat16

    def attention(count, **case):
        chunks = [(1, 40), (count, count + 40)]
        return [AttentionOp(make_paged("cpu", chunks, heads=(8, 2), **{"size": 128, "dtype": bf16} | case).spec)]

    make = {
        "fp8": lambda count: [MatmulOp(make_matmul(count, [4096], 512))],
        "fp8 blocks": lambda count: [MatmulOp(make_matmul(count, [4096], 512, block=[128, 128]))],
        "bf16": lambda count: [LinearOp(_unfilled_linear(None, count, [4096]))],
        "fp32": lambda count: [LinearOp(_unfilled_linear(None, count, [256], torch.float32))],
        "int4": lambda count: [LinearOp(_unfilled_linear("int4", count, [4096]))],
        "attention": attention,
        "fp8 attention": lambda count: attention(count, fp8=True, window=9),
        "wide attention": lambda count: attention(count, size=256),
    }.get(family, lambda count: real_layer(family, count, fills=False))
    for op in (op for count in counts for op in make(count)):
        for kernel in build_op(dataclasses.replace(op, batch_invariant=True), gpu):
            if arch.startswith("sm") and not re.search("sort|sum", kernel.name):
                # Without the tile's width, which orders no sum.
                products = re.findall(r"(wgmma|\bmma)\S*?\.m\d+n\d+(k\d+\S*)|(tcgen05\.mma\S*)", kernel.asm["ptx"])
                yield _matmul_facts(kernel, arch) | {"products": set(products)}


def build_lora(arch):
    gpu, dtype = use_absent_gpu(arch), torch.bfloat16
    x, base, down, up = (torch.empty(shape, dtype=dtype) for shape in [(1, 4096), (1, 300), (16, 4096), (300, 16)])
    for kernel in build_op(LoraOp(Lora(x, [Adapter(base, down, up, torch.ones(()))])), gpu):
        yield {"name": kernel.name, "spilled_bytes": spilled_bytes(kernel) if arch == "sm_90" else 0}


def build_gated_delta(arch, dtype):
    """With Qwen3.5-9B's heads."""
    gpu = use_absent_gpu(arch)
    for kernel in build_op(make_gated_delta("cpu", [(1, 5), (70, 3)], **QWEN, dtype=dtype), gpu):
        yield _matmul_facts(kernel, arch)


def build_rope(arch):
    gpu = use_absent_gpu(arch)
    for case in ({"halved": True}, {"tokens": 5, "normed": True, "size": 80, "rotated": 40, "fp8": arch != "sm_80"}):
        for kernel in build_op(make_rope(**case), gpu):
            yield {"name": kernel.name}


def build_rotate(arch):
    """As in Flux's double-stream blocks, and in Wan."""
    gpu, case = use_absent_gpu(arch), {"size": 128, "heads": (24, 24), "interleaved": True, "wide": True}
    for op in make_rotate(2, normed=True, **case), make_rotate(halved=True, strided=True, **case):
        (kernel,) = build_op(op, gpu)
        yield {"name": kernel.name, "spilled_bytes": spilled_bytes(kernel) if arch == "sm_90" else 0}


def build_formula(arch, formula):
    gpu, x = use_absent_gpu(arch), activations(2, 4096)
    op = RowOp(Activation(x, formula, x, dtype=x.dtype), EPILOGUES["int8_token"](x))
    yield from ({"bytes": len(kernel.kernel)} for kernel in build(run_row_kernel, op, empty_outputs(op), gpu))


def build_attention(arch):
    """Each tiling and each optional part at least once. The largest tiles are built, since they may not fit."""
    gpu, fp8 = use_absent_gpu(arch), arch != "sm_80"
    bf16 = {"heads": (32, 8), "size": 128, "dtype": torch.bfloat16}
    for case, epilogue in [
        ({**bf16, "lengths": [9], "slots": 1024, "fp8": fp8}, "token" if fp8 else "int8_token"),
        ({**bf16, "batch": 16, "size": 256, "mask": "padded", "causal": False}, "int8_group32"),
        ({**bf16, "batch": 1, "queries": 1700, "slots": 1700}, "static" if fp8 else "int8_static"),
        ({"queries": 70, "size": 256, "window": 9, "softcap": 2.0, "mask": "bias", "sinks": True}, "none"),
        ({"lengths": [9], "slots": 9, "size": 256, "dtype": torch.float32}, "none"),
        ({"queries": 70, "size": 256, "dtype": torch.float32, "mask": "bias"}, "none"),
    ]:
        spec = make_attention(**case)
        op = AttentionOp(spec, EPILOGUES[epilogue](spec.queries))
        for built in build_op(op, gpu):
            yield {"name": built.name, "shared_bytes": built.metadata.shared}


def build_sinks(arch, fp8):
    """Every launch of a paged step, with gpt-oss's heads."""
    gpu, case = use_absent_gpu(arch), {"heads": (64, 8), "size": 64, "dtype": torch.bfloat16, "fp8": fp8, "sinks": True}
    for chunks, more, epilogue in [
        ([(1, 2000)], {"window": 128}, "token"),
        ([*[(1, 273 + row) for row in range(32)], (40, 300)], {"shared": 272}, "static"),
    ]:
        spec = make_paged("cpu", chunks, **case, **more).spec
        for kernel in build_op(AttentionOp(spec, EPILOGUES[epilogue](spec.queries)), gpu):
            yield {"name": kernel.name, "shared_bytes": kernel.metadata.shared, "spilled_bytes": spilled_bytes(kernel)}


def build_wide_slots(arch, heads, dtype, fp8):
    """DeepSeek's latents, or with a pair of `heads`, Gemma 4's global heads."""
    gpu, chunks = use_absent_gpu(arch), [*[(1, 273 + row) for row in range(32)], (40, 300)]
    make, sizes = (
        (make_paged, {"size": 512})
        if isinstance(heads, tuple)
        else (make_latent, {"latent_size": 512, "rotary_size": 64})
    )
    spec = make("cpu", chunks, heads=heads, shared=272, dtype=dtype, fp8=fp8, **sizes).spec
    for kernel in build_op(AttentionOp(spec), gpu):
        yield {"name": kernel.name, "shared_bytes": kernel.metadata.shared}


def build_all_reduces(arch):
    gpu = use_absent_gpu(arch)
    (signal,) = build(signal_peers, [torch.empty(BUFFER_BYTES, dtype=torch.uint8)] * 2, 1)
    assert "atom.global.sys.release" in signal.asm["ptx"]
    token = "int8_token" if arch == "sm_80" else "token"
    for ranks, producer, epilogue, width, dtype in [
        (2, "norm", "none", 4096, torch.float16),
        (8, "add_norm", token, 8192, torch.bfloat16),
        (4, "scaled_rounded_add_norm", "pad", 2880, torch.bfloat16),
        (3, "add_norm", "int8_group32", 64, torch.float32),
    ]:
        op = make_op(producer, epilogue, activations(2, width, dtype=dtype))
        outputs = empty_outputs(op) | ({"reduced": torch.empty_like(op.producer.x)} if ranks == 2 else {})
        (planned, tensors), buffers = as_planned(op), [torch.empty(BUFFER_BYTES, dtype=torch.uint8)] * ranks
        launch = AllReduceKernel("test", planned, at_the_end(outputs), gpu, buffers, 1, 600.0)
        (kernel,) = build(launch, [*tensors, *outputs.values()], 2)
        ptx = kernel.asm["ptx"]
        facts = {
            "orders_memory": all(re.search(rf"atom\.global\.sys\.{order}", ptx) for order in ("release", "acquire")),
            "gives_up": "globaltimer" in ptx and "__assertfail" in ptx,
            "vector_loads": bool(re.search(r"ld\.volatile\.global\S*\.v4", ptx)),
        }
        yield facts


def spilled_bytes(kernel):
    return int(re.search(r"STACK:(\d+)", dump(kernel, "-res-usage"))[1])


def listed(builder, *arguments):
    """A generator cannot be sent to another process."""
    return list(builder(*arguments))
