"""Runs the real Triton kernels on CPU tensors, with the interpreter's arithmetic made exact."""

from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

from torchweld._kernels.launch import launch
from torchweld._kernels.target import Target
from torchweld._ops.shapes import empty_outputs

_TORCH_DTYPES = {
    tl.float8e4nv: torch.float8_e4m3fn,
    tl.float16: torch.float16,
    tl.bfloat16: torch.bfloat16,
    tl.float32: torch.float32,
}
_BITS = {8: torch.uint8, 16: torch.uint16, 32: torch.uint32}


def _exact_cast(through_fp16):
    """The interpreter's own narrow casts do not round to nearest even."""

    def convert(data, source, target, rounding_mode):
        values = torch.frombuffer(bytearray(data.tobytes()), dtype=_TORCH_DTYPES[source]).float()
        if through_fp16 and target == tl.float8e4nv:
            values = values.half()
        converted = values.to(_TORCH_DTYPES[target]).view(_BITS[target.primitive_bitwidth])
        return converted.numpy().reshape(data.shape)

    return convert


def _exact_fma(self, a, b, c):
    """The interpreter's own rounds the product."""
    result = a.data.astype(np.float64) * b.data + c.data
    return interpreter.TensorHandle(result.astype(c.data.dtype), c.dtype.scalar)


def interpret(op, outputs=None, casts_fp8_through_fp16=False):
    outputs = outputs or empty_outputs(op)
    with (
        mock.patch.object(interpreter, "_convert_float", _exact_cast(casts_fp8_through_fp16)),
        mock.patch.object(interpreter.InterpreterBuilder, "create_fma", _exact_fma),
        np.errstate(all="ignore"),
    ):
        launch("interpreted", op, outputs, Target(casts_fp8_through_fp16=casts_fp8_through_fp16))
    return outputs


class DividingLikeAGpu(torch.overrides.TorchFunctionMode):
    """On a GPU, PyTorch divides by a Python number by multiplying with its reciprocal. The kernels follow it."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (torch.Tensor.div, torch.Tensor.__truediv__) and isinstance(args[1], int | float):
            return args[0] * (1 / args[1])
        return function(*args, **(kwargs or {}))
