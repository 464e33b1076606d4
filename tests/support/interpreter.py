"""Runs the real Triton kernels on CPU tensors, with the interpreter's arithmetic made exact."""

import contextlib
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

from torchweld._kernels.attention import plan as attention_launch
from torchweld._kernels.common import launcher as launching
from torchweld._kernels.common.target import Target
from torchweld._kernels.rows.plan import plan
from torchweld._ops import attention, matmul, products, rope
from torchweld._ops.shapes import empty_outputs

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


def _exact_fma(self, a, b, c):
    """The interpreter's own rounds the product."""
    result = a.data.astype(np.float64) * b.data + c.data
    return interpreter.TensorHandle(result.astype(c.data.dtype), c.dtype.scalar)


@contextlib.contextmanager
def exact_arithmetic():
    with (
        mock.patch.object(interpreter, "_convert_float", _exact_cast),
        mock.patch.object(interpreter.InterpreterBuilder, "create_fma", _exact_fma),
        np.errstate(all="ignore"),
    ):
        yield


def interpret(op, outputs=None, casts_to_fp8=True):
    outputs = outputs or empty_outputs(op)
    with exact_arithmetic():
        launching.run(plan("interpreted", op, outputs, Target(casts_to_fp8=casts_to_fp8)))
    return outputs


@contextlib.contextmanager
def kernels_on_the_cpu(multiprocessors=16):
    """Attention, matmul and RoPE ops pick and run their launches as on a GPU, a small one for few programs."""
    target = Target(casts_to_fp8=True, multiprocessors=multiprocessors)
    with contextlib.ExitStack() as stack:
        for module in (attention, matmul, products, rope):
            stack.enter_context(mock.patch.object(module, "runs_kernels", return_value=True))
        for module in (attention_launch, products, rope):
            stack.enter_context(mock.patch.object(module, "target_of", return_value=target))
        stack.enter_context(mock.patch.object(attention, "_pytorch_is_faster", return_value=False))
        with exact_arithmetic(), DividingLikeAGpu():
            yield


def running_kernels(device):
    return kernels_on_the_cpu() if device == "cpu" else contextlib.nullcontext()


def interpret_attention(op):
    with kernels_on_the_cpu():
        return attention._compute(op)


class DividingLikeAGpu(torch.overrides.TorchFunctionMode):
    """On a GPU, PyTorch divides by a Python number by multiplying with its reciprocal. The kernels follow it."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (torch.Tensor.div, torch.Tensor.__truediv__) and isinstance(args[1], int | float):
            return args[0] * (1 / args[1])
        return function(*args, **(kwargs or {}))
