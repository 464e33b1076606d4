"""The products of 8-bit codes: their checks, and the choice among our kernel, PyTorch's and the reference."""

import itertools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from torchweld import _compat
from torchweld._ir.specs import ACTIVATION_DTYPES, CODE_RANGES, GROUP_SIZES, Matmul, MatmulOp
from torchweld._kernels.common.target import target_of
from torchweld._ops.library import (
    check_dtype,
    check_operand,
    check_shape,
    fall_back,
    is_measured,
    native_fp8,
    only_references,
    runs_kernels,
)
from torchweld._reference import matmul as reference

PYTORCHS_BLOCK = (128, 128)
PYTORCHS_BLOCK_DEPTHS = 512  # at other depths it wants the scales padded
_TILE = 16  # the tensor cores' kernels need K, N and addresses to be multiples of this
DEEPEST_INT8 = (2**31 - 1) // 128**2  # products that an int32 is sure to hold


def check_weight(weight: Tensor, weight_scale: Tensor, bias: Tensor | None, block: Sequence[int] | None) -> None:
    """`weight` is [K, N]. A `block` is (channels, depth), and its scales lie as the weight's transpose does."""
    check_dtype("weight", weight.dtype, tuple(CODE_RANGES))
    if weight.dim() != 2:
        raise ValueError(f"weight must be a matrix, but has shape {list(weight.shape)}")
    depth, channels = weight.shape
    check_operand("weight_scale", weight_scale, (torch.float32,), weight)
    if block is not None:
        if len(block) != 2 or block[0] < 1 or block[1] not in GROUP_SIZES:
            raise ValueError(f"block_size must be (any number of rows, one of {GROUP_SIZES}), but is {tuple(block)}")
        check_shape("weight_scale", weight_scale, (-(-channels // block[0]), -(-depth // block[1])))
    elif weight_scale.numel() != 1 and tuple(weight_scale.shape) not in ((channels,), (channels, 1), (1, channels)):
        raise ValueError(
            f"weight_scale must have one element, or one for each of the {channels} output channels, "
            f"but has shape {list(weight_scale.shape)}"
        )
    elif weight.dtype == torch.int8 and depth > DEEPEST_INT8:
        raise ValueError(f"an INT8 weight takes at most {DEEPEST_INT8} input features, but has {depth}")
    if bias is not None:
        check_operand("bias", bias, ACTIVATION_DTYPES, weight)
        check_shape("bias", bias, (channels,))


def check(spec: Matmul[Tensor]) -> None:
    codes, scale, count = spec.codes, spec.scale, len(spec.weights)
    if not count or len(spec.weight_scales) != count * (scale is not None) or len(spec.biases) not in (0, count):
        raise ValueError("a matmul needs weights; if it has scales or biases, one of them for each weight")
    for weight, weight_scale, bias in _layers(spec):
        if weight_scale is not None:
            check_weight(weight, weight_scale, bias, spec.block)
        check_operand("weight", weight, (codes.dtype,), codes)
        if codes.dim() != 2 or weight.dim() != 2 or codes.shape[1] != weight.shape[0]:
            raise ValueError(
                f"weight must be [K, N] for an input with K = {codes.shape[-1]}, but has shape {list(weight.shape)}"
            )
    if scale is None:
        if (codes.dtype, spec.product_dtype) != (torch.int8, torch.int32) or spec.biases or spec.block:
            raise ValueError("without scales, a matmul takes INT8 codes alone, and gives int32")
        return
    check_operand("scale", scale, (torch.float32,), codes)
    check_dtype("dtype", spec.product_dtype, ACTIVATION_DTYPES)
    tokens, groups = codes.shape[0], -(-codes.shape[1] // spec.block[1]) if spec.block else 1
    has_groups = spec.block and scale.dim() == 2
    for have, want in zip(scale.shape, (tokens, groups), strict=True) if has_groups else [(scale.numel(), tokens)]:
        # An `or` would ask for the value of a size that may depend on data.
        _compat.check_value(
            (have == want) | (have == 1),
            lambda: f"scale must broadcast to {[tokens, groups]}, but has shape {list(scale.shape)}",
        )


def _layers(spec: Matmul[Tensor]) -> list[tuple[Tensor, Tensor | None, Tensor | None]]:
    """Each weight with its scale and its bias."""
    return list(itertools.zip_longest(spec.weights, spec.weight_scales, spec.biases))


def _dense(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    """`tensor`, dense, aligned, and extended with zeros to `shape`."""
    if tensor.shape != shape:
        padding = [side for have, want in zip(tensor.shape, shape, strict=True) for side in (want - have, 0)]
        paddable = tensor.view(torch.uint8) if tensor.dtype in CODE_RANGES else tensor
        return F.pad(paddable, padding[::-1]).contiguous().view(tensor.dtype)
    if tensor.is_contiguous() and tensor.data_ptr() % _TILE == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _through_pytorch(spec: Matmul[Tensor], weight: Tensor, weight_scale: Tensor, bias: Tensor | None) -> Tensor:
    codes, scale, dtype = spec.codes, spec.scale, spec.product_dtype
    assert scale is not None
    rows, channels = codes.shape[0], weight.shape[1]
    k, n = (size + -size % _TILE for size in weight.shape)
    if scale.numel() == 1 and weight_scale.numel() == 1:
        scale, weight_scale = _dense(scale.view(1), (1,)), _dense(weight_scale.view(1), (1,))
    else:  # PyTorch takes both scales per tensor or both per row, not one of each
        scale = _dense(scale.reshape(-1).expand(rows), (rows,)).view(rows, 1)
        weight_scale = _dense(weight_scale.reshape(-1).expand(channels), (n,)).view(1, n)
    codes, weight = _dense(codes, (rows, k)), _dense(weight.t(), (n, k)).t()
    if bias is None or bias.dtype == dtype != torch.float32:
        bias = None if bias is None else _dense(bias, (n,))
        product = _compat.scaled_mm(codes, weight, scale, weight_scale, bias, None, dtype, spec.fast_accumulation)
        return product if n == channels else product[:, :channels].clone(memory_format=torch.contiguous_format)
    # The matmul's own epilogue adds only a 16-bit bias of the output's dtype.
    product = _compat.scaled_mm(codes, weight, scale, weight_scale, None, None, torch.float32, spec.fast_accumulation)
    return (product[:, :channels] + bias).to(dtype)


def _has_new_cublas(device: torch.device) -> bool:
    """From CUDA 12.9 on, it takes scales for rows and blocks on sm_90."""
    return is_measured(device) and tuple(map(int, str(torch.version.cuda).split(".")[:2])) >= (12, 9)


def _pytorch_takes_rows(spec: Matmul[Tensor]) -> bool:
    """With scales for rows, its other kernels give only bf16. Asked for fp16, they write bf16's bits with no error."""
    is_per_tensor = all(each is None or each.numel() == 1 for each in (spec.scale, *spec.weight_scales))
    dtypes = {spec.product_dtype, *(bias.dtype for bias in spec.biases)}
    return dtypes == {torch.bfloat16} or is_per_tensor or _has_new_cublas(spec.codes.device)


def _pytorch_takes_blocks(spec: Matmul[Tensor]) -> bool:
    fits = spec.codes.shape[1] % PYTORCHS_BLOCK_DEPTHS == 0 and all(w.shape[1] % 128 == 0 for w in spec.weights)
    is_plain = tuple(spec.block or ()) == PYTORCHS_BLOCK and not spec.biases
    return fits and is_plain and _has_new_cublas(spec.codes.device)


def _blocks_through_pytorch(spec: Matmul[Tensor]) -> list[Tensor]:
    """It wants the scales column by column, and their columns on 16 bytes."""
    assert spec.scale is not None
    tokens, depth = spec.codes.shape
    rows, groups = tokens + -tokens % 4, depth // PYTORCHS_BLOCK[1]
    scale = spec.scale if spec.scale.dim() == 2 else spec.scale.reshape(-1, 1)
    codes, scale = _dense(spec.codes, (rows, depth)), _dense(scale.expand(tokens, groups).t(), (groups, rows)).t()
    products = []
    for weight, weight_scale in zip(spec.weights, spec.weight_scales, strict=True):
        right, right_scale = (_dense(each, each.shape).t() for each in (weight.t(), weight_scale))
        products.append(_compat.scaled_mm(codes, right, scale, right_scale, out_dtype=spec.product_dtype)[:tokens])
    return products


def runs_on_gpu(spec: Matmul[Tensor]) -> bool:
    codes = spec.codes
    is_fp8 = codes.is_floating_point()
    if only_references() or not (
        all(each.numel() for each in (codes, *spec.weights)) and runs_kernels(codes.device, is_fp8)
    ):
        return False
    if is_fp8 and codes.dtype != native_fp8(codes.device):
        return fall_back(codes.device, "FP8 matmuls", f"it multiplies {native_fp8(codes.device)}, not {codes.dtype}")
    return True


def launch(op: MatmulOp[Tensor], products: Sequence[Tensor], outputs: dict[str, Tensor]) -> None:
    from torchweld._kernels.common import launcher as launching  # a CPU needs no Triton
    from torchweld._kernels.matmul.plan import plan

    launching.run(plan(op, products, outputs, target_of(op.producer.codes.device)))


def compute(spec: Matmul[Tensor], prefers_ours: bool) -> list[Tensor]:
    """For operands that passed `check`. Our kernel runs in any case where PyTorch has none that is as fast."""
    if not runs_on_gpu(spec):
        return [reference.product(spec, *layer) for layer in _layers(spec)]
    if spec.codes.is_floating_point() and not prefers_ours:
        if spec.block is None and _pytorch_takes_rows(spec):
            return [_through_pytorch(spec, *layer) for layer in _layers(spec)]  # type: ignore[arg-type]
        if _pytorch_takes_blocks(spec):
            return _blocks_through_pytorch(spec)
    products = [spec.codes.new_empty((len(spec.codes), w.shape[1]), dtype=spec.product_dtype) for w in spec.weights]
    launch(MatmulOp(spec), products, {})
    return products
