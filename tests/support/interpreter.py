"""Runs the real Triton kernels on CPU tensors, with the interpreter's arithmetic made exact."""

import contextlib
import functools
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

from support.calls import as_planned, at_the_end, call, empty_outputs
from torchweld._ir.gpus import Gpu
from torchweld._kernels.rows.plan import RowKernel
from torchweld._ops import attention, cublas, family, matmul, registry, rows

# The interpreter has no dependent launch, and with few multiprocessors small problems are split as large ones are.
INTERPRETED = Gpu.nvidia(8, 9)._replace(casts_to_fp8=True, multiprocessors=16)

_TORCH_DTYPES = {
    tl.float8e4nv: torch.float8_e4m3fn,
    tl.float16: torch.float16,
    tl.bfloat16: torch.bfloat16,
    tl.float32: torch.float32,
}
_BITS = {8: torch.uint8, 16: torch.uint16, 32: torch.uint32}


def _exact_cast(data, source, target, rounding_mode):
    """The interpreter's own narrow casts do not round to nearest even. A GPU's cast to FP8 saturates."""
    values = torch.frombuffer(bytearray(data.tobytes()), dtype=_TORCH_DTYPES[source]).float()
    if target == tl.float8e4nv:
        values = values.clamp(-448, 448)
    return values.to(_TORCH_DTYPES[target]).view(_BITS[target.primitive_bitwidth]).numpy().reshape(data.shape)


def _wide(handle):
    """The interpreter holds bf16 as integers, and would compute with those."""
    is_bf16 = handle.dtype.scalar == tl.bfloat16
    return (handle.data.astype(np.uint32) << 16).view(np.float32) if is_bf16 else handle.data


def _narrow(values, like):
    if like.dtype.scalar == tl.bfloat16:
        return interpreter.TensorHandle(
            _exact_cast(values.astype(np.float32), tl.float32, tl.bfloat16, None), tl.bfloat16
        )
    return interpreter.TensorHandle(values.astype(like.data.dtype), like.dtype.scalar)


def _exact_fma(self, a, b, c):
    """The interpreter's own rounds the product."""
    return _narrow(_wide(a).astype(np.float64) * _wide(b) + _wide(c), c)


def _exact_product(self, a, b):
    return _narrow(_wide(a) * _wide(b), a)


def _exact_dot(self, a, b, *rest, dot=interpreter.InterpreterBuilder.create_dot):
    if a.dtype.scalar == tl.bfloat16:
        a, b = (interpreter.TensorHandle(_wide(each), tl.float32) for each in (a, b))
    return dot(self, a, b, *rest)


def _wide_dot(self, a, b, total, *rest):
    a, b = (
        _exact_cast(x.data, x.dtype.scalar, tl.float32, None).view(np.float32) if x.dtype.is_fp8() else _wide(x)
        for x in (a, b)
    )
    return interpreter.TensorHandle(
        (a.astype(np.float64) @ b + total.data).astype(total.data.dtype), total.dtype.scalar
    )


def dots_like_tensor_cores():
    """An element of their product does not depend on the tile's shape, as it does in NumPy's fp32."""
    return mock.patch.object(interpreter.InterpreterBuilder, "create_dot", _wide_dot)


@contextlib.contextmanager
def exact_arithmetic():
    with (
        mock.patch.object(interpreter, "_convert_float", _exact_cast),
        mock.patch.object(interpreter.InterpreterBuilder, "create_fma", _exact_fma),
        mock.patch.object(interpreter.InterpreterBuilder, "create_fmul", _exact_product),
        mock.patch.object(interpreter.InterpreterBuilder, "create_dot", _exact_dot),
        np.errstate(all="ignore"),
    ):
        yield


def run_row_kernel(op, outputs, gpu, name="test"):
    planned, tensors = as_planned(op)
    x = op.producer.x
    RowKernel(name, planned, at_the_end(outputs), gpu)(tuple(tensors), list(outputs.values()), x.numel() // x.shape[-1])
    return outputs


def interpret(op, outputs=None, casts_to_fp8=True):
    with exact_arithmetic():
        return run_row_kernel(op, outputs or empty_outputs(op), INTERPRETED._replace(casts_to_fp8=casts_to_fp8))


def _run_anew(planner, *tensors, **shared):
    return planner.prepare(*tensors)(*tensors, **shared)


@contextlib.contextmanager
def planning_anew():
    """For tests that patch what an op chooses by: a plan from before would pass the patch by."""
    with (
        mock.patch.object(registry.Planner, "plan_for", lambda self, tensors: self.prepare(*tensors)),
        mock.patch.object(registry.CallSite, "run", property(lambda self: functools.partial(_run_anew, self.planner))),
    ):
        yield


@contextlib.contextmanager
def on_this_gpu(gpu):
    """Ops plan for `gpu`, on any device."""
    with planning_anew(), mock.patch.object(family, "installed", return_value=gpu):
        yield


@contextlib.contextmanager
def kernels_on_the_cpu(gpu=INTERPRETED):
    """Attention, matmul, linear and RoPE ops pick and run their launches as on a GPU."""
    with (
        on_this_gpu(gpu),
        mock.patch.object(rows.RowFamily, "plan_kernels", return_value=None),
        mock.patch.object(attention, "_pytorch_is_faster", return_value=False),
        mock.patch.object(matmul, "_prefers_pytorch", return_value=False),
        mock.patch.object(cublas, "plan", return_value=None),
        exact_arithmetic(),
        DividingLikeAGpu(),
    ):
        yield


def running_kernels(device):
    return kernels_on_the_cpu() if device == "cpu" else contextlib.nullcontext()


def interpret_attention(op):
    with kernels_on_the_cpu():
        return call(op)


class DividingLikeAGpu(torch.overrides.TorchFunctionMode):
    """On a GPU, PyTorch divides by a Python number by multiplying with its reciprocal. The kernels follow it."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (torch.Tensor.div, torch.Tensor.__truediv__) and isinstance(args[1], int | float):
            return args[0] * (1 / args[1])
        return function(*args, **(kwargs or {}))
